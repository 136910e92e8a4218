// Watches the timelines that have waiters, and runs those whose work is complete.
//
// Thread-safe. Its cost follows the number of timelines watched, not of streams or waiters.

#ifndef TIDEGATE_SYNC_INTERNAL_POLLER_H_
#define TIDEGATE_SYNC_INTERNAL_POLLER_H_

#include <condition_variable>
#include <mutex>
#include <span>
#include <thread>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "tidegate/sync/internal/timeline_table.h"
#include "tidegate/sync/internal/waiter_queue.h"
#include "tidegate/sync/options.h"

namespace tidegate::internal {

class Poller {
 public:
  Poller(TimelineTable& table, Polling polling);
  Poller(const Poller&) = delete;
  Poller& operator=(const Poller&) = delete;
  ~Poller() { StopThread(absl::InfiniteDuration()); }

  // Takes a Release or a Callback, as an rvalue.
  template <typename Waiter>
  void Add(Timeline& timeline, Epoch epoch, Waiter&& waiter) {
    if (timeline.waiters().Add(epoch, std::forward<Waiter>(waiter))) [[unlikely]] {
      Timeline* const watched = &timeline;
      Watch({&watched, 1});
    }
  }

  // Returns whether it ran anything. Inside a callback it does nothing.
  bool Round();

  // Runs rounds while they find work. Callbacks may queue each other without end, so it stops after
  // many rounds, and then returns false.
  bool Drain();

  // Returns false if a callback still runs after the timeout, or is the caller. Round() works
  // either way.
  bool StopThread(absl::Duration timeout);

  // Leaks the releases that are left, and tells the callbacks why. So too for what those queue.
  void Abandon(const absl::Status& why);

 private:
  void Watch(std::span<Timeline* const> timelines);
  void Loop();
  void Run(Waiters waiters, const absl::Status& status);

  TimelineTable& table_;
  const Polling polling_;

  std::mutex mu_;
  std::condition_variable wake_;
  // A round takes them out while it works on them. Guarded by mu_.
  std::vector<Timeline*> watched_;
  bool parked_ = false;    // Guarded by mu_.
  bool stopping_ = false;  // Guarded by mu_.
  bool running_ = false;   // Guarded by mu_.
  std::thread thread_;     // Guarded by mu_.
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_SYNC_INTERNAL_POLLER_H_
