// Measures how long passes take, and for how much of that compute stands idle.
//
// A wait is bracketed by two readings of the clock, which the compute stream itself takes in its
// turn. The first comes when the work before it is done, and the second when the next can start. So
// it is all one whether the caller or the device waits, and work that was queued does not count.
// With no stream, the caller reads the clock. A reading holds a GPU's stream up, so after the first
// 17 passes on one only every 17th is measured. Thread-compatible.

#ifndef TIDEGATE_OFFLOAD_INTERNAL_TIMING_STALL_TIMER_H_
#define TIDEGATE_OFFLOAD_INTERNAL_TIMING_STALL_TIMER_H_

#include <cstddef>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>

#include "absl/time/time.h"
#include "tidegate/offload/verdict.h"
#include "tidegate/sync/sync_manager.h"

namespace tidegate::internal {

class StallTimer {
 public:
  struct Totals {
    PassTimes first;
    PassTimes steady;
  };
  // When a wait began, once the stream has got there.
  using Wait = std::shared_ptr<std::optional<absl::Duration>>;

  explicit StallTimer(SyncManager& sync) : sync_(sync) {}

  // Starts a pass of that many steps, unless one is under way.
  void NoteLease(const std::optional<Stream>& stream, size_t steps);
  // The pass lasts at least until the work so far is done.
  void Extend(const std::optional<Stream>& stream);
  void EndPass();
  // The next pass loads the model afresh, and those before it no longer say anything.
  void Restart();

  bool in_pass() const { return current_ != nullptr; }
  // REQUIRES: in_pass().
  Wait BeginWait(const std::optional<Stream>& stream);
  void EndWait(const std::optional<Stream>& stream, Wait wait);

  // It leaves out passes whose streams have yet to get through them.
  Totals totals() const;

 private:
  struct Record {
    size_t steps = 0;
    size_t leases = 0;

    // Streams write what follows.
    std::mutex mu;
    size_t readings_due = 0;
    absl::Duration begin = absl::InfiniteDuration();
    absl::Duration end = -absl::InfiniteDuration();
    absl::Duration waited;
  };

  template <typename Use>
  void ReadClock(const std::optional<Stream>& stream, const Use& use);
  // Returns false, and adds nothing, while readings are due.
  static bool AddTo(Totals& totals, Record& record);

  SyncManager& sync_;
  Totals totals_;
  size_t passes_ = 0;
  // The pass under way is not measured.
  bool resting_ = false;
  // Those that are not in the totals, oldest first. The one under way is the last.
  std::deque<std::shared_ptr<Record>> records_;
  std::shared_ptr<Record> current_;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_OFFLOAD_INTERNAL_TIMING_STALL_TIMER_H_
