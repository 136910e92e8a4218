// Polls the timelines that releases or callbacks are waiting for, and runs those whose work is
// complete.
//
// Thread-safe. The cost of a round depends on the number of timelines polled, not on the number of
// streams or callbacks.

#ifndef TIDEGATE_SYNC_INTERNAL_POLLER_H_
#define TIDEGATE_SYNC_INTERNAL_POLLER_H_

#include <condition_variable>
#include <thread>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "tidegate/base/internal/mutex.h"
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

  // An error if the polling thread could not be started.
  const absl::Status& start_status() const { return start_status_; }

  // Queues a Release or a Callback, given as an rvalue, to run once `epoch` is complete.
  template <typename Waiter>
  void Add(Timeline& timeline, Epoch epoch, Waiter&& waiter) {
    const WaiterQueue::Attention was = timeline.waiters().Add(epoch, std::forward<Waiter>(waiter));
    if (was != WaiterQueue::Attention::kDue) [[unlikely]] {
      Announce(timeline, was);
    }
  }

  // Polls once, and returns whether any callback ran. Inside a callback it does nothing.
  bool Round() { return Round(/*on_thread=*/false); }

  // Runs rounds while they find work. Callbacks may queue each other without end, so it stops after
  // many rounds, and then returns false.
  bool Drain();

  // Stops the polling thread. Returns false if a callback is still running after the timeout, or if
  // the caller is that callback. Round() can still be called afterwards.
  bool StopThread(absl::Duration timeout);

  // Leaks the releases that are still queued, and calls the queued callbacks with the error `why`.
  // Whatever those callbacks queue gets the same treatment.
  void Abandon(const absl::Status& why);

 private:
  void Announce(Timeline& timeline, WaiterQueue::Attention was);
  // Round(), which says whether it is the polling thread's own.
  bool Round(bool on_thread);
  // The polling thread runs this until StopThread().
  void Loop();
  void Run(Waiters waiters, const absl::Status& status);

  TimelineTable& table_;
  const Polling polling_;
  absl::Status start_status_;  // Set only by the constructor.

  Mutex mu_;
  std::condition_variable stopped_;
  // The timelines that have waiters. A round takes them out of this list while it polls them.
  std::vector<Timeline*> watched_ ABSL_GUARDED_BY(mu_);
  bool stopping_ ABSL_GUARDED_BY(mu_) = false;
  bool running_ ABSL_GUARDED_BY(mu_) = false;
  std::thread thread_ ABSL_GUARDED_BY(mu_);
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_SYNC_INTERNAL_POLLER_H_
