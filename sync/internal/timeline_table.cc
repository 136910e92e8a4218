#include "tidegate/sync/internal/timeline_table.h"

#include <algorithm>

#include "absl/strings/str_cat.h"

namespace tidegate::internal {

TimelineTable::TimelineTable(Backend& backend)
    : backend_(backend), events_(backend), link_events_(backend) {
  AddSlot();
}

void TimelineTable::ForEach(absl::FunctionRef<void(Timeline&)> visit) const {
  for (size_t slot = 0; slot < size_; ++slot) visit(*Find(static_cast<StreamId>(slot)));
}

absl::StatusOr<Timeline*> TimelineTable::AcquireSlot() {
  const MutexLock lock(mu_);
  const bool full = size_ == static_cast<size_t>(kInvalidPoint.stream());
  // Looking at a few slots for each one taken keeps up with any rate of retirement. One that is
  // still busy goes to the back, so that a stuck stream holds up no other.
  constexpr size_t kTries = 4;
  for (size_t tries = full ? retired_.size() : std::min(kTries, retired_.size()); tries > 0;
       --tries) {
    Timeline* timeline = retired_.front();
    retired_.pop_front();
    if (timeline->Reusable()) return timeline;
    if (!timeline->failed()) retired_.push_back(timeline);
  }
  if (!full) return AddSlot();
  return absl::ResourceExhaustedError(absl::StrCat(
      "all ", size_ - 1, " stream slots are live, busy or failed. Retire the streams not in use."));
}

void TimelineTable::ReturnSlot(Timeline& timeline) {
  const MutexLock lock(mu_);
  retired_.push_back(&timeline);
}

Timeline* TimelineTable::AddSlot() {
  const size_t slot = size_;
  if (slot % kPageSize == 0) {
    directory_[slot / kPageSize] = pages_.emplace_back(std::make_unique<Page>()).get();
  }
  Timeline* timeline =
      timelines_.emplace_back(std::make_unique<Timeline>(*this, static_cast<StreamId>(slot))).get();
  (*pages_.back())[slot % kPageSize] = timeline;
  size_ = slot + 1;
  return timeline;
}

// A stream may start to follow another just as that fails. Both sides update failures_, so the
// later of the two sees what the earlier wrote: the failure, or the new frontier.
void TimelineTable::NoteFailure(Timeline& failed) {
  ++failures_;
  FailFollowers(failed);
  notifier_.Notify();
  alarm_->Nudge();
}

void TimelineTable::SpreadFailures() {
  if (failures_.fetch_add(0) == 0) return;
  ForEach([this](const Timeline& timeline) {
    if (timeline.failed()) FailFollowers(timeline);
  });
}

void TimelineTable::FailFollowers(const Timeline& failed) const {
  ForEach([&failed](Timeline& follower) {
    if (!follower.failed() && follower.frontier.Get(failed.id()) > failed.completed()) {
      follower.Fail(failed.failure());
    }
  });
}

absl::Status NeverIssued(Point point) {
  if (point == kInvalidPoint) {
    return absl::InvalidArgumentError("the stream is unset, or belongs to another SyncManager");
  }
  return absl::InvalidArgumentError(absl::StrCat("point ", point.epoch(), " of slot ",
                                                 point.stream(),
                                                 " was never issued by this SyncManager"));
}

}  // namespace tidegate::internal
