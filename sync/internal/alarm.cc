#include "tidegate/sync/internal/alarm.h"

namespace tidegate::internal {

void Alarm::Ring() {
  {
    const MutexLock lock(mu_);
    rung_ = true;
  }
  wake_.notify_one();
}

void Alarm::Nudge() {
  if (nudged_) return;
  MutexLock lock(mu_);
  nudged_ = true;
  if (!dozing_) return;
  lock.Unlock();
  wake_.notify_one();
}

bool Alarm::Reset() {
  rung_.exchange(false);
  return nudged_.exchange(false);
}

void Alarm::Sleep(absl::Duration time) {
  const MutexLock lock(mu_);
  mu_.AwaitFor(wake_, time, [this] { return rung_.load(); });
}

void Alarm::Doze(absl::Duration time) {
  const auto woken = [this] { return rung_ || nudged_; };
  const MutexLock lock(mu_);
  dozing_ = true;
  if (time == absl::InfiniteDuration()) {
    while (!woken()) mu_.Wait(wake_);
  } else {
    mu_.AwaitFor(wake_, time, woken);
  }
  dozing_ = false;
}

}  // namespace tidegate::internal
