// Finds the allocations of a pool or an arena by their addresses, for callers that keep only raw
// pointers.
//
// It shares its allocator's lock, so the usual allocation and the usual free each take one lock and
// one lookup. The two Try...() calls do only that; otherwise they do nothing, and the caller goes
// through the pool and Add() or Remove(). Thread-safe. In the child of a fork it finds nothing.

#ifndef TIDEGATE_MEMORY_POINTER_TABLE_H_
#define TIDEGATE_MEMORY_POINTER_TABLE_H_

#include <cstddef>
#include <memory>
#include <optional>

#include "tidegate/memory/internal/pointer_map.h"
#include "tidegate/memory/pinned_arena.h"
#include "tidegate/memory/pool.h"

namespace tidegate {

class PointerTable {
 public:
  explicit PointerTable(const Pool& pool) : allocator_(pool.allocator_) {}
  explicit PointerTable(const PinnedArena& arena) : allocator_(arena.allocator_) {}
  PointerTable(const PointerTable&) = delete;
  PointerTable& operator=(const PointerTable&) = delete;

  // Pool::Allocate(), or with no stream AllocateSync(), and then Add(). Null if it did nothing.
  std::byte* TryAllocate(Bytes size, const Stream* stream);
  // Remove() and then Pool::Free(), for a block that is of that stream alone, or with no stream of
  // any one. False if it did nothing.
  bool TryFree(const void* address, const Stream* stream);

  // REQUIRES: it is a live allocation of this table's pool or arena, and is not in the table.
  void Add(const Allocation& allocation);
  // Unset unless an allocation in the table starts at the address.
  std::optional<Allocation> Find(const void* address);
  std::optional<Allocation> Remove(const void* address);

 private:
  // REQUIRES: the allocator's lock.
  void AddLocked(const Allocation& allocation);

  const std::shared_ptr<internal::Allocator> allocator_;
  internal::PointerMap blocks_;  // Guarded by the allocator's lock.
};

}  // namespace tidegate

#endif  // TIDEGATE_MEMORY_POINTER_TABLE_H_
