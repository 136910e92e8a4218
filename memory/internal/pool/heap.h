// The blocks of a pool or an arena: which are live, free, pending or unmapped.
//
// Freed blocks are kept in "lanes". A lane is the free list of one stream, of the host or of a
// graph, which can reuse the blocks in it without waiting.
//
// The heap is only bookkeeping: it makes no driver call and takes no lock. LockedHeap adds the
// lock, and Placer makes the driver calls.

#ifndef TIDEGATE_MEMORY_INTERNAL_POOL_HEAP_H_
#define TIDEGATE_MEMORY_INTERNAL_POOL_HEAP_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <memory_resource>
#include <span>
#include <utility>
#include <vector>

#include "absl/container/btree_map.h"
#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "tidegate/base/bytes.h"
#include "tidegate/memory/internal/pool/block.h"
#include "tidegate/memory/internal/pool/free_index.h"
#include "tidegate/memory/internal/pool/poll_pacer.h"
#include "tidegate/sync/sync_manager.h"

namespace tidegate::internal {

// Identifies a lane by who reuses its memory: a stream, the host, or the work of a graph. The lane
// of a graph or a PrivatePool is called private.
struct LaneId {
  StreamId slot() const { return is_private() ? graph.stream() : stream.id(); }
  bool is_private() const { return graph != Point(); }
  // The lane's index in the heap's table of lanes.
  size_t number() const { return NumberOf(slot(), small); }
  static size_t NumberOf(StreamId slot, bool small) {
    return (2 * static_cast<size_t>(slot)) + (small ? 1 : 0);
  }
  friend bool operator==(const LaneId&, const LaneId&) = default;

  // Unset for the host and for a PrivatePool, on which only complete work is ordered.
  Stream stream;
  // For a private lane, the point of its graph or PrivatePool. Every block that is freed into the
  // lane gets this as its `own` point, which keeps everyone else from taking or unmapping the
  // block.
  Point graph;
  // A stream or the host may have a second lane, for its small blocks.
  bool small = false;
};

// The freed blocks of one stream slot.
struct Lane : LaneId {
  // Live blocks with a lower serial number were allocated by earlier streams in the same slot.
  uint64_t first_serial = 0;
  // The pending blocks, sorted by the point that each waits for, and then by the order of their
  // frees.
  absl::btree_map<std::pair<Point, uint64_t>, Block*> pending;
  FreeIndex index;
};

// Neighbouring blocks that one thread has taken out of the heap.
struct Claim {
  struct Piece {
    Block* block = nullptr;
    bool mapped = true;
  };
  std::vector<Piece> pieces;
};

class Heap {
 public:
  explicit Heap(const SyncManager& sync) : sync_(sync) {}
  Heap(const Heap&) = delete;
  Heap& operator=(const Heap&) = delete;

  // These return null if the lane has not been opened yet.
  Lane* FindLane(const Stream& stream, bool small) const {
    Lane* lane = LaneAt(LaneId::NumberOf(stream.id(), small));
    return lane != nullptr && lane->stream == stream ? lane : nullptr;
  }
  Lane* FindLane(const LaneId& id) const {
    Lane* lane = LaneAt(id.number());
    return lane != nullptr && static_cast<const LaneId&>(*lane) == id ? lane : nullptr;
  }
  // Finds or creates a lane. A stream's lane inherits the blocks of earlier streams in its slot. A
  // private lane starts empty, because whatever merges with its blocks would be kept from everyone
  // else.
  Lane& OpenLane(const LaneId& id);
  size_t lane_count() const { return lane_count_; }
  // An upper bound on the number of blocks.
  size_t record_count() const { return records_.size(); }

  // The lane's best free block for `size`, or null.
  Block* Find(const Lane& lane, Bytes size) const {
    if (Block* block = lane.index.Find(size)) return block;
    return top_ != nullptr && top_->lane == &lane && top_->size >= size ? top_ : nullptr;
  }

  // Makes a live block of the first `size` bytes of a free one.
  [[gnu::always_inline]] Block* Take(Block* block, Bytes size) {
    Block* taken = block;
    if (block->size > size) {
      taken = SplitFront(block, size);
      if (block != top_) block->lane->index.Update(block);
    } else {
      Unlink(block);
      if (block->shared) block->others.Clear();
    }
    taken->shared = false;
    taken->state = Block::State::kLive;
    taken->serial = ++allocations_;
    return taken;
  }

  // Takes back a block that is in no list, with its fence set.
  void Release(Block* block) {
    if (!block->others.empty() && DeferIfUnordered(block)) return;
    MergeAndLink(block);
  }

  // The fast path of Release(), for a block that only its lane's stream used. `newest` is that
  // stream's newest point, which covers the `own` points of the neighbours too. A neighbour that
  // absorbs the block can often stay where it is in the index.
  [[gnu::always_inline]] void ReleaseUnshared(Block* block, Point newest) {
    Block* const previous = block->previous;
    Block* const next = block->next;
    const bool joins_previous = Mergeable(block, previous);
    if (Mergeable(block, next)) {
      AbsorbPrevious(next);
      if (joins_previous) {
        previous->lane->index.Remove(previous);
        if (previous->shared) [[unlikely]]
          MergeOthers(next, previous);
        AbsorbPrevious(next);
      }
      next->own = newest;
      if (next != top_) next->lane->index.Update(next);
    } else if (joins_previous) {
      previous->size += block->size;
      previous->next = next;
      previous->own = newest;
      next->previous = previous;
      DeleteBlock(block);
      if (next == tail_) {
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

  // The listener, if there is one, is told of each range that stops being pending.
  using Listener = std::function<void(const std::byte* address, Bytes size)>;
  void ListenForReclaims(Listener listener) { on_reclaim_ = std::move(listener); }

  // Moves the pending blocks whose fences have become ordered into their lanes' free indices.
  void ReclaimPending();
  // A fence that covers every pending block.
  const Fence& pending_fence() const { return pending_fence_; }
  Bytes pending() const { return pending_; }
  PollPacer& pacer() { return pacer_; }
  const PollPacer& pacer() const { return pacer_; }

  // --- Changing the layout

  // Adds the single address range of a heap that maps on demand, as one hole.
  void AddRange(std::span<std::byte> range);
  bool maps_on_demand() const { return maps_on_demand_; }
  // Adds a segment, whose blocks never merge with those of another.
  Claim AddSegment(std::span<std::byte> segment);
  bool IsWholeSegment(const Block* first, const Block* last) const {
    return first->previous == &sentinel_ && last->next == &sentinel_;
  }

  // Takes [begin, end) out of the heap. The range starts in or after `first`, and must hold no live
  // or claimed block.
  Claim ClaimRange(Block* first, std::byte* begin, std::byte* end);
  // Undoes a claim. Pieces that have been mapped in the meantime go to `lane`.
  void Restore(const Claim& claim, Lane* lane);
  // Turns a claim into one free block of `lane`, and returns it. REQUIRES: all of it is mapped, and
  // its fence is ordered on `lane`.
  Block* Adopt(const Claim& claim, Lane& lane);
  // The same, but it merges with no neighbour, so the caller must Take() all of it.
  Block* AdoptAlone(const Claim& claim, Lane& lane);
  // Turns a claim into a hole, or forgets its segment. REQUIRES: its memory has gone back to the
  // system.
  void Discard(const Claim& claim);

  // --- Iteration. `visit` must not change the heap.

  using Visitor = absl::FunctionRef<void(Block*)>;
  void ForEachHole(Visitor visit) const;
  // Visits each lane's best free block for `size`, and the free block next to the unmapped tail.
  void ForEachCandidate(Bytes size, Visitor visit) const;
  // Visits the free and the pending blocks, leaving out the free index of `except`.
  void ForEachFreed(Visitor visit, const Lane* except = nullptr) const;
  void ForEachBlock(absl::FunctionRef<void(const Block&)> visit) const;

  absl::Status CheckInvariants(Bytes mapped) const;

 private:
  Lane* LaneAt(size_t number) const {
    return number < lanes_.size() ? lanes_[number].get() : nullptr;
  }

  // The free block next to the unmapped tail is kept out of the index and used last. Growth then
  // packs as well as one block reserved in advance would.
  [[gnu::always_inline]] void Link(Block* block) {
    block->state = Block::State::kFree;
    if (block->next == tail_) {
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
  // Chooses `top_` again after the tail has moved.
  void UpdateTop();

  Block* MergeAndLink(Block* block) {
    if (Mergeable(block, block->previous)) {
      Unlink(block->previous);
      block = MergeWithNext(block->previous);
    }
    if (Mergeable(block, block->next)) {
      Unlink(block->next);
      block = MergeWithNext(block);
    }
    Link(block);
    return block;
  }

  static bool Mergeable(const Block* block, const Block* neighbour) {
    return neighbour->state == Block::State::kFree && neighbour->lane == block->lane;
  }

  // Returns a new record, with no fence, for the first `size` bytes. `block` keeps the rest.
  Block* SplitFront(Block* block, Bytes size) {
    Block* front = NewBlock();
    front->address = block->address;
    front->size = size;
    front->lane = block->lane;
    front->previous = block->previous;
    front->next = block;
    block->previous->next = front;
    block->previous = front;
    block->address += size.count();
    block->size -= size;
    return front;
  }

  // REQUIRES: both are in no list, and their `own` points are of one stream.
  Block* MergeWithNext(Block* block) {
    Block* next = block->next;
    block->size += next->size;
    block->own = std::max(block->own, next->own);
    if (next->shared || block->shared) MergeOthers(block, next);
    block->next = next->next;
    next->next->previous = block;
    DeleteBlock(next);
    return block;
  }
  // Merges the previous block into `block`. The previous one must be in no list and have no
  // `others`, and its `own` point is dropped.
  void AbsorbPrevious(Block* block) {
    Block* const previous = block->previous;
    block->address = previous->address;
    block->size += previous->size;
    block->previous = previous->previous;
    block->previous->next = block;
    DeleteBlock(previous);
  }
  // Moves the neighbour's `others` to `block`.
  void MergeOthers(Block* block, Block* neighbour);

  Block* NewBlock() {
    if (spare_ == nullptr) [[unlikely]] {
      return NewRecord();
    }
    return std::exchange(spare_, spare_->next_free);
  }
  Block* NewRecord();
  // REQUIRES: `others` is empty.
  void DeleteBlock(Block* block) {
    block->state = Block::State::kUnused;
    block->next_free = std::exchange(spare_, block);
  }

  // Moves all of the lane's blocks to the host's. REQUIRES: its slot's work is complete.
  void GiveToHost(const Lane& lane);
  // Makes the block pending and returns true, unless its fence is ordered on its lane.
  bool DeferIfUnordered(Block* block);
  Block* NewRange(std::span<std::byte> range);
  void AddHole(Block* block);
  // These take a free, pending or hole block out of its list, and put it into the list for its
  // state.
  void Detach(Block* block);
  void Attach(Block* block);
  // Cuts a free, pending or hole block in two, both with the same state and fence. Returns the
  // first.
  Block* Cut(Block* block, std::byte* at);
  // These merge the pieces of a claim into one block.
  Block* Fuse(const Claim& claim);
  Block* FuseInto(const Claim& claim, Lane& lane);

  const SyncManager& sync_;
  std::vector<std::unique_ptr<Lane>> lanes_;  // By number.
  size_t lane_count_ = 0;
  uint64_t allocations_ = 0;
  Block* spare_ = nullptr;
  // The hole at the end of the range, and the free block before it. Either may be null.
  Block* tail_ = nullptr;
  Block* top_ = nullptr;

  absl::btree_map<std::byte*, Block*> holes_;
  bool maps_on_demand_ = false;

  std::vector<Lane*> lanes_with_pending_;
  Fence pending_fence_;
  Bytes pending_;
  PollPacer pacer_;
  uint64_t pending_serial_ = 0;
  Listener on_reclaim_;

  // Records are never freed, so a stale Allocation can always be checked. They are allocated in
  // large chunks, so that they do not fragment the process's malloc heap.
  std::pmr::monotonic_buffer_resource record_memory_{std::pmr::new_delete_resource()};
  std::pmr::deque<Block> records_{&record_memory_};
  // The sentinel that is the neighbour at both ends of every range and segment.
  Block sentinel_;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_MEMORY_INTERNAL_POOL_HEAP_H_
