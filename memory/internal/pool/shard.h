// The part of a heap that one stream's allocations and frees change: its lanes, their blocks and
// their counters. Each shard has a lock of its own, so threads with different streams share
// nothing.
//
// Where a shard's memory adjoins anything else, a boundary record stands between the two. Splitting
// or merging a block changes its neighbours' links, and the boundary keeps that inside the shard.
// Only the Heap, with every shard locked, looks past a boundary or moves memory between shards.
//
// The caller holds the lock. A shard is only bookkeeping, and makes no driver call.

#ifndef TIDEGATE_MEMORY_INTERNAL_POOL_SHARD_H_
#define TIDEGATE_MEMORY_INTERNAL_POOL_SHARD_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/functional/function_ref.h"
#include "tidegate/base/bytes.h"
#include "tidegate/base/internal/spin_lock.h"
#include "tidegate/memory/internal/pool/block.h"
#include "tidegate/memory/internal/pool/block_records.h"
#include "tidegate/memory/internal/pool/lane.h"
#include "tidegate/memory/internal/pool/memory_counters.h"
#include "tidegate/memory/internal/pool/poll_pacer.h"
#include "tidegate/sync/sync_manager.h"

namespace tidegate::internal {

// It is aligned to two cache lines, because processors fetch them in pairs.
class ABSL_LOCKABLE alignas(128) Shard : public SpinLock {
 public:
  // Streams share a shard only if their slots differ by a multiple of this.
  static constexpr size_t kCount = kShardCount;
  static size_t IndexOf(StreamId slot) { return static_cast<size_t>(slot) % kCount; }
  // Private lanes are in the host's shard, since their blocks pass to the host in the end.
  static size_t IndexOf(const LaneId& id) {
    return IndexOf(id.is_private() ? StreamId() : id.slot());
  }

  // Is told of each range that stops being pending.
  using Listener = std::function<void(const std::byte* address, Bytes size)>;

  // `sync` and `on_reclaim`, which may be empty, must outlive the shard.
  Shard(size_t index, const SyncManager& sync, const Listener& on_reclaim)
      : counters_(index), sync_(sync), on_reclaim_(on_reclaim) {}
  Shard(const Shard&) = delete;
  Shard& operator=(const Shard&) = delete;

  // --- Lanes

  // These return null if the lane has not been opened yet.
  Lane* FindLane(const Stream& stream, bool small) const {
    Lane* lane = LaneAt(PositionOf(stream.id(), small));
    return lane != nullptr && lane->stream == stream ? lane : nullptr;
  }
  Lane* FindHostLane(bool small) const { return LaneAt(PositionOf(StreamId(), small)); }
  Lane* FindLane(const LaneId& id) const {
    Lane* lane = LaneAt(PositionOf(id));
    return lane != nullptr && static_cast<const LaneId&>(*lane) == id ? lane : nullptr;
  }
  // Finds or creates a lane. A stream's lane inherits the blocks of earlier streams in its slot. A
  // private lane starts empty, because whatever merges with its blocks would be kept from everyone
  // else.
  Lane& OpenLane(const LaneId& id);
  const std::vector<std::unique_ptr<Lane>>& lanes() const { return lanes_; }

  // --- Allocating and freeing

  // The lane's best free block for `size`, or null.
  Block* Find(const Lane& lane, Bytes size) const {
    if (Block* block = lane.index.Find(size)) return block;
    return top_ != nullptr && top_->lane == &lane && top_->size >= size ? top_ : nullptr;
  }

  // Makes a live block of the first `size` bytes of a free one.
  [[gnu::always_inline]] Block* Take(Block* block, Bytes size, Bytes requested) {
    Block* taken = block;
    if (block->size > size) {
      taken = records_.SplitFront(block, size);
      if (block != top_) block->lane->index.Update(block);
    } else {
      Unlink(block);
      if (block->shared) block->others.Clear();
    }
    taken->shared = false;
    taken->state = Block::State::kLive;
    taken->serial = counters_.Add(requested, size);
    return taken;
  }

  // Takes back a block that is in no list, with its fence set. Returns false if it is pending.
  bool Release(Block* block);
  // The same for a block that is known to be held back by `blocker`, one of its `others`.
  void Defer(Block* block, Point blocker);

  // The fast path of Release(), for a block that only its lane's stream used. `newest` is that
  // stream's newest point, which covers the `own` points of the neighbours too. A neighbour that
  // absorbs the block can often stay where it is in the index.
  [[gnu::always_inline]] void ReleaseUnshared(Block* block, Point newest) {
    Block* const previous = block->previous;
    Block* const next = block->next;
    const bool joins_previous = Mergeable(block, previous);
    if (Mergeable(block, next)) {
      records_.AbsorbPrevious(next);
      if (joins_previous) {
        previous->lane->index.Remove(previous);
        if (previous->shared) [[unlikely]]
          MergeOthers(next, previous);
        records_.AbsorbPrevious(next);
      }
      next->own = newest;
      if (next != top_) next->lane->index.Update(next);
    } else if (joins_previous) {
      previous->size += block->size;
      previous->next = next;
      previous->own = newest;
      next->previous = previous;
      records_.Delete(block);
      if (next->state == Block::State::kLastBoundary) {
        previous->lane->index.Remove(previous);
        top_ = previous;
      } else {
        previous->lane->index.Update(previous);
      }
    } else {
      block->own = newest;
      Link(block);
    }
  }

  // --- Pending blocks

  // Moves the pending blocks whose fences have become ordered into their lanes' free indices.
  void ReclaimPending();
  // A fence that covers every pending block.
  const Fence& pending_fence() const { return pending_fence_; }
  PollPacer& pacer() { return pacer_; }
  const PollPacer& pacer() const { return pacer_; }

  ShardCounters& counters() { return counters_; }

  // --- For the Heap

  BlockRecords& records() { return records_; }
  // The free block next to the unmapped tail, if it is this shard's. It is kept out of the index
  // and used last. Growth then packs as well as one block reserved in advance would.
  Block* top() const { return top_; }
  // Whether the shard has allocated since Watch(), which shows that another thread is using it.
  void Watch() { watched_serial_ = counters_.last_serial(); }
  bool busy() const { return counters_.last_serial() != watched_serial_; }
  // These take a free or pending block out of its list, and put it into the list for its state.
  void Detach(Block* block);
  void Attach(Block* block);
  // Makes a block free, and returns what it has become part of. REQUIRES: it is in no list, and its
  // fence is ordered on its lane.
  Block* MergeAndLink(Block* block);

  static bool Mergeable(const Block* block, const Block* neighbour) {
    return neighbour->state == Block::State::kFree && neighbour->lane == block->lane;
  }

 private:
  // Streams' lanes have the even places in `by_position_`, and private lanes the odd ones.
  static size_t PositionOf(StreamId slot, bool small) {
    return (static_cast<size_t>(slot) / kCount * 8) + (small ? 2 : 0);
  }
  static size_t PositionOf(const LaneId& id) {
    if (id.is_private()) return (2 * static_cast<size_t>(id.slot())) + 1;
    return PositionOf(id.slot(), id.small) + (id.spent ? 4 : 0);
  }
  Lane* LaneAt(size_t position) const {
    return position < by_position_.size() ? by_position_[position] : nullptr;
  }

  [[gnu::always_inline]] void Link(Block* block) {
    block->state = Block::State::kFree;
    if (block->next->state == Block::State::kLastBoundary) {
      top_ = block;
    } else {
      block->lane->index.Insert(block);
    }
  }
  [[gnu::always_inline]] void Unlink(Block* block) {
    if (block == top_) {
      top_ = nullptr;
    } else {
      block->lane->index.Remove(block);
    }
  }

  // Moves the `others` of one block to its neighbour.
  void MergeOthers(Block* to, Block* from);
  // Makes the block pending and returns true, unless its fence is ordered on its lane.
  bool DeferIfUnordered(Block* block);
  // Moves all of the lane's blocks to the host's. REQUIRES: its slot's work is complete.
  void GiveToHost(const Lane& lane);

  ShardCounters counters_;
  std::vector<Lane*> by_position_;
  Block* top_ = nullptr;
  PollPacer pacer_;
  BlockRecords records_;

  const SyncManager& sync_;
  const Listener& on_reclaim_;
  std::vector<std::unique_ptr<Lane>> lanes_;
  std::vector<Lane*> lanes_with_pending_;
  Fence pending_fence_;
  uint64_t pending_serial_ = 0;
  uint64_t watched_serial_ = 0;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_MEMORY_INTERNAL_POOL_SHARD_H_
