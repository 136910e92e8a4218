// The building blocks of calls that block: a polling loop with backoff, a way to wake that loop
// early, and a marker for threads that must not block at all.

#ifndef TIDEGATE_BASE_INTERNAL_BLOCKING_H_
#define TIDEGATE_BASE_INTERNAL_BLOCKING_H_

#include <atomic>
#include <condition_variable>
#include <cstdint>

#include "absl/time/time.h"
#include "tidegate/base/clock.h"
#include "tidegate/base/internal/mutex.h"

namespace tidegate::internal {

// Marks the calling thread as running a callback or an evictor. Blocking calls then return an
// error, because the work that they would wait for may need this same thread.
class CallbackScope {
 public:
  CallbackScope() { ++depth_; }
  CallbackScope(const CallbackScope&) = delete;
  CallbackScope& operator=(const CallbackScope&) = delete;
  ~CallbackScope() { --depth_; }

  static bool active() { return depth_ > 0; }

 private:
  static inline thread_local int depth_ = 0;
};

// Wakes the threads that are sleeping in Backoff::Pause(), so that they check their condition
// again. Thread-safe.
class Notifier {
 public:
  void Notify();

 private:
  friend class Backoff;

  Mutex mu_;
  std::condition_variable notified_;
  // It is read without the lock, but changes only under it, so that no sleeper misses a change.
  std::atomic<uint64_t> notifications_ = 0;
};

// Sleeps between the tries of a polling loop. Each sleep is 1/32 of the time waited so far, from 10
// µs to 1 ms, so it adds little to the total.
//
//   Backoff backoff(clock, notifier, timeout);
//   while (!Done()) if (!backoff.Pause()) return TimeoutError();
class Backoff {
 public:
  Backoff(Clock& clock, Notifier& notifier, absl::Duration timeout);

  // Sleeps, and returns false once the timeout has passed. A notification since the last call ends
  // the sleep at once. Pass `will_be_notified` if a notification is certain to come, which allows a
  // much longer sleep.
  bool Pause(bool will_be_notified = false);

 private:
  Clock& clock_;
  Notifier& notifier_;
  const absl::Duration start_;
  const absl::Duration timeout_;
  uint64_t notifications_seen_;
  int quick_tries_left_ = 8;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_BASE_INTERNAL_BLOCKING_H_
