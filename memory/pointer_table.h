// Finds the allocations of a pool or an arena by their addresses, for callers that keep only raw
// pointers.
//
// The table has a part for each stream, under that stream's lock in the allocator. So a typical
// allocation or free takes one lock and one lookup, and threads with streams of their own do not
// contend. The methods that begin with "Try" are that fast path. When they decline, they have
// changed nothing, and the caller takes the general path. Thread-safe. In the child of a fork the
// table finds nothing.

#ifndef TIDEGATE_MEMORY_POINTER_TABLE_H_
#define TIDEGATE_MEMORY_POINTER_TABLE_H_

#include <cstddef>
#include <memory>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "tidegate/memory/pinned_arena.h"
#include "tidegate/memory/pool.h"

namespace tidegate {

namespace internal {
class PointerMap;
}  // namespace internal

class PointerTable {
 public:
  explicit PointerTable(const Pool& pool);
  explicit PointerTable(const PinnedArena& arena);
  PointerTable(const PointerTable&) = delete;
  PointerTable& operator=(const PointerTable&) = delete;
  ~PointerTable();

  // Does Pool::Allocate(), or AllocateSync() if `stream` is null, and then Add(). Returns null if
  // the fast path does not apply.
  std::byte* TryAllocate(Bytes size, const Stream* stream);
  // Does Remove() and then Pool::Free(). Unless `stream` is null, it must be the block's own.
  // Returns false if the fast path does not apply.
  bool TryFree(const void* address, const Stream* stream) {
    return stream != nullptr ? TryFreeOn(address, *stream) : TryFreeAnywhere(address);
  }
  // Does Find() and then Pool::RecordStream(). Returns false if the fast path does not apply.
  // REQUIRES: `stream` is one of the allocator's SyncManager.
  bool TryRecordStream(const void* address, const Stream& stream);

  // REQUIRES: `allocation` is live, is from this table's pool or arena, and is in no table yet.
  void Add(const Allocation& allocation);
  // These return nothing unless an allocation in the table starts at `address`.
  std::optional<Allocation> Find(const void* address);
  std::optional<Allocation> Remove(const void* address);

 private:
  explicit PointerTable(const std::shared_ptr<internal::Allocator>& allocator);

  // Looks for the block in every shard. If it is there, returns `use(shard, map, link)`, which runs
  // under that shard's lock. Otherwise returns a default value.
  template <typename Use>
  auto WithBlock(const void* address, Use use);
  bool TryFreeOn(const void* address, const Stream& stream);
  bool TryFreeAnywhere(const void* address);

  // Shares the ownership of the whole allocator.
  const std::shared_ptr<internal::LockedHeap> heap_;
  // For each shard, its blocks. The shard's lock guards them.
  std::vector<internal::PointerMap> maps_;
};

}  // namespace tidegate

#endif  // TIDEGATE_MEMORY_POINTER_TABLE_H_
