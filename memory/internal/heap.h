// The blocks of a pool or an arena: which are live, free, set aside or unmapped.
//
// It is bookkeeping alone. It makes no driver call and takes no lock; its owner does both.

#ifndef TIDEGATE_MEMORY_INTERNAL_HEAP_H_
#define TIDEGATE_MEMORY_INTERNAL_HEAP_H_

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
#include "tidegate/memory/internal/block.h"
#include "tidegate/memory/internal/free_index.h"
#include "tidegate/memory/internal/poll_pacer.h"
#include "tidegate/sync/sync_manager.h"

namespace tidegate::internal {

// Who reuses a lane's memory: a stream, the host, or the work of a graph.
struct LaneId {
  StreamId slot() const { return is_private() ? graph.stream() : stream.id(); }
  bool is_private() const { return graph != Point(); }
  // Its place in a table of all lanes.
  size_t number() const { return NumberOf(slot(), small); }
  static size_t NumberOf(StreamId slot, bool small) {
    return (2 * static_cast<size_t>(slot)) + (small ? 1 : 0);
  }
  friend bool operator==(const LaneId&, const LaneId&) = default;

  // Unset for the host and for a PrivatePool, on which only complete work is ordered.
  Stream stream;
  // For a private lane, the point of its graph or PrivatePool. That is the `own` point of all that
  // is freed into the lane, which keeps everyone else from taking or unmapping it.
  Point graph;
  // A stream or the host may have a second lane, for its small blocks.
  bool small = false;
};

// Freed memory of one slot.
struct Lane : LaneId {
  // Live blocks with a lower serial were allocated by the slot's earlier tenants.
  uint64_t first_serial = 0;
  // By blocker, then by place in line.
  absl::btree_map<std::pair<Point, uint64_t>, Block*> aside;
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

  // Null if the stream has not allocated yet.
  Lane* FindLane(const Stream& stream, bool small) const {
    Lane* lane = LaneAt(LaneId::NumberOf(stream.id(), small));
    return lane != nullptr && lane->stream == stream ? lane : nullptr;
  }
  Lane* FindLane(const LaneId& id) const {
    Lane* lane = LaneAt(id.number());
    return lane != nullptr && static_cast<const LaneId&>(*lane) == id ? lane : nullptr;
  }
  // A stream's lane inherits the memory of its slot's earlier tenants. A private lane starts empty,
  // since it keeps from everyone else all that merges with what it frees.
  Lane& OpenLane(const LaneId& id);
  size_t lane_count() const { return lane_count_; }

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
    taken->serial = ++taken_;
    return taken;
  }

  // Takes back a block that is in no list, with its fence set.
  void Release(Block* block) {
    if (!block->others.empty() && SetAsideIfUnordered(block)) return;
    MergeAndLink(block);
  }

  // The same for a block that is not shared, with the newest point of its lane's stream. That
  // covers its neighbours' own, and a neighbour that takes it in can keep its place in the index.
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

  // --- Blocks that are set aside

  // Is told of each stretch that stops being set aside. It may be null.
  using Listener = std::function<void(const std::byte* address, Bytes size)>;
  void ListenForReclaims(Listener listener) { on_reclaim_ = std::move(listener); }

  // Moves those whose fences have become ordered into their lanes' indices.
  void ReclaimAside();
  // Covers all of their fences.
  const Fence& aside_fence() const { return aside_fence_; }
  Bytes aside() const { return aside_; }
  PollPacer& pacer() { return pacer_; }
  const PollPacer& pacer() const { return pacer_; }

  // --- Changing the layout

  // The one address range of a heap that maps on demand, as a hole.
  void AddRange(std::span<std::byte> range);
  // A piece of memory that merges with no other.
  Claim AddSegment(std::span<std::byte> segment);
  bool IsWholeSegment(const Block* first, const Block* last) const {
    return first->previous == &edge_ && last->next == &edge_;
  }

  // Takes [begin, end), which starts in or after `first` and holds no live or claimed block.
  Claim ClaimRange(Block* first, std::byte* begin, std::byte* end);
  // Puts the pieces back as they were; those mapped since go to `lane`.
  void Restore(const Claim& claim, Lane* lane);
  // Makes one free block of `lane`, and returns it. REQUIRES: all is mapped, and ordered on `lane`.
  Block* Adopt(const Claim& claim, Lane& lane);
  // The same, but it merges with no neighbour, so the caller must Take() all of it.
  Block* AdoptAlone(const Claim& claim, Lane& lane);
  // REQUIRES: its memory has gone back to the system.
  void Discard(const Claim& claim);

  // --- Looking. `visit` must not change the heap.

  using Visitor = absl::FunctionRef<void(Block*)>;
  void ForEachHole(Visitor visit) const;
  // Each lane's best free block for `size`, and the one next to the tail.
  void ForEachCandidate(Bytes size, Visitor visit) const;
  // Free and set aside, but for the index of `except`.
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
  // Restores that rule after the tail has moved.
  void Retop();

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
  // Adds the block before it, which is in no list and has no `others`, and ignores its `own`.
  void AbsorbPrevious(Block* block) {
    Block* const previous = block->previous;
    block->address = previous->address;
    block->size += previous->size;
    block->previous = previous->previous;
    block->previous->next = block;
    DeleteBlock(previous);
  }
  // Moves the neighbour's to the block.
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
  bool SetAsideIfUnordered(Block* block);
  Block* NewRange(std::span<std::byte> range);
  void AddHole(Block* block);
  // Takes a free, aside or hole block out of its list, or puts it into the list for its state.
  void Detach(Block* block);
  void Attach(Block* block);
  // Cuts a free, aside or hole block in two of the same kind and fence. Returns the first.
  Block* Cut(Block* block, std::byte* at);
  Block* Fuse(const Claim& claim);
  Block* FuseInto(const Claim& claim, Lane& lane);

  const SyncManager& sync_;
  std::vector<std::unique_ptr<Lane>> lanes_;  // By number.
  size_t lane_count_ = 0;
  uint64_t taken_ = 0;
  Block* spare_ = nullptr;
  // The hole at the end of the range, and the free block before it. Either may be null.
  Block* tail_ = nullptr;
  Block* top_ = nullptr;

  absl::btree_map<std::byte*, Block*> holes_;
  bool maps_on_demand_ = false;

  std::vector<Lane*> lanes_with_aside_;
  Fence aside_fence_;
  Bytes aside_;
  PollPacer pacer_;
  uint64_t aside_serial_ = 0;
  Listener on_reclaim_;

  // Records are never freed, so a stale Allocation can always be checked.
  // They come in large pieces, so that they do not pin the pages of the process's own heap.
  std::pmr::monotonic_buffer_resource record_memory_{std::pmr::new_delete_resource()};
  std::pmr::deque<Block> records_{&record_memory_};
  // The neighbour at both ends of every range and segment.
  Block edge_;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_MEMORY_INTERNAL_HEAP_H_
