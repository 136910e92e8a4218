#include "tidegate/base/internal/blocking.h"

#include <algorithm>
#include <thread>

namespace tidegate::internal {

void Notifier::Ring() {
  const std::scoped_lock lock(mu_);
  ++rings_;
  rung_.notify_all();
}

Backoff::Backoff(Clock& clock, Notifier& bell, absl::Duration timeout)
    : clock_(clock),
      bell_(bell),
      start_(clock.Now()),
      timeout_(timeout),
      rings_seen_(bell.rings_) {}

bool Backoff::Pause(bool bell_will_ring) {
  const absl::Duration waited = clock_.Now() - start_;
  if (waited >= timeout_) return false;
  // The shortest sleep lasts about 100 µs, which is longer than much work takes.
  if (quick_tries_left_ > 0 && !bell_will_ring) {
    --quick_tries_left_;
    std::this_thread::yield();
    return true;
  }
  const absl::Duration pause =
      bell_will_ring ? absl::Milliseconds(100)
                     : std::clamp(waited / 32, absl::Microseconds(10), absl::Milliseconds(1));
  std::unique_lock lock(bell_.mu_);
  if (bell_.rings_ == rings_seen_) {
    clock_.WaitFor(bell_.rung_, lock, std::min(pause, timeout_ - waited));
  }
  rings_seen_ = bell_.rings_;
  return true;
}

}  // namespace tidegate::internal
