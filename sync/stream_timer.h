// Measures the time between places in the work of a device's streams, with timed events.
//
// A timed event holds its stream up far less than a host function that reads a clock. Events are
// pooled, so after the first few timestamps none is created. No call waits for a stream.
// Thread-compatible: a timer and its timestamps together belong to one thread at a time.

#ifndef TIDEGATE_SYNC_STREAM_TIMER_H_
#define TIDEGATE_SYNC_STREAM_TIMER_H_

#include <optional>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "tidegate/base/internal/process.h"
#include "tidegate/device/handles.h"
#include "tidegate/sync/stream.h"
#include "tidegate/sync/sync_manager.h"

namespace tidegate::internal {

class StreamTimer {
 public:
  // The moment at which a stream reaches one place in its work. It stays valid after that stream
  // is retired, and must not outlive its timer. Destroying it returns its event to the pool.
  class Timestamp {
   public:
    Timestamp(Timestamp&& other) noexcept
        : timer_(std::exchange(other.timer_, nullptr)), event_(other.event_) {}
    Timestamp& operator=(Timestamp&& other) noexcept {
      std::swap(timer_, other.timer_);
      std::swap(event_, other.event_);
      return *this;
    }
    ~Timestamp() {
      if (timer_ != nullptr) timer_->free_events_[event_.device].push_back(event_);
    }

    int device() const { return event_.device; }

   private:
    friend class StreamTimer;

    Timestamp(StreamTimer& timer, EventHandle event) : timer_(&timer), event_(event) {}

    StreamTimer* timer_;  // Null once moved from.
    EventHandle event_;
  };

  // `sync` must outlive the timer.
  explicit StreamTimer(SyncManager& sync);
  StreamTimer(const StreamTimer&) = delete;
  StreamTimer& operator=(const StreamTimer&) = delete;
  ~StreamTimer();

  // Marks the end of the work submitted to the stream so far. Returns nothing if the stream cannot
  // be timed: it is retired, has failed or is capturing a graph, or the backend has no timed event
  // to give.
  std::optional<Timestamp> Record(const Stream& stream);

  // Whether the stream has got as far as the timestamp.
  absl::StatusOr<bool> IsReached(const Timestamp& timestamp);

  // Negative if `to` was reached first. REQUIRES: both are reached, and belong to one device.
  absl::StatusOr<absl::Duration> Elapsed(const Timestamp& from, const Timestamp& to);

 private:
  const ProcessStamp process_;
  SyncManager& sync_;
  Backend& backend_;
  // Cleared when the backend says that it has no timed events, so that it is asked only once.
  bool supported_ = true;
  // The events that no timestamp holds, by device.
  std::vector<std::vector<EventHandle>> free_events_;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_SYNC_STREAM_TIMER_H_
