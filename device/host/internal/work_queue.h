// A host stream: tasks that one thread runs in order, and a count of how many have finished.
//
// The thread shares ownership of the queue and is never joined, so nobody has to wait for a task
// that is stuck. Thread-safe.

#ifndef TIDEGATE_DEVICE_HOST_INTERNAL_WORK_QUEUE_H_
#define TIDEGATE_DEVICE_HOST_INTERNAL_WORK_QUEUE_H_

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <limits>
#include <map>
#include <memory>
#include <string_view>

#include "absl/functional/any_invocable.h"
#include "absl/status/statusor.h"
#include "tidegate/base/internal/mutex.h"

namespace tidegate::internal {

class WorkQueue {
 public:
  using Task = absl::AnyInvocable<void() &&>;

  // Creates a queue and starts its thread, which runs until Close().
  static absl::StatusOr<std::shared_ptr<WorkQueue>> Start(std::string_view name);

  // Returns false if the queue is closed. The task then never runs.
  [[nodiscard]] bool Submit(Task task);
  // The thread ends once it has run what is queued.
  void Close();

  uint64_t submitted() const { return submitted_.load(std::memory_order_relaxed); }
  // Whether the first `count` tasks have run and been destroyed.
  bool HasFinished(uint64_t count) const { return finished_.load() >= count; }
  // Sleeps until HasFinished(count).
  void AwaitFinished(uint64_t count);
  // Calls `wake` as soon as HasFinished(count): here, or on the queue's thread between two tasks.
  void WakeWhenFinished(uint64_t count, Task wake);

 private:
  static constexpr uint64_t kNobodyWaits = std::numeric_limits<uint64_t>::max();

  void Run();
  // Sleeps until there are tasks, and moves them all to `batch`. Returns false once the queue is
  // closed and empty.
  bool TakeBatch(std::deque<Task>& batch);
  void FinishOne();

  Mutex mutex_;
  std::condition_variable has_work_;
  std::condition_variable has_progress_;
  std::deque<Task> tasks_ ABSL_GUARDED_BY(mutex_);
  // By the count that each waits for.
  std::multimap<uint64_t, Task> wakes_ ABSL_GUARDED_BY(mutex_);
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
  std::atomic<uint64_t> submitted_ = 0;  // Written under mutex_.

  // These two have their own cache line, away from what submitters write. A waiter stores wake_at_
  // and then loads finished_, while the queue's thread stores finished_ and then loads wake_at_.
  // Sequential consistency makes one of them see the other's store, so no wake-up is lost.
  alignas(64) std::atomic<uint64_t> finished_ = 0;
  // The lowest count that any thread or wake-up is waiting for. It is written under mutex_.
  std::atomic<uint64_t> wake_at_ = kNobodyWaits;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_DEVICE_HOST_INTERNAL_WORK_QUEUE_H_
