#include "tidegate/memory/internal/pool/handover.h"

#include <algorithm>
#include <utility>

#include "tidegate/base/status.h"

namespace tidegate::internal {
namespace {

// No event can be recorded on a stream that is being captured or has failed, so it is left out.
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

absl::Status Handover::Settle() {
  if (!enabled()) return absl::OkStatus();
  TG_RETURN_IF_ERROR(PollMarks());
  if (!marks_.empty()) return absl::OkStatus();
  const Fence unsettled = Unsettled();
  if (unsettled.empty()) return absl::OkStatus();
  marks_ = budget_.MarkStreams(sync_);
  for (Point own : unsettled) {
    // More blocks can still be freed in an open epoch, and these marks would not cover them.
    if (std::ranges::find(marks_, own) != marks_.end())
      own = Point(own.stream(), Epoch{static_cast<uint64_t>(own.epoch()) - 1});
    settling_.Add(own);
  }
  // A lone stream's work on its own blocks is all in their fences.
  if (marks_.size() == 1 && unsettled.size() == 1 &&
      marks_.begin()->stream() == unsettled.begin()->stream())
    marks_.Clear();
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
  for (const Point mark : budget_.MarkStreams(sync_)) {
    if (mark.stream() == stream.id()) continue;
    // The query records the event, since unlike a wait it never breaks a capture to do so.
    const absl::Status recorded = sync_.Query(mark).status();
    if (IsOutOfReach(recorded)) continue;
    TG_RETURN_IF_ERROR(recorded);
    TG_RETURN_IF_ERROR(sync_.Wait(stream, mark));
  }
  return absl::OkStatus();
}

Fence Handover::Unsettled() {
  Fence unsettled;
  const HeapLock lock(locked_);
  locked_.heap().ForEachFreed([&](const Block* block) {
    if (IsNeeded(*block, LaneId()) && !IsSettled(*block)) unsettled.Add(block->own);
  });
  return unsettled;
}

}  // namespace tidegate::internal
