#include "tidegate/training/internal/thread_pool.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <system_error>

#include "absl/memory/memory.h"
#include "absl/status/status.h"
#include "absl/strings/str_cat.h"

namespace tidegate::internal {
namespace {

constexpr int kMostThreads = 4096;

int UsableCores() {
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof(cores), &cores) == 0) return CPU_COUNT(&cores);
  // The machine has more cores than a cpu_set_t holds.
  return std::clamp(static_cast<int>(std::thread::hardware_concurrency()), 1, kMostThreads);
}

}  // namespace

absl::StatusOr<std::unique_ptr<ThreadPool>> ThreadPool::Create(int threads) {
  if (threads < 0 || threads > kMostThreads) {
    return absl::InvalidArgumentError(absl::StrCat("threads is ", threads,
                                                   ", but must be from 1 to ", kMostThreads,
                                                   ", or 0 for one on each core"));
  }
  if (threads == 0) threads = UsableCores();
  auto pool = absl::WrapUnique(new ThreadPool);
  try {
    while (pool->threads() < threads) pool->workers_.emplace_back(&ThreadPool::Work, pool.get());
  } catch (const std::system_error& error) {
    return absl::ResourceExhaustedError(absl::StrCat("could start only ", pool->threads(), " of ",
                                                     threads, " threads: ", error.what()));
  }
  return pool;
}

ThreadPool::~ThreadPool() {
  {
    const std::scoped_lock lock(mu_);
    stop_ = true;
  }
  started_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::Loop::Run() {
  for (size_t index = next++; index < count; index = next++) task(index);
}

void ThreadPool::ForEach(size_t count, absl::FunctionRef<void(size_t)> task) {
  Loop loop{count, task};
  if (count <= 1 || workers_.empty()) {
    loop.Run();
    return;
  }
  const std::scoped_lock turn(turn_);
  {
    const std::scoped_lock lock(mu_);
    loop_ = &loop;
    ++loops_;
  }
  started_.notify_all();
  loop.Run();
  // A worker that has not woken yet is not waited for.
  std::unique_lock lock(mu_);
  loop_ = nullptr;
  left_.wait(lock, [&] { return inside_ == 0; });
}

void ThreadPool::Work() {
  pthread_setname_np(pthread_self(), "tg-worker");
  uint64_t seen = 0;
  std::unique_lock lock(mu_);
  while (true) {
    started_.wait(lock, [&] { return stop_ || (loop_ != nullptr && loops_ != seen); });
    if (stop_) return;
    seen = loops_;
    Loop* const loop = loop_;
    ++inside_;
    lock.unlock();
    loop->Run();
    lock.lock();
    if (--inside_ == 0) left_.notify_one();
  }
}

}  // namespace tidegate::internal
