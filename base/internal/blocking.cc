#include "tidegate/base/internal/blocking.h"

#include <algorithm>
#include <thread>

namespace tidegate::internal {

void Notifier::Notify() {
  const MutexLock lock(mu_);
  ++notifications_;
  notified_.notify_all();
}

Backoff::Backoff(Clock& clock, Notifier& notifier, absl::Duration timeout)
    : clock_(clock),
      notifier_(notifier),
      start_(clock.Now()),
      timeout_(timeout),
      notifications_seen_(notifier.notifications_) {}

bool Backoff::Pause(bool will_be_notified) {
  const absl::Duration waited = clock_.Now() - start_;
  if (waited >= timeout_) return false;
  // Yield for the first few tries: the shortest sleep lasts about 100 µs, which is longer than much
  // device work takes.
  if (quick_tries_left_ > 0 && !will_be_notified) {
    --quick_tries_left_;
    std::this_thread::yield();
    return true;
  }
  const absl::Duration pause =
      will_be_notified ? absl::Milliseconds(100)
                       : std::clamp(waited / 32, absl::Microseconds(10), absl::Milliseconds(1));
  const MutexLock lock(notifier_.mu_);
  if (notifier_.notifications_ == notifications_seen_) {
    notifier_.mu_.WaitFor(notifier_.notified_, clock_, std::min(pause, timeout_ - waited));
  }
  notifications_seen_ = notifier_.notifications_;
  return true;
}

}  // namespace tidegate::internal
