// Looks at the stretches of a heap that hold nothing live, to plan what one index cannot answer:
// where a request can go by merging and mapping, and what can be given back.
//
// A survey is valid while the heap's lock is held and the heap is unchanged. Its cost follows the
// number of blocks that are not live.

#ifndef TIDEGATE_MEMORY_INTERNAL_PLACEMENT_SEARCH_H_
#define TIDEGATE_MEMORY_INTERNAL_PLACEMENT_SEARCH_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "tidegate/base/bytes.h"
#include "tidegate/memory/internal/heap.h"
#include "tidegate/sync/sync_manager.h"

namespace tidegate::internal {

// A range of addresses that starts in or after `first`.
struct Extent {
  Bytes size() const { return Bytes(end - begin); }

  Block* first = nullptr;
  std::byte* begin = nullptr;
  std::byte* end = nullptr;
};

struct Placement {
  // It ends on a granule where it can, so it may be longer than the request.
  Extent extent;
  Bytes to_map;
};

// How things will stand once all pending work is complete.
struct ReclaimEstimate {
  Bytes releasable;
  // The least to map for the request after releasing all that. Unset if it fits in no gap.
  std::optional<Bytes> to_map;
};

class PlacementSearch {
 public:
  // `granule` is the unit of mapping; a heap of segments gives them back whole instead.
  PlacementSearch(const Heap& heap, const SyncManager& sync, Bytes granule, bool segments)
      : heap_(heap), sync_(sync), granule_(granule), segments_(segments) {}

  // The best place that needs no wait, looking only around holes and each lane's best block.
  std::optional<Placement> PlaceCheaply(Bytes size, const LaneId& lane, Bytes headroom) const;
  // The same among all free memory, where several lanes' blocks may do together.
  std::optional<Placement> PlaceAcrossLanes(Bytes size, const LaneId& lane, Bytes headroom) const;
  // The best place among all that the lane's stream can wait for. It may need more than `headroom`.
  std::optional<Placement> PlaceAnywhere(Bytes size, const LaneId& lane, Bytes headroom) const;

  // Up to about `wanted` bytes that can be given back now, away from `keep`.
  std::vector<Extent> FindReleasable(Bytes wanted, const Extent& keep) const;

  // The blocks that cover [begin, end), if the private lane has freed all of that; else none.
  std::vector<Block*> FindFreedBy(const LaneId& lane, const std::byte* begin,
                                  const std::byte* end) const;

  ReclaimEstimate LookAhead(Bytes size, const LaneId& lane) const;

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
  using Run = std::vector<Block*>;
  using Filter = absl::FunctionRef<bool(const Block*)>;

  Readiness ReadinessOf(const Block* block, const LaneId& lane) const;
  // Whether taking it needs no wait, and puts no large block among small ones.
  bool IsCheap(const Block* block, const LaneId& lane) const;
  // The longest runs of neighbours that pass `filter` and hold one of `seeds`.
  static std::vector<Run> RunsAround(const std::vector<Block*>& seeds, Filter filter);
  // It may leave out those that are shorter than `least`, or are one block in the index of
  // `except`.
  std::vector<Run> AllRuns(Filter filter, Bytes least, const Lane* except = nullptr) const;
  std::optional<Placement> BestIn(const std::vector<Run>& runs, Bytes size, const LaneId& lane,
                                  Bytes headroom) const;
  // The part of a run that can be given back: whole granules, or a whole segment.
  Extent Interior(const Run& run) const;

  std::byte* AlignUp(std::byte* address) const;
  std::byte* AlignDown(std::byte* address) const;

  const Heap& heap_;
  const SyncManager& sync_;
  const Bytes granule_;
  const bool segments_;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_MEMORY_INTERNAL_PLACEMENT_SEARCH_H_
