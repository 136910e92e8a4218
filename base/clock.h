// The time source behind timeouts and the pauses of blocking calls.
//
// It is injected so that a test can pass a deadline without waiting for it. Thread-safe.

#ifndef TIDEGATE_BASE_CLOCK_H_
#define TIDEGATE_BASE_CLOCK_H_

#include <condition_variable>
#include <mutex>

#include "absl/time/time.h"

namespace tidegate {

class Clock {
 public:
  // The system's monotonic clock. It is never destroyed.
  static Clock& Monotonic();

  virtual ~Clock() = default;

  // The time since some fixed moment. It never goes back.
  virtual absl::Duration Now() = 0;

  // Releases `lock` until `signal` is notified or `duration` has passed. It may return early.
  virtual void WaitFor(std::condition_variable& signal, std::unique_lock<std::mutex>& lock,
                       absl::Duration duration) = 0;
};

}  // namespace tidegate

#endif  // TIDEGATE_BASE_CLOCK_H_
