// Relates one device's timestamps to each other and to the host's clock. Thread-compatible.
//
// Timed events give only the time from one event to another. This class adds those intervals up, so
// that each timestamp has an offset from the first. To place the first on the host's clock it uses
// the fact that a stream cannot reach an event before the host has recorded it. That gives a lower
// bound, which is exact if any of the events was recorded on an idle stream.

#ifndef TIDEGATE_OFFLOAD_INTERNAL_TIMING_DEVICE_CLOCK_H_
#define TIDEGATE_OFFLOAD_INTERNAL_TIMING_DEVICE_CLOCK_H_

#include <algorithm>
#include <optional>
#include <utility>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "tidegate/base/status.h"
#include "tidegate/sync/stream_timer.h"

namespace tidegate::internal {

class DeviceClock {
 public:
  // `now` is the host's time just before the first timestamp was recorded.
  DeviceClock(int device, absl::Duration now) : device_(device), start_(now) {}

  int device() const { return device_; }

  // Returns the timestamp's offset from the first one. `recorded_at` is the host's time just before
  // it was recorded. REQUIRES: its stream has reached it.
  absl::StatusOr<absl::Duration> Add(StreamTimer& timer, StreamTimer::Timestamp timestamp,
                                     absl::Duration recorded_at) {
    // CUDA gives an interval as a float, so many short ones are more precise than one long one.
    if (previous_) {
      TG_ASSIGN_OR_RETURN(const absl::Duration interval, timer.Elapsed(*previous_, timestamp));
      offset_ += interval;
    }
    previous_ = std::move(timestamp);
    length_ = std::max(length_, offset_);
    start_ = std::max(start_, recorded_at - offset_);
    return offset_;
  }

  // When the first timestamp and the latest one were reached, on the host's clock.
  absl::Duration start() const { return start_; }
  absl::Duration end() const { return start_ + length_; }

 private:
  int device_;
  absl::Duration start_;
  absl::Duration length_;
  // The timestamp that was added last, and its offset.
  std::optional<StreamTimer::Timestamp> previous_;
  absl::Duration offset_;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_OFFLOAD_INTERNAL_TIMING_DEVICE_CLOCK_H_
