// Searches a heap's free, pending and unmapped blocks for what one lane's index cannot answer:
// where a request can go by merging and mapping, and what can be given back to the system.
//
// A search is valid while the heap's lock is held and the heap is unchanged. Its cost is
// proportional to the number of blocks that are not live.

#ifndef TIDEGATE_MEMORY_INTERNAL_POOL_PLACEMENT_SEARCH_H_
#define TIDEGATE_MEMORY_INTERNAL_POOL_PLACEMENT_SEARCH_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "tidegate/base/bytes.h"
#include "tidegate/memory/internal/pool/backing.h"
#include "tidegate/memory/internal/pool/handover.h"
#include "tidegate/memory/internal/pool/heap.h"
#include "tidegate/sync/sync_manager.h"

namespace tidegate::internal {

// A range of addresses that starts in or after `first`.
struct BlockRange {
  Bytes size() const { return Bytes(end - begin); }

  Block* first = nullptr;
  std::byte* begin = nullptr;
  std::byte* end = nullptr;
};

struct Placement {
  // The range ends on a granule boundary where it can, so it may be longer than the request.
  BlockRange range;
  Bytes to_map;
  // Whether it has a block that the Handover has not settled.
  bool unsettled = false;
};

// What the heap will be able to do once all pending work is complete.
struct ReclaimEstimate {
  Bytes releasable;
  // The fewest bytes that the request will need mapped, after everything releasable has been
  // released. Unset if the request fits in no gap.
  std::optional<Bytes> to_map;
};

class PlacementSearch {
 public:
  // All but FindFreedBy() read the backing's extents, and `handover` unless it is null.
  PlacementSearch(const Heap& heap, const SyncManager& sync, const Backing& backing,
                  const Handover* handover = nullptr)
      : heap_(heap),
        sync_(sync),
        handover_(handover),
        extents_(backing.extents()),
        granule_(backing.traits().granule),
        segments_(!heap.maps_on_demand()) {}

  // The best place that needs no wait, looking only around holes and each lane's best block.
  std::optional<Placement> PlaceCheaply(Bytes size, const LaneId& lane, Bytes headroom) const;
  // The same, but looking at all free blocks, so that blocks of several lanes can be merged.
  std::optional<Placement> PlaceAcrossLanes(Bytes size, const LaneId& lane, Bytes headroom) const;
  // The best place among all that the lane's stream can wait for. It may need more than `headroom`.
  std::optional<Placement> PlaceAnywhere(Bytes size, const LaneId& lane, Bytes headroom) const;

  // Returns ranges of up to about `wanted` bytes that can be given back now, outside `keep`.
  std::vector<BlockRange> FindReleasable(Bytes wanted, const BlockRange& keep) const;

  // Returns the ranges with spent extents that are complete and pass the filter.
  std::vector<BlockRange> FindSpent(absl::FunctionRef<bool(const Block*)> filter) const;
  bool HasExtents(const Block* block) const {
    return extents_.Overlap(block->address, block->end());
  }

  // Returns the blocks that cover [begin, end) if the private lane has freed all of that range, and
  // otherwise none.
  std::vector<Block*> FindFreedBy(const LaneId& lane, const std::byte* begin,
                                  const std::byte* end) const;

  ReclaimEstimate EstimateReclaim(Bytes size, const LaneId& lane) const;

 private:
  // How soon a block can serve a lane, soonest first.
  enum class Readiness : uint8_t {
    kHole,
    kComplete,
    kOrdered,
    kAfterWait,
    kAfterCompletion,
    kNever
  };
  // Blocks that are neighbours in memory, in order of address.
  using Run = std::vector<Block*>;
  using Filter = absl::FunctionRef<bool(const Block*)>;

  Readiness ReadinessOf(const Block* block, const LaneId& lane) const;
  bool NeedsHandover(const Block* block, const LaneId& lane) const;
  bool IsUnsettled(const Block* block, const LaneId& lane) const;
  // Whether the lane can take the block without a wait or a handover, without taking it from a busy
  // thread, and without putting a large block among small ones.
  bool IsCheap(const Block* block, const LaneId& lane) const;
  // The longest runs of neighbours that pass `filter` and hold one of `seeds`.
  static std::vector<Run> RunsAround(const std::vector<Block*>& seeds, Filter filter);
  // Returns the runs of blocks that pass `filter`. It may leave out a run that is shorter than
  // `least`, or is a single block in the free index of `except`.
  std::vector<Run> AllRuns(Filter filter, Bytes least, const Lane* except = nullptr) const;
  std::optional<Placement> BestIn(const std::vector<Run>& runs, Bytes size, const LaneId& lane,
                                  Bytes headroom) const;
  // The part of a run that can be given back: whole granules and extents, or a whole segment.
  BlockRange Interior(const Run& run) const;

  std::byte* AlignUp(std::byte* address) const;
  std::byte* AlignDown(std::byte* address) const;

  const Heap& heap_;
  const SyncManager& sync_;
  const Handover* const handover_;
  const Extents& extents_;
  const Bytes granule_;
  const bool segments_;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_MEMORY_INTERNAL_POOL_PLACEMENT_SEARCH_H_
