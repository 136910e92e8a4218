#include "tidegate/device/host/internal/work_queue.h"

#include <pthread.h>

#include <algorithm>
#include <string>
#include <system_error>
#include <thread>
#include <utility>

#include "absl/strings/str_cat.h"

namespace tidegate::internal {

absl::StatusOr<std::shared_ptr<WorkQueue>> WorkQueue::Start(std::string_view name) {
  constexpr size_t kLongestThreadName = 15;
  auto queue = std::make_shared<WorkQueue>();
  try {
    std::thread([queue, title = absl::StrCat("tg:", name).substr(0, kLongestThreadName)] {
      pthread_setname_np(pthread_self(), title.c_str());
      queue->Run();
    }).detach();
  } catch (const std::system_error& error) {
    return absl::ResourceExhaustedError(
        absl::StrCat("cannot start a thread for stream \"", name, "\": ", error.what(),
                     ". Use fewer streams, or raise the limit on threads (ulimit -u)."));
  }
  return queue;
}

bool WorkQueue::Submit(Task task) {
  {
    const std::scoped_lock lock(mutex_);
    if (closed_) return false;
    tasks_.push_back(std::move(task));
    submitted_.store(submitted() + 1, std::memory_order_relaxed);
  }
  has_work_.notify_one();
  return true;
}

void WorkQueue::Close() {
  {
    const std::scoped_lock lock(mutex_);
    closed_ = true;
  }
  has_work_.notify_one();
}

void WorkQueue::AwaitFinished(uint64_t count) {
  std::unique_lock lock(mutex_);
  has_progress_.wait(lock, [&] {
    wake_at_.store(std::min(wake_at_.load(), count));
    return HasFinished(count);
  });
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
  std::unique_lock lock(mutex_);
  has_work_.wait(lock, [&] { return closed_ || !tasks_.empty(); });
  batch.swap(tasks_);
  return !batch.empty();
}

void WorkQueue::FinishOne() {
  if (++finished_ < wake_at_.load()) return;
  {
    // Those who wait for a later task say so again when they wake.
    const std::scoped_lock lock(mutex_);
    wake_at_.store(kNobodyWaits);
  }
  has_progress_.notify_all();
}

}  // namespace tidegate::internal
