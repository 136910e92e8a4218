// What the polling thread sleeps on, and the two ways to wake it.
//
// A ring means that awaited work has probably completed, and ends any sleep. A nudge means that
// there is something new to look at. It ends only a doze, so that a steady flow of releases does
// not pay for a wake-up each. Both are remembered until Reset(). Thread-safe; only one thread may
// sleep.

#ifndef TIDEGATE_SYNC_INTERNAL_ALARM_H_
#define TIDEGATE_SYNC_INTERNAL_ALARM_H_

#include <atomic>
#include <condition_variable>

#include "absl/time/time.h"
#include "tidegate/base/internal/mutex.h"

namespace tidegate::internal {

class Alarm {
 public:
  void Ring();
  void Nudge();

  // Forgets rings and nudges, and returns whether there was a nudge. Call it before looking.
  bool Reset();
  // Returns after `time`, or on a ring.
  void Sleep(absl::Duration time);
  // Returns after `time`, which may be infinite, or on a ring or a nudge.
  void Doze(absl::Duration time);

 private:
  // No other lock is taken under this one.
  Mutex mu_;
  std::condition_variable wake_;
  // These two are set under mu_, so that the sleeper cannot miss them.
  std::atomic<bool> rung_ = false;
  std::atomic<bool> nudged_ = false;
  bool dozing_ ABSL_GUARDED_BY(mu_) = false;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_SYNC_INTERNAL_ALARM_H_
