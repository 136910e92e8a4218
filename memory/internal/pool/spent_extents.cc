#include "tidegate/memory/internal/pool/spent_extents.h"

#include <algorithm>

#include "tidegate/base/status.h"
#include "tidegate/memory/internal/pool/handover.h"
#include "tidegate/memory/internal/pool/placement_search.h"

namespace tidegate::internal {
namespace {

constexpr absl::Duration kLongestWait = absl::Seconds(1);

bool IsOf(const Block& block, const LaneId& lane) {
  return lane.stream.is_set() && block.lane->stream == lane.stream;
}

}  // namespace

absl::Status SpentExtents::Return(const LaneId& lane, absl::Duration timeout) {
  const Work work = MarkWork(lane);
  TG_RETURN_IF_ERROR(mapper_.Await(work.to_await, std::min(timeout, kLongestWait)));
  TG_RETURN_IF_ERROR(mapper_.Poll(work.to_poll));

  const MutexLock layout_lock(mapper_.mu());
  if (mapper_.frozen()) return absl::OkStatus();
  const auto may_go = [&](const Block* block) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mapper_.mu()) {
    return IsOf(*block, lane) ? Covers(marked_, block->own)
                              : !mapper_.handover().IsNeeded(*block, lane);
  };
  return mapper_.Release([&](const PlacementSearch& search) { return search.FindSpent(may_go); })
      .status();
}

SpentExtents::Work SpentExtents::MarkWork(const LaneId& lane) {
  const MutexLock layout_lock(mapper_.mu());
  const HeapLock lock(locked_);
  const PlacementSearch search = mapper_.search();
  Work work;
  bool any = false;
  locked_.heap().ForEachSpent([&](Block* block) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mapper_.mu()) {
    if (!search.HasExtents(block)) return;
    any = true;
    if (IsOf(*block, lane) && !Covers(marked_, block->own)) {
      block->own = std::max(block->own, lane.stream.TryMark());
      work.to_await.Add(block->own);
    }
    if (!mapper_.handover().IsNeeded(*block, lane)) work.to_poll.Add(block->fence());
  });
  if (any) {
    mapper_.StopMappingExtents();
  } else {
    none_at_ = locked_.spends();
  }
  // A stream that outlasted the last wait is not waited for again until it has caught up.
  const bool behind = std::ranges::any_of(marked_, [&](Point point) {
    return point.stream() == lane.slot() && !sync_.IsComplete(point);
  });
  marked_.Add(work.to_await);
  if (behind) work.to_await.Clear();
  return work;
}

}  // namespace tidegate::internal
