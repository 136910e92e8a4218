// Finds the allocations of a pool or an arena by their addresses, for callers that keep only raw
// pointers.
//
// The table shares its allocator's lock, so a typical allocation or free takes one lock and one
// lookup. TryAllocate() and TryFree() are that fast path. When they decline, they have changed
// nothing, and the caller goes through the pool and Add() or Remove(). Thread-safe. In the child of
// a fork the table finds nothing.

#ifndef TIDEGATE_MEMORY_POINTER_TABLE_H_
#define TIDEGATE_MEMORY_POINTER_TABLE_H_

#include <cstddef>
#include <memory>
#include <optional>

#include "absl/base/thread_annotations.h"
#include "tidegate/memory/internal/pool/pointer_map.h"
#include "tidegate/memory/pinned_arena.h"
#include "tidegate/memory/pool.h"

namespace tidegate {

class PointerTable {
 public:
  explicit PointerTable(const Pool& pool);
  explicit PointerTable(const PinnedArena& arena);
  PointerTable(const PointerTable&) = delete;
  PointerTable& operator=(const PointerTable&) = delete;

  // Does Pool::Allocate(), or AllocateSync() if `stream` is null, and then Add(). Returns null if
  // the fast path does not apply.
  std::byte* TryAllocate(Bytes size, const Stream* stream);
  // Does Remove() and then Pool::Free(), if only one stream has used the block. Unless `stream` is
  // null, it must be that stream. Returns false if the fast path does not apply.
  bool TryFree(const void* address, const Stream* stream);

  // REQUIRES: `allocation` is live, is from this table's pool or arena, and is not in the table
  // yet.
  void Add(const Allocation& allocation);
  // These return nothing unless an allocation in the table starts at `address`.
  std::optional<Allocation> Find(const void* address);
  std::optional<Allocation> Remove(const void* address);

 private:
  // Shares the ownership of the whole allocator.
  const std::shared_ptr<internal::LockedHeap> heap_;
  internal::PointerMap blocks_ ABSL_GUARDED_BY(*heap_);
};

}  // namespace tidegate

#endif  // TIDEGATE_MEMORY_POINTER_TABLE_H_
