// The pieces from which every blocking call is made.

#ifndef TIDEGATE_BASE_INTERNAL_BLOCKING_H_
#define TIDEGATE_BASE_INTERNAL_BLOCKING_H_

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>

#include "absl/time/time.h"
#include "tidegate/base/clock.h"

namespace tidegate::internal {

// Marks the calling thread as inside a callback or an evictor. What it would wait for may need this
// very thread, so blocking calls refuse.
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

// Cuts short the pauses of those who wait for something. Thread-safe.
class Notifier {
 public:
  void Ring();

 private:
  friend class Backoff;

  std::mutex mu_;
  std::condition_variable rung_;
  std::atomic<uint64_t> rings_ = 0;  // Written under mu_.
};

// Paces a loop that polls. Pauses grow with the time waited, so they add a small share to it.
//
//   Backoff patience(clock, bell, timeout);
//   while (!Done()) if (!patience.Pause()) return TooLate();
class Backoff {
 public:
  Backoff(Clock& clock, Notifier& bell, absl::Duration timeout);

  // Returns false once the timeout has passed. It does not miss a ring since the last call.
  // `bell_will_ring` says that polling is pointless, so the pause can be long.
  bool Pause(bool bell_will_ring = false);

 private:
  Clock& clock_;
  Notifier& bell_;
  const absl::Duration start_;
  const absl::Duration timeout_;
  uint64_t rings_seen_;
  int quick_tries_left_ = 8;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_BASE_INTERNAL_BLOCKING_H_
