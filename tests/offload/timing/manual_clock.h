// A clock that only the test moves, in whole seconds. Thread-safe.

#ifndef TIDEGATE_TESTS_OFFLOAD_TIMING_MANUAL_CLOCK_H_
#define TIDEGATE_TESTS_OFFLOAD_TIMING_MANUAL_CLOCK_H_

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>

#include "absl/time/time.h"
#include "tidegate/base/clock.h"

namespace tidegate::test {

class ManualClock final : public Clock {
 public:
  absl::Duration Now() override {
    ++readings;
    return absl::Seconds(seconds.load());
  }
  // Pauses in real time, so that the streams' threads can run. No timeout ever expires.
  void WaitFor(std::condition_variable& signal, std::unique_lock<std::mutex>& lock,
               absl::Duration duration) override {
    Monotonic().WaitFor(signal, lock, std::min(duration, absl::Milliseconds(1)));
  }

  std::atomic<int64_t> seconds = 0;
  // How often Now() was called.
  std::atomic<int64_t> readings = 0;
};

}  // namespace tidegate::test

#endif  // TIDEGATE_TESTS_OFFLOAD_TIMING_MANUAL_CLOCK_H_
