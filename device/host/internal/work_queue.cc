#include "tidegate/device/host/internal/work_queue.h"

#include <algorithm>
#include <thread>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "tidegate/base/internal/thread.h"
#include "tidegate/base/status.h"

namespace tidegate::internal {

absl::StatusOr<std::shared_ptr<WorkQueue>> WorkQueue::Start(std::string_view name) {
  auto queue = std::make_shared<WorkQueue>();
  TG_ASSIGN_OR_RETURN(std::thread thread,
                      StartThread(absl::StrCat("tg:", name), [queue] { queue->Run(); }));
  thread.detach();
  return queue;
}

bool WorkQueue::Submit(Task task) {
  {
    const MutexLock lock(mutex_);
    if (closed_) return false;
    tasks_.push_back(std::move(task));
    submitted_.store(submitted() + 1, std::memory_order_relaxed);
  }
  has_work_.notify_one();
  return true;
}

void WorkQueue::Close() {
  {
    const MutexLock lock(mutex_);
    closed_ = true;
  }
  has_work_.notify_one();
}

void WorkQueue::AwaitFinished(uint64_t count) {
  const MutexLock lock(mutex_);
  while (true) {
    wake_at_.store(std::min(wake_at_.load(), count));
    if (HasFinished(count)) return;
    mutex_.Wait(has_progress_);
  }
}

void WorkQueue::WakeWhenFinished(uint64_t count, Task wake) {
  MutexLock lock(mutex_);
  wake_at_.store(std::min(wake_at_.load(), count));
  if (!HasFinished(count)) {
    wakes_.emplace(count, std::move(wake));
    return;
  }
  lock.Unlock();
  std::move(wake)();
}

void WorkQueue::Run() {
  std::deque<Task> batch;
  while (TakeBatch(batch)) {
    while (!batch.empty()) {
      std::move(batch.front())();
      batch.pop_front();
      FinishOne();
    }
  }
}

bool WorkQueue::TakeBatch(std::deque<Task>& batch) {
  const MutexLock lock(mutex_);
  while (!closed_ && tasks_.empty()) mutex_.Wait(has_work_);
  batch.swap(tasks_);
  return !batch.empty();
}

void WorkQueue::FinishOne() {
  if (++finished_ < wake_at_.load()) return;
  std::vector<Task> due;
  {
    const MutexLock lock(mutex_);
    while (!wakes_.empty() && HasFinished(wakes_.begin()->first)) {
      due.push_back(std::move(wakes_.extract(wakes_.begin()).mapped()));
    }
    // Every waiting thread wakes, and those that need a later task set wake_at_ again.
    wake_at_.store(wakes_.empty() ? kNobodyWaits : wakes_.begin()->first);
  }
  has_progress_.notify_all();
  for (Task& wake : due) std::move(wake)();
}

}  // namespace tidegate::internal
