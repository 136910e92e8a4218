#include "tidegate/memory/internal/pool/handover.h"

#include <algorithm>
#include <utility>

#include "tidegate/base/status.h"

namespace tidegate::internal {
namespace {

// A stream that is being captured runs no new work, and its earlier work cannot be waited for. One
// that has failed runs none either.
bool IsOutOfReach(const absl::Status& status) {
  return absl::IsFailedPrecondition(status) || absl::IsAborted(status);
}

}  // namespace

bool Covers(const Fence& fence, Point point) {
  return point == Point() || std::ranges::any_of(fence, [&](Point newest) {
           return newest.stream() == point.stream() && point <= newest;
         });
}

bool Handover::IsNeeded(const Block& block, const LaneId& lane) const {
  const Lane& from = *block.lane;
  return enabled() && from.stream.is_set() && !from.is_private() &&
         (from.stream != lane.stream || lane.is_private());
}

bool Handover::IsSettled(const Block& block) const { return Covers(settled_, block.own); }

absl::Status Handover::Settle(const Fence& freed) {
  if (!enabled()) return absl::OkStatus();
  TG_RETURN_IF_ERROR(PollMarks());
  const auto settled = [this](Point point) { return Covers(settled_, point); };
  if (!marks_.empty() || std::ranges::all_of(freed, settled)) return absl::OkStatus();
  settling_ = freed;
  marks_ = MarkAllStreams();
  // A lone stream's work on its blocks is all in their fences.
  if (marks_.size() == 1) marks_.Clear();
  return PollMarks();
}

absl::Status Handover::PollMarks() {
  Fence unfinished;
  for (const Point mark : marks_) {
    const absl::StatusOr<bool> complete = sync_.Query(mark);
    if (IsOutOfReach(complete.status())) continue;
    TG_RETURN_IF_ERROR(complete.status());
    if (!*complete) unfinished.Add(mark);
  }
  marks_ = std::move(unfinished);
  if (marks_.empty()) settled_.Add(std::exchange(settling_, {}));
  return absl::OkStatus();
}

absl::Status Handover::OrderAfterAllStreams(const Stream& stream) {
  for (const Point mark : MarkAllStreams()) {
    if (absl::Status waited = sync_.Wait(stream, mark); !IsOutOfReach(waited))
      TG_RETURN_IF_ERROR(waited);
  }
  return sync_.Check(stream);
}

Fence Handover::MarkAllStreams() {
  Fence marks;
  const HeapLock lock(locked_);
  for (const auto& shard : locked_.heap().shards()) {
    for (const auto& lane : shard->lanes()) marks.Add(lane->stream.TryMark());
  }
  return marks;
}

}  // namespace tidegate::internal
