// An allocator's heap and counters with their locks, and the operations that need nothing more:
// handing out a block that is already free, and taking one back. These are the fast paths.
//
// They lock only the shard of the block's stream. A change of the layout, and a report, lock this
// object, which locks every shard. So a thread that holds a shard must take no other lock here.
//
// Nothing here calls the driver or waits. Thread-safe.

#ifndef TIDEGATE_MEMORY_INTERNAL_POOL_LOCKED_HEAP_H_
#define TIDEGATE_MEMORY_INTERNAL_POOL_LOCKED_HEAP_H_

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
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
#include "tidegate/memory/internal/pool/extents.h"
#include "tidegate/memory/internal/pool/heap.h"
#include "tidegate/memory/internal/pool/memory_counters.h"
#include "tidegate/memory/internal/pool/shard.h"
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

class ABSL_LOCKABLE LockedHeap {
 public:
  // Leaves room to round any request up.
  static constexpr Bytes kLargestRequest = FreeIndex::kSizeLimit / 4;
  // HandOut() sets this birth when the real one must be a new mark of the stream. The caller takes
  // that mark after unlocking, since it can be a driver call.
  static constexpr Point kBirthIsNewMark{StreamId{0xFFFF}, Epoch{1}};

  // `sync` and `budget` must outlive it. `alignment` is a power of two.
  LockedHeap(const SyncManager& sync, const BudgetState& budget, Bytes alignment);

  void Lock() ABSL_EXCLUSIVE_LOCK_FUNCTION();
  void Unlock() ABSL_UNLOCK_FUNCTION();

  // Check this before taking any lock: after a fork, a lock may be held for ever.
  const ProcessStamp& process() const { return process_; }
  // Whether a checker or a tracer must be told of every allocation, which the fast paths skip.
  bool annotating() const { return annotating_; }
  Bytes Aligned(Bytes size) const { return Bytes((size.count() + mask_) & ~mask_); }

  // --- Finding a shard. These need no lock, and return null if there is none.

  Shard* ShardAt(size_t index) const { return shards_[index].load(std::memory_order_acquire); }
  Shard* ShardOf(const Allocation& allocation) const {
    return allocation.owner_ == this ? ShardAt(IndexOf(allocation)) : nullptr;
  }
  static size_t IndexOf(const Allocation& allocation) { return allocation.serial_ % Shard::kCount; }
  // A null stream stands for the host.
  static size_t IndexOf(const Stream* stream) {
    return Shard::IndexOf(stream != nullptr ? stream->id() : StreamId());
  }
  // Has the bit of each index at which there is a shard.
  uint64_t open_shards() const { return open_shards_.load(std::memory_order_acquire); }
  // Finds or creates the lane's shard.
  Shard& OpenShard(const LaneId& lane) ABSL_LOCKS_EXCLUDED(this);

  // --- The fast paths. Call them only if MayBeQuick(). If they decline, they did nothing.

  bool MayBeQuick() const { return !annotating_ && process_.valid(); }
  // Returns the live block, or null. The caller then unlocks the shard with FinishAllocating().
  Block* AllocateQuickly(Shard& shard, Bytes size, const Stream* stream, Point& birth)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(shard);
  static bool FreeQuickly(Shard& shard, Block* block, Bytes requested)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(shard);
  // Unlocks a shard that has handed out a block, and counts that block towards the peaks.
  [[gnu::always_inline]] void FinishAllocating(Shard& shard, SpinLockHolder& lock)
      ABSL_NO_THREAD_SAFETY_ANALYSIS {
    const bool overdrawn = shard.counters().overdrawn();
    lock.Unlock();
    if (overdrawn) [[unlikely]]
      Rebalance();
  }

  // --- The general forms. They REQUIRE the lock of the block's or the lane's shard.

  // Returns a free block of the lane for `size`. Returns null if there is none, if a poll is due,
  // if the pool is paused, or if taking one would overtake a request that waits for the budget.
  Block* FindReady(const Shard& shard, Bytes size, const Lane* lane) const;
  // Makes the first `size` bytes of a free block live, and fills in `allocation`, whose size must
  // already be set. Its birth covers the block's whole fence.
  void HandOut(const LaneId& lane, Block* free, Bytes size, std::string_view label,
               Allocation& allocation);
  // Returns the handle of a live block.
  Allocation AllocationOf(Block* block, std::byte* data, Bytes requested, Point birth) const {
    Allocation allocation;
    allocation.data_ = data;
    allocation.size_ = requested;
    allocation.birth_ = birth;
    allocation.owner_ = this;
    allocation.block_ = block;
    allocation.serial_ = block->serial;
    return allocation;
  }
  static Block* BlockOf(const Allocation& allocation) { return allocation.block_; }
  // REQUIRES: the allocation is from this heap.
  static bool IsLive(const Allocation& allocation) {
    return allocation.block_->state == Block::State::kLive &&
           allocation.block_->serial == allocation.serial_;
  }
  // Chooses between a stream's lane for small blocks and its other one.
  LaneId LaneFor(Bytes size, LaneId lane) const {
    lane.small = !lane.is_private() && size <= small_size_;
    return lane;
  }
  Bytes reserved() const { return counters_.reserved(); }
  bool paused() const { return paused_; }

  // The next three REQUIRE that the block is live.

  // Notes that `stream` uses the block. `graph_point` is that of a graph, other than the block's
  // own, that the stream is capturing; or null.
  static void AddUser(Block& block, const Stream& stream, Point graph_point);
  // Returns the streams whose work a free must cover, the block's own included.
  static absl::InlinedVector<Stream, 3> UsersOf(const Block& block);
  // Takes the block back with its fence. Returns false if it is pending, and true if its lane can
  // reuse it at once.
  bool Free(const Allocation& allocation, const Fence& fence);

  // --- For the Placer and the Mapper, which change the layout

  Heap& heap() ABSL_EXCLUSIVE_LOCKS_REQUIRED(this) { return heap_; }
  MemoryCounters& counters() ABSL_EXCLUSIVE_LOCKS_REQUIRED(this) { return counters_; }
  // Gives the heap its address range. Blocks up to `small_size` then get lanes of their own.
  void AddRange(std::span<std::byte> range, Bytes small_size) ABSL_EXCLUSIVE_LOCKS_REQUIRED(this);
  // While this is set, no block is handed out.
  void SetPaused(bool paused) ABSL_EXCLUSIVE_LOCKS_REQUIRED(this) { paused_ = paused; }

  // --- Extents

  // How often a spent lane has been given extents. It needs no lock.
  uint64_t spends() const { return spends_.load(std::memory_order_relaxed); }
  // Returns the spent lane of the same stream, which is about to get extents. REQUIRES: its shard's
  // lock.
  Lane& SpentLaneOf(const Lane& lane);
  // Notes that the live blocks from this size up are about to get extents, and lists them.
  Ranges MarkForExtents(Bytes least) ABSL_LOCKS_EXCLUDED(this);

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
  // The rest of FreeQuickly() for a block that other streams use. `own` marks its own stream.
  static bool FreeShared(Shard& shard, Block* block, Bytes requested, Point own);
  void Rebalance() ABSL_LOCKS_EXCLUDED(this);

  const bool annotating_;
  const SyncManager& sync_;
  const BudgetState& budget_;
  const uint64_t mask_;
  const ProcessStamp process_;
  // These two change only with every shard locked. The size is that of a small lane's largest
  // block, or 0 if there are no such lanes.
  Bytes small_size_;
  bool paused_ = false;
  // The heap's shards, by index.
  std::array<std::atomic<Shard*>, Shard::kCount> shards_{};
  std::atomic<uint64_t> open_shards_ = 0;

  // Is taken before the shards' locks, and guards the list of them.
  alignas(128) SpinLock lock_;
  std::atomic<uint64_t> spends_ = 0;
  MemoryCounters counters_;
  Heap heap_;
};

using HeapLock = LockHolder<LockedHeap>;

// The fast paths are defined here so that Pool's and PointerTable's methods inline them.

[[gnu::always_inline]] inline Block* LockedHeap::FindReady(const Shard& shard, Bytes size,
                                                           const Lane* lane) const {
  if (lane == nullptr || paused_ || budget_.has_waiters() || shard.pacer().due()) [[unlikely]]
    return nullptr;
  return shard.Find(*lane, size);
}

[[gnu::always_inline]] inline Block* LockedHeap::AllocateQuickly(Shard& shard, Bytes size,
                                                                 const Stream* stream,
                                                                 Point& birth) {
  if (size == Bytes() || size > kLargestRequest) [[unlikely]]
    return nullptr;
  // The stream needs no separate check. It has a lane only if it belongs to this service and
  // device, and TryMark() succeeds only while it is usable.
  const bool small = size <= small_size_;
  Block* const free =
      FindReady(shard, Aligned(size),
                stream != nullptr ? shard.FindLane(*stream, small) : shard.FindHostLane(small));
  if (free == nullptr) [[unlikely]]
    return nullptr;
  Point open;
  if (stream != nullptr) {
    open = stream->TryMark();
    if (open == Point()) [[unlikely]]
      return nullptr;
  }
  const bool others_used_it = free->shared && !sync_.IsComplete(free->others);
  birth = others_used_it ? open : free->own;
  return shard.Take(free, Aligned(size), size);
}

[[gnu::always_inline]] inline bool LockedHeap::FreeQuickly(Shard& shard, Block* block,
                                                           Bytes requested) {
  if (block->lane->is_private()) [[unlikely]]
    return false;
  // The host's lane has no stream, and no work to wait for.
  const Stream& stream = block->lane->stream;
  const Point own = stream.TryMark();
  if (own == Point() && stream.is_set()) [[unlikely]]
    return false;
  if (block->shared) [[unlikely]]
    return FreeShared(shard, block, requested, own);
  shard.counters().Remove(requested, block->size);
  shard.ReleaseUnshared(block, own);
  return true;
}

}  // namespace tidegate::internal

#endif  // TIDEGATE_MEMORY_INTERNAL_POOL_LOCKED_HEAP_H_
