// A clock on which time passes only in waits, and at once. A test can pass a deadline without
// waiting for it, and a busy machine cannot make a wait time out early. For one thread.

#ifndef TIDEGATE_TESTS_SUPPORT_INSTANT_CLOCK_H_
#define TIDEGATE_TESTS_SUPPORT_INSTANT_CLOCK_H_

#include <condition_variable>
#include <mutex>

#include "absl/time/time.h"
#include "tidegate/base/clock.h"

namespace tidegate::test {

class InstantClock final : public Clock {
 public:
  absl::Duration Now() override { return now_; }
  void WaitFor(std::condition_variable& /*signal*/, std::unique_lock<std::mutex>& /*lock*/,
               absl::Duration duration) override {
    now_ += duration;
  }

 private:
  absl::Duration now_;
};

}  // namespace tidegate::test

#endif  // TIDEGATE_TESTS_SUPPORT_INSTANT_CLOCK_H_
