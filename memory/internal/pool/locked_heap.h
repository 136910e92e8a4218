// An allocator's heap and counters behind one spin lock, with the operations that need nothing
// more: handing out a block that is already free, and taking one back. These are the fast paths.
//
// Nothing here calls the driver or waits. The object is its own lock, so that a PointerTable can
// keep its map under the same one and name it in an annotation. Thread-safe.

#ifndef TIDEGATE_MEMORY_INTERNAL_POOL_LOCKED_HEAP_H_
#define TIDEGATE_MEMORY_INTERNAL_POOL_LOCKED_HEAP_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/container/inlined_vector.h"
#include "tidegate/base/internal/process.h"
#include "tidegate/base/internal/spin_lock.h"
#include "tidegate/memory/allocation.h"
#include "tidegate/memory/internal/pool/budget_state.h"
#include "tidegate/memory/internal/pool/heap.h"
#include "tidegate/memory/internal/pool/memory_counters.h"
#include "tidegate/sync/sync_manager.h"

namespace tidegate::internal {

// What a pause must know of one block.
struct BlockUse {
  std::byte* address = nullptr;
  Bytes size;
  bool live = false;
  // The work that may use the block is `fence`, and all that has been submitted to `users`.
  Fence fence;
  absl::InlinedVector<Stream, 3> users;
  // Set only for a live block, and only if annotating().
  std::string label;
};

class ABSL_LOCKABLE LockedHeap : public SpinLock {
 public:
  // Leaves room to round any request up.
  static constexpr Bytes kLargestRequest = FreeIndex::kSizeLimit / 4;
  // HandOut() sets this birth when the real one must be a new mark of the stream. The caller takes
  // that mark after unlocking, since it can be a driver call.
  static constexpr Point kBirthIsNewMark{StreamId{0xFFFF}, Epoch{1}};

  // `sync` and `budget` must outlive it. `alignment` is a power of two.
  LockedHeap(const SyncManager& sync, const BudgetState& budget, Bytes alignment);

  // Check this before taking any lock: after a fork, a lock may be held for ever.
  const ProcessStamp& process() const { return process_; }
  // Whether a checker or a tracer must be told of every allocation, which the fast paths skip.
  bool annotating() const { return annotating_; }
  Bytes Aligned(Bytes size) const { return Bytes((size.count() + mask_) & ~mask_); }

  // --- The fast paths. Call them only if MayBeQuick(). If they return false, they did nothing.

  bool MayBeQuick() const { return !annotating_ && process_.valid(); }
  // A null stream stands for the host.
  bool AllocateQuickly(Bytes size, const Stream* stream, std::string_view label,
                       Allocation& allocation) ABSL_EXCLUSIVE_LOCKS_REQUIRED(this);
  bool FreeQuickly(Block* block, Bytes requested) ABSL_EXCLUSIVE_LOCKS_REQUIRED(this);

  // --- The general forms

  // Returns a free block of the lane for `size`. Returns null if there is none, if a poll is due,
  // if the pool is paused, or if taking one would overtake a request that waits for the budget.
  Block* FindReady(Bytes size, const Lane* lane) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(this);
  // Makes the first `size` bytes of a free block live, and fills in `allocation`, whose size must
  // already be set. Its birth covers the block's whole fence.
  void HandOut(const LaneId& lane, Block* free, Bytes size, std::string_view label,
               Allocation& allocation) ABSL_EXCLUSIVE_LOCKS_REQUIRED(this);
  bool IsLive(const Allocation& allocation) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(this) {
    return allocation.owner_ == this && allocation.block_->state == Block::State::kLive &&
           allocation.block_->serial == allocation.serial_;
  }

  // The next three REQUIRE that the allocation is live.

  // Notes that `stream` uses the allocation. `graph_point` is null unless the stream is capturing.
  void AddUser(const Allocation& allocation, const Stream& stream, Point graph_point)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(this);
  // Returns the streams whose work a free must cover, the allocation's own included.
  absl::InlinedVector<Stream, 3> UsersOf(const Allocation& allocation) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(this) {
    return UsersOf(*allocation.block_);
  }
  // Takes the block back with its fence. Returns false if it is pending, and true if its lane can
  // reuse it at once.
  bool Free(const Allocation& allocation, const Fence& fence) ABSL_EXCLUSIVE_LOCKS_REQUIRED(this);

  // --- For a PointerTable, which keeps only a Block* for each allocation

  // Saves the allocation in its block's record, and returns that record.
  Block* Save(const Allocation& allocation) ABSL_EXCLUSIVE_LOCKS_REQUIRED(this) {
    allocation.block_->requested = allocation.size_;
    allocation.block_->birth = allocation.birth_;
    return allocation.block_;
  }
  // Rebuilds the allocation at `data` that was saved in `block`. Returns nothing for a null block.
  std::optional<Allocation> Restore(Block* block, const void* data) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(this);

  // --- For the Placer, which changes the layout

  Heap& heap() ABSL_EXCLUSIVE_LOCKS_REQUIRED(this) { return heap_; }
  MemoryCounters& counters() ABSL_EXCLUSIVE_LOCKS_REQUIRED(this) { return counters_; }
  // Gives the heap its address range. Blocks up to `small_size` then get lanes of their own.
  void AddRange(std::span<std::byte> range, Bytes small_size) ABSL_EXCLUSIVE_LOCKS_REQUIRED(this);
  // Chooses between a stream's lane for small blocks and its other one.
  LaneId LaneFor(Bytes size, LaneId lane) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(this) {
    lane.small = !lane.is_private() && size <= small_size_;
    return lane;
  }

  // While this is set, FindReady() finds nothing, so every request goes to the Placer.
  void SetPaused(bool paused) ABSL_EXCLUSIVE_LOCKS_REQUIRED(this) { paused_ = paused; }

  // --- Reports

  MemoryStats stats() ABSL_LOCKS_EXCLUDED(this);
  void SetSmallSize(Bytes largest) ABSL_LOCKS_EXCLUDED(this);
  void ResetPeaks() ABSL_LOCKS_EXCLUDED(this);
  void AddUsage(Usage& usage) ABSL_LOCKS_EXCLUDED(this);
  // REQUIRES: no block is claimed.
  std::vector<BlockInfo> Blocks() ABSL_LOCKS_EXCLUDED(this);
  // Lists the same blocks as Blocks(), with the work on them.
  std::vector<BlockUse> Uses() ABSL_LOCKS_EXCLUDED(this);

 private:
  static absl::InlinedVector<Stream, 3> UsersOf(const Block& block);
  // HandOut() with a birth that covers only the block's `own` point.
  [[gnu::always_inline]] void MakeLive(Block* free, Bytes size, std::string_view label,
                                       Allocation& allocation) ABSL_EXCLUSIVE_LOCKS_REQUIRED(this) {
    allocation.birth_ = free->own;
    Block* block = heap_.Take(free, size);
    block->label = label;
    counters_.Add(allocation.size_, size, heap_.pending());
    allocation.data_ = block->address;
    allocation.owner_ = this;
    allocation.block_ = block;
    allocation.serial_ = block->serial;
  }

  bool paused_ ABSL_GUARDED_BY(this) = false;
  const bool annotating_;
  const SyncManager& sync_;
  const BudgetState& budget_;
  const uint64_t mask_;
  const ProcessStamp process_;

  MemoryCounters counters_ ABSL_GUARDED_BY(this);
  // The largest block of a small lane, or 0 if there are no such lanes.
  Bytes small_size_ ABSL_GUARDED_BY(this);
  Heap heap_ ABSL_GUARDED_BY(this);
};

// The fast paths are defined here so that Pool's and PointerTable's methods inline them.

[[gnu::always_inline]] inline Block* LockedHeap::FindReady(Bytes size, const Lane* lane) const {
  if (lane == nullptr || paused_ || budget_.has_waiters() || heap_.pacer().due()) [[unlikely]]
    return nullptr;
  return heap_.Find(*lane, size);
}

[[gnu::always_inline]] inline bool LockedHeap::AllocateQuickly(Bytes size, const Stream* stream,
                                                               std::string_view label,
                                                               Allocation& allocation) {
  if (size == Bytes() || size > kLargestRequest) [[unlikely]]
    return false;
  // The stream needs no separate check. It has a lane only if it belongs to this service and
  // device, and TryMark() succeeds only while it is usable.
  const bool small = size <= small_size_;
  Block* const free =
      FindReady(Aligned(size), stream != nullptr ? heap_.FindLane(*stream, small)
                                                 : heap_.FindLane({.small = small}));
  if (free == nullptr) [[unlikely]]
    return false;
  Point open;
  if (stream != nullptr) {
    open = stream->TryMark();
    if (open == Point()) [[unlikely]]
      return false;
  }
  const bool others_used_it = free->shared && !sync_.IsComplete(free->others);
  allocation.size_ = size;
  MakeLive(free, Aligned(size), label, allocation);
  if (others_used_it) allocation.birth_ = open;
  return true;
}

[[gnu::always_inline]] inline bool LockedHeap::FreeQuickly(Block* block, Bytes requested) {
  if (block->shared || block->lane->is_private()) [[unlikely]]
    return false;
  // The host's lane has no stream, and no work to wait for.
  const Stream& stream = block->lane->stream;
  const Point own = stream.TryMark();
  if (own == Point() && stream.is_set()) [[unlikely]]
    return false;
  counters_.Remove(requested, block->size);
  heap_.ReleaseUnshared(block, own);
  return true;
}

}  // namespace tidegate::internal

#endif  // TIDEGATE_MEMORY_INTERNAL_POOL_LOCKED_HEAP_H_
