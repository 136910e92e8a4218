#include "tidegate/memory/internal/pool/placement_search.h"

#include <algorithm>
#include <limits>
#include <tuple>

#include "absl/container/flat_hash_set.h"

namespace tidegate::internal {
namespace {

bool IsHole(const Block* block) { return block->state == Block::State::kHole; }

// Ranks blocks by when they became pending. The oldest is likely to be ready soonest.
uint64_t PendingOrder(const Block* block) {
  return block->state == Block::State::kPending ? block->serial
                                                : std::numeric_limits<uint64_t>::max();
}

}  // namespace

PlacementSearch::Readiness PlacementSearch::ReadinessOf(const Block* block,
                                                        const LaneId& lane) const {
  if (IsHole(block)) return Readiness::kHole;
  if (block->state != Block::State::kFree && block->state != Block::State::kPending) {
    return Readiness::kNever;
  }
  const Stream& stream = lane.stream;
  const auto readiness_of = [&](Point point) {
    switch (sync_.StateOf(point)) {
      case PointState::kComplete:
        return Readiness::kComplete;
      case PointState::kQueued:
        if (stream == Stream()) return Readiness::kAfterCompletion;
        if (sync_.IsOrdered(point, stream)) return Readiness::kOrdered;
        return sync_.IsCapturing(stream) ? Readiness::kAfterCompletion : Readiness::kAfterWait;
      case PointState::kOnHost:
        return Readiness::kAfterCompletion;
      default:
        return Readiness::kNever;
    }
  };
  // A graph reuses only what it allocated itself. Its point is among the `others` of an input,
  // which the next launch will read again.
  const bool graphs_own = lane.is_private() && block->own == lane.graph;
  Readiness readiness = graphs_own ? Readiness::kOrdered : readiness_of(block->own);
  for (const Point point : block->others) readiness = std::max(readiness, readiness_of(point));
  if (!IsUnsettled(block, lane)) return readiness;
  const bool can_wait = stream.is_set() && !lane.is_private();
  return std::max(readiness, can_wait ? Readiness::kAfterWait : Readiness::kAfterCompletion);
}

bool PlacementSearch::NeedsHandover(const Block* block, const LaneId& lane) const {
  return handover_ != nullptr && !IsHole(block) && handover_->IsNeeded(*block, lane);
}

bool PlacementSearch::IsUnsettled(const Block* block, const LaneId& lane) const {
  return NeedsHandover(block, lane) && !handover_->IsSettled(*block);
}

bool PlacementSearch::IsCheap(const Block* block, const LaneId& lane) const {
  const Readiness readiness = ReadinessOf(block, lane);
  if (readiness > Readiness::kOrdered) return false;
  if (IsHole(block)) return true;
  if (HasExtents(block) || NeedsHandover(block, lane)) return false;
  // A thread that is allocating right now would soon take the memory back, and each time stops all.
  if (block->lane->shard->busy() && block->lane->slot() != lane.slot()) return false;
  // A small lane takes less than two granules in advance for its next blocks. Anything larger is
  // fair to take from it.
  return lane.small || !block->lane->small || block->size >= 2 * granule_;
}

std::vector<PlacementSearch::Run> PlacementSearch::RunsAround(const std::vector<Block*>& seeds,
                                                              Filter filter) {
  std::vector<Run> runs;
  // Work completes meanwhile, so `filter` may change its answer. No block is in two runs even so.
  absl::flat_hash_set<const Block*> taken;
  const auto take = [&](const Block* block) { return filter(block) && taken.insert(block).second; };
  for (Block* seed : seeds) {
    if (!take(seed)) continue;
    Run& run = runs.emplace_back(Run{seed});
    while (take(run.back()->before())) run.push_back(run.back()->before());
    std::ranges::reverse(run);
    while (take(run.back()->after())) run.push_back(run.back()->after());
  }
  return runs;
}

std::vector<PlacementSearch::Run> PlacementSearch::AllRuns(Filter filter, Bytes least,
                                                           const Lane* except) const {
  std::vector<Block*> seeds;
  const auto add = [&](Block* block) {
    const bool alone = block->before()->state == Block::State::kLive &&
                       block->after()->state == Block::State::kLive;
    if (!alone || block->size >= least) seeds.push_back(block);
  };
  heap_.ForEachHole(add);
  heap_.ForEachFreed(add, except);
  return RunsAround(seeds, filter);
}

std::optional<Placement> PlacementSearch::PlaceCheaply(Bytes size, const LaneId& lane,
                                                       Bytes headroom) const {
  std::vector<Block*> seeds;
  const auto add = [&seeds](Block* block) { seeds.push_back(block); };
  heap_.ForEachHole(add);
  heap_.ForEachCandidate(size, add);
  const auto ready = [&](const Block* b) { return IsCheap(b, lane); };
  return BestIn(RunsAround(seeds, ready), size, lane, headroom);
}

std::optional<Placement> PlacementSearch::PlaceAcrossLanes(Bytes size, const LaneId& lane,
                                                           Bytes headroom) const {
  const auto ready = [&](const Block* b) { return IsCheap(b, lane); };
  // The stream's own index has been tried, and its blocks have merged already.
  return BestIn(AllRuns(ready, size, heap_.FindLane(lane)), size, lane, headroom);
}

std::optional<Placement> PlacementSearch::PlaceAnywhere(Bytes size, const LaneId& lane,
                                                        Bytes headroom) const {
  const auto usable = [&](const Block* b) {
    return ReadinessOf(b, lane) <= Readiness::kAfterWait && !HasExtents(b);
  };
  return BestIn(AllRuns(usable, size), size, lane, headroom);
}

std::optional<Placement> PlacementSearch::BestIn(const std::vector<Run>& runs, Bytes size,
                                                 const LaneId& lane, Bytes headroom) const {
  // Places are compared by, in order: the bytes that exceed the headroom, the number of blocks to
  // wait for, the bytes to map, how recently the first block became pending, and the length of the
  // run.
  using Cost = std::tuple<Bytes, size_t, Bytes, uint64_t, ptrdiff_t>;
  std::optional<Cost> least;
  std::optional<Placement> best;
  for (const Run& run : runs) {
    // Prefix sums, so that the cost of each window of blocks is one subtraction.
    std::vector<Bytes> unmapped(run.size() + 1);
    std::vector<size_t> waits(run.size() + 1);
    std::vector<size_t> unsettled(run.size() + 1);
    for (size_t i = 0; i < run.size(); ++i) {
      unmapped[i + 1] = unmapped[i] + (IsHole(run[i]) ? run[i]->size : Bytes());
      waits[i + 1] = waits[i] + (ReadinessOf(run[i], lane) >= Readiness::kAfterWait ? 1 : 0);
      unsettled[i + 1] = unsettled[i] + (IsUnsettled(run[i], lane) ? 1 : 0);
    }
    for (size_t first = 0, last = 0; first < run.size(); ++first) {
      std::byte* const begin = run[first]->address;
      if (Bytes(run.back()->end() - begin) < size) break;
      while (run[last]->end() < begin + size.count()) ++last;
      std::byte* const end = std::min(AlignUp(begin + size.count()), run[last]->end());

      Bytes to_map = unmapped[last + 1] - unmapped[first];
      if (IsHole(run[last])) to_map -= Bytes(run[last]->end() - end);
      const size_t to_wait = waits[last + 1] - waits[first];
      const Cost cost(Excess(to_map, headroom), to_wait, to_map,
                      to_wait > 0 ? PendingOrder(run[first]) : 0,
                      run.back()->end() - run.front()->address);
      if (!least || cost < *least) {
        least = cost;
        best = Placement{{run[first], begin, end}, to_map, unsettled[last + 1] > unsettled[first]};
      }
    }
  }
  return best;
}

BlockRange PlacementSearch::Interior(const Run& run) const {
  const BlockRange whole = {run.front(), run.front()->address, run.back()->end()};
  if (segments_) return heap_.IsWholeSegment(run.front(), run.back()) ? whole : BlockRange();
  const BlockRange granules = {whole.first, extents_.RoundUp(AlignUp(whole.begin)),
                               extents_.RoundDown(AlignDown(whole.end))};
  return granules.begin < granules.end ? granules : BlockRange();
}

std::vector<BlockRange> PlacementSearch::FindReleasable(Bytes wanted,
                                                        const BlockRange& keep) const {
  const auto releasable = [&](const Block* block) {
    const bool kept = block->address < keep.end && keep.begin < block->end();
    return !kept && ReadinessOf(block, LaneId()) == Readiness::kComplete;
  };
  std::vector<BlockRange> ranges;
  for (const Run& run : AllRuns(releasable, granule_)) {
    if (const BlockRange range = Interior(run); range.first != nullptr) ranges.push_back(range);
  }
  // Small ranges are given back first, because they are the least use to later requests.
  std::ranges::stable_sort(ranges, {}, &BlockRange::size);
  size_t count = 0;
  for (; count < ranges.size() && wanted > Bytes(); ++count) {
    BlockRange& range = ranges[count];
    if (!segments_ && range.size() > wanted) {
      range.begin = extents_.RoundDown(AlignDown(range.end - wanted.count()));
    }
    wanted -= std::min(wanted, range.size());
  }
  ranges.resize(count);
  return ranges;
}

std::vector<BlockRange> PlacementSearch::FindSpent(Filter filter) const {
  std::vector<BlockRange> ranges;
  heap_.ForEachSpent([&](Block* block) {
    if (HasExtents(block) && sync_.IsComplete(block->fence()) && filter(block))
      ranges.push_back(Interior({block}));
  });
  return ranges;
}

std::vector<Block*> PlacementSearch::FindFreedBy(const LaneId& lane, const std::byte* begin,
                                                 const std::byte* end) const {
  const auto wanted = [&](const Block* block) {
    const bool freed =
        block->state == Block::State::kFree || block->state == Block::State::kPending;
    return freed && block->own == lane.graph && block->address < end && begin < block->end();
  };
  for (Run& run : AllRuns(wanted, Bytes())) {
    if (run.front()->address <= begin && end <= run.back()->end()) return std::move(run);
  }
  return {};
}

ReclaimEstimate PlacementSearch::EstimateReclaim(Bytes size, const LaneId& lane) const {
  ReclaimEstimate estimate;
  const auto ever = [&](const Block* b) { return ReadinessOf(b, LaneId()) != Readiness::kNever; };
  for (const Run& run : AllRuns(ever, std::min(size, granule_))) {
    const BlockRange interior = Interior(run);
    estimate.releasable += interior.size();
    for (const Block* block : run) {
      if (IsHole(block)) estimate.releasable -= block->size;
    }
    std::byte* const begin = run.front()->address;
    if (Bytes(run.back()->end() - begin) < size) continue;
    // The granules at the run's ends stay mapped for their live blocks; the rest must be paid for.
    Bytes to_map = interior.size();
    if (!segments_ && interior.first != nullptr) {
      const std::byte* const end = std::max(AlignUp(begin + size.count()), interior.begin);
      to_map = std::min(to_map, Bytes(end - interior.begin));
    }
    estimate.to_map = std::min(to_map, estimate.to_map.value_or(to_map));
  }
  if (!lane.is_private()) return estimate;
  // A private lane's memory is never given back, but serves the lane once other streams are done.
  const auto reusable = [&](const Block* b) {
    return !IsHole(b) && ReadinessOf(b, lane) != Readiness::kNever;
  };
  for (const Run& run : AllRuns(reusable, size)) {
    if (Bytes(run.back()->end() - run.front()->address) >= size) estimate.to_map = Bytes();
  }
  return estimate;
}

std::byte* PlacementSearch::AlignDown(std::byte* address) const {
  return address - (reinterpret_cast<uintptr_t>(address) % granule_.count());
}

std::byte* PlacementSearch::AlignUp(std::byte* address) const {
  return AlignDown(address + granule_.count() - 1);
}

}  // namespace tidegate::internal
