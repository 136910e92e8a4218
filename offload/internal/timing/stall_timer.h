// Measures how long passes take, and for how much of that time compute stalls on a transfer.
//
// A stall lies between two timed events on the compute stream. The stream reaches the first when
// its earlier work is done, and the second when its next work can start. So the result is the same
// whether the caller or the device waits, and work that was already queued does not count. The
// events are read later, once they are complete.
//
// The caller's clock is read instead for work on the host, and for a stream that cannot be timed
// (see StreamTimer::Record()).
//
// No call blocks. Thread-compatible.

#ifndef TIDEGATE_OFFLOAD_INTERNAL_TIMING_STALL_TIMER_H_
#define TIDEGATE_OFFLOAD_INTERNAL_TIMING_STALL_TIMER_H_

#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <optional>

#include "absl/container/inlined_vector.h"
#include "absl/time/time.h"
#include "tidegate/base/clock.h"
#include "tidegate/offload/internal/timing/device_clock.h"
#include "tidegate/offload/verdict.h"
#include "tidegate/sync/stream_timer.h"
#include "tidegate/sync/sync_manager.h"

namespace tidegate::internal {

class StallTimer {
  struct WaitState;

 public:
  struct Totals {
    PassTimes first;
    PassTimes steady;
  };
  // A wait that has begun. It may be null, and may be destroyed on any thread at any time.
  using Wait = std::shared_ptr<WaitState>;

  // The most timed events and passes that may be waiting for streams. When the host is further
  // ahead of a device than this, the rest of the pass is left out of the totals.
  static constexpr size_t kMaxBacklog = 4096;

  // `sync` must outlive the timer.
  explicit StallTimer(SyncManager& sync) : clock_(*sync.options().clock), timer_(sync) {}

  // Counts a lease. If no pass is under way it starts one, of which `steps` leases are the whole.
  void NoteLease(const std::optional<Stream>& stream, size_t steps) {
    if (!in_pass_ || (stream && stream->device() != last_device_)) [[unlikely]]
      StartTiming(stream, steps);
    if (current_ != nullptr) ++current_->leases;
  }
  // Makes the pass last at least until the work submitted so far is done.
  void Extend(const std::optional<Stream>& stream) {
    if (current_ != nullptr && (stream || current_->leases >= current_->may_end_after))
      Read(stream, Purpose::kBound, nullptr);
  }
  void EndPass();
  // Forgets every pass so far, because the next one loads the model afresh.
  void Restart();

  bool in_pass() const { return in_pass_; }

  // These two bracket a stall, and take the same stream. Any other calls may come between them. A
  // wait is not counted if its pass has ended by the time of EndWait().
  Wait BeginWait(const std::optional<Stream>& stream);
  void EndWait(const std::optional<Stream>& stream, const Wait& wait);

  // Includes the pass under way, but no pass whose streams have yet to reach all of its events.
  Totals totals() const;

 private:
  static constexpr int kHost = -1;

  // What a reading of the time is for. Every reading also makes the pass last until then.
  enum class Purpose : uint8_t { kBound, kWaitBegins, kWaitEnds };

  struct WaitState {
    // The value of pass_number_ when the wait began.
    uint64_t pass_number = 0;
    // When it began, by the clock of `device` or of the host. Unset until that has been read.
    std::optional<absl::Duration> begin;
    int device = kHost;
  };

  struct Pass {
    // Returns null if no event of this pass was recorded on the device.
    DeviceClock* FindClock(int device);
    // Takes in a reading of the clock of `device`, or of the host.
    void Apply(Purpose purpose, WaitState* wait, int device, absl::Duration time);
    void AddTo(Totals& totals) const;

    size_t steps = 1;
    size_t leases = 0;
    // Reading the host's clock costs more than all else that a lease needs here, and only the last
    // reading of a pass matters. So Extend() skips it until the pass has this many leases.
    size_t may_end_after = 0;
    // How many entries of pending_ belong to this pass.
    size_t pending = 0;
    // Unset if the first lease was timed on a stream: the pass then starts with clocks.front().
    std::optional<absl::Duration> host_start;
    absl::Duration host_end = -absl::InfiniteDuration();
    absl::InlinedVector<DeviceClock, 1> clocks;
    absl::Duration waited;
  };

  // A timed event that has not been read yet.
  struct PendingReading {
    Pass* pass;
    StreamTimer::Timestamp timestamp;
    absl::Duration recorded_at;
    Purpose purpose;
    Wait wait;
  };

  // Takes the first reading of a pass, or of a device that joins the pass.
  void StartTiming(const std::optional<Stream>& stream, size_t steps);
  // Records a timed event on the stream, or else reads the host's clock. REQUIRES: current_.
  void Read(const std::optional<Stream>& stream, Purpose purpose, const Wait& wait);
  // Reads the events that are complete, and moves finished passes into totals_.
  void Collect() const;
  bool BacklogIsFull() const { return pending_.size() + passes_.size() >= kMaxBacklog; }

  Clock& clock_;
  bool in_pass_ = false;
  // Counts every pass, even across Restart().
  uint64_t pass_number_ = 0;
  // The last entry of passes_. Null between passes, and once the backlog has cut a pass short.
  Pass* current_ = nullptr;
  // The device of the pass's latest lease on a stream.
  int last_device_ = kHost;
  // The fewest leases that any pass has had since Restart(), or 0 before one has ended.
  size_t fewest_leases_ = 0;

  // These are mutable because totals() collects what has completed. The timer is first, since the
  // others hold its timestamps.
  mutable StreamTimer timer_;
  mutable Totals totals_;
  // The passes that are not in totals_ yet, and their unread events. Both are oldest first.
  mutable std::deque<Pass> passes_;
  mutable std::deque<PendingReading> pending_;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_OFFLOAD_INTERNAL_TIMING_STALL_TIMER_H_
