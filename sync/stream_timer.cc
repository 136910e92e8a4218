#include "tidegate/sync/stream_timer.h"

#include "absl/status/status.h"
#include "tidegate/base/status.h"

namespace tidegate::internal {

StreamTimer::StreamTimer(SyncManager& sync)
    : sync_(sync), backend_(sync.backend()), free_events_(backend_.device_count()) {}

StreamTimer::~StreamTimer() {
  // The backend must not be called in the child of a fork, or while the process exits.
  if (!process_.valid()) return;
  for (const std::vector<EventHandle>& events : free_events_) {
    for (const EventHandle event : events) backend_.DestroyEvent(event).IgnoreError();
  }
}

std::optional<StreamTimer::Timestamp> StreamTimer::Record(const Stream& stream) {
  // An event recorded during a capture would join the graph, and could never be queried.
  if (!supported_ || !sync_.Check(stream).ok() || sync_.IsCapturing(stream)) return std::nullopt;
  std::vector<EventHandle>& events = free_events_[stream.device()];
  if (events.empty()) {
    const absl::StatusOr<EventHandle> created = backend_.CreateTimedEvent(stream.device());
    supported_ = !absl::IsUnimplemented(created.status());
    if (!created.ok()) return std::nullopt;
    events.push_back(*created);
  }
  const EventHandle event = events.back();
  if (!backend_.RecordEvent(event, stream.handle()).ok()) return std::nullopt;
  events.pop_back();
  return Timestamp(*this, event);
}

absl::StatusOr<bool> StreamTimer::IsReached(const Timestamp& timestamp) {
  TG_RETURN_IF_ERROR(process_.Check());
  return backend_.QueryEvent(timestamp.event_);
}

absl::StatusOr<absl::Duration> StreamTimer::Elapsed(const Timestamp& from, const Timestamp& to) {
  TG_RETURN_IF_ERROR(process_.Check());
  return backend_.ElapsedTime(from.event_, to.event_);
}

}  // namespace tidegate::internal
