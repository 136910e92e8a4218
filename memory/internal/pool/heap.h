// The layout of a pool's or an arena's memory: which shard has each block, and where the holes are.
//
// The heap is only bookkeeping: it makes no driver call and takes no lock. LockedHeap holds every
// shard's lock around these calls, and Mapper makes the driver calls.

#ifndef TIDEGATE_MEMORY_INTERNAL_POOL_HEAP_H_
#define TIDEGATE_MEMORY_INTERNAL_POOL_HEAP_H_

#include <cstddef>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "absl/container/btree_map.h"
#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "tidegate/base/bytes.h"
#include "tidegate/memory/internal/pool/block.h"
#include "tidegate/memory/internal/pool/block_records.h"
#include "tidegate/memory/internal/pool/lane.h"
#include "tidegate/memory/internal/pool/shard.h"
#include "tidegate/sync/sync_manager.h"

namespace tidegate::internal {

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

  // It needs none of the other shards' locks.
  Shard& AddShard(size_t index);
  const std::vector<std::unique_ptr<Shard>>& shards() const { return shards_; }
  // Null if the lane has not been opened yet.
  Lane* FindLane(const LaneId& id) const;
  size_t lane_count() const;
  // An upper bound on the number of blocks.
  size_t record_count() const;

  void ListenForReclaims(Shard::Listener listener) { on_reclaim_ = std::move(listener); }
  void ReclaimPending();

  // --- Changing the layout

  // Adds the single address range of a heap that maps on demand, as one hole.
  void AddRange(std::span<std::byte> range);
  bool maps_on_demand() const { return maps_on_demand_; }
  // Adds a segment, whose blocks never merge with those of another.
  Claim AddSegment(std::span<std::byte> segment);
  bool IsWholeSegment(const Block* first, const Block* last) const {
    return first->before() == &sentinel_ && last->after() == &sentinel_;
  }

  // Takes [begin, end) out of the heap. The range starts in or after `first`, and must hold no live
  // or claimed block.
  Claim ClaimRange(Block* first, std::byte* begin, std::byte* end);
  // Undoes a claim. Pieces that have been mapped in the meantime go to `lane`.
  void Restore(const Claim& claim, Lane* lane);
  // Turns a claim into one free block of `lane`, and returns it. REQUIRES: all of it is mapped, and
  // its fence is ordered on `lane`.
  Block* Adopt(const Claim& claim, Lane& lane);
  // The same, but it merges with no neighbour, so the caller must Take() from it, and merge any
  // rest.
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
  // Visits the blocks of the spent lanes.
  void ForEachSpent(Visitor visit) const;
  void ForEachBlock(absl::FunctionRef<void(const Block&)> visit);

  absl::Status CheckInvariants(Bytes mapped, Bytes pending);

 private:
  // Where the records of the lane's blocks come from. A hole has no lane.
  BlockRecords& RecordsOf(const Lane* lane) {
    return lane != nullptr ? lane->shard->records() : records_;
  }

  Block* NewRange(std::span<std::byte> range);
  // Makes a hole of the blocks from `first` to `last`, which are in no list.
  void AddHole(Block* first, Block* last);
  // These take a free, pending or hole block out of its list, and put it into the list for its
  // state.
  void Detach(Block* block);
  void Attach(Block* block);
  // Cuts a free, pending or hole block in two, both with the same state and fence. Returns the
  // first.
  Block* Cut(Block* block, std::byte* at);
  // Merges the pieces of a claim into one claimed block of `lane`, with all of their fences.
  Block* Fuse(const Claim& claim, Lane& lane);

  // Deletes the records from `first` to `last`, which are in no list, and the boundaries around
  // them.
  void Erase(Block* first, Block* last);
  // Puts one claimed block of `lane`, with no fence, in their place.
  Block* Replace(Block* first, Block* last, Lane* lane);
  // Links two neighbours, through a boundary for each shard if they are not in the same one.
  void Join(Block* left, Block* right);
  // Finds the last boundary and the top again, after the layout has changed.
  void UpdateTop();

  const SyncManager& sync_;
  Shard::Listener on_reclaim_;
  std::vector<std::unique_ptr<Shard>> shards_;

  absl::btree_map<std::byte*, Block*> holes_;
  // The hole at the end of the range, and the boundary before it. Either may be null.
  Block* tail_ = nullptr;
  Block* last_boundary_ = nullptr;
  bool maps_on_demand_ = false;

  BlockRecords records_;
  // The sentinel that is the neighbour at both ends of every range and segment.
  Block sentinel_;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_MEMORY_INTERNAL_POOL_HEAP_H_
