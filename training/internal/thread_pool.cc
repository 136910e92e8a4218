#include "tidegate/training/internal/thread_pool.h"

#include <sched.h>

#include <algorithm>
#include <utility>

#include "absl/memory/memory.h"
#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "tidegate/base/internal/thread.h"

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
  while (pool->threads() < threads) {
    absl::StatusOr<std::thread> worker = StartThread("tg-worker", [&pool = *pool] { pool.Work(); });
    if (!worker.ok()) {
      return absl::ResourceExhaustedError(absl::StrCat("could start only ", pool->threads(), " of ",
                                                       threads,
                                                       " threads: ", worker.status().message()));
    }
    pool->workers_.push_back(*std::move(worker));
  }
  return pool;
}

ThreadPool::~ThreadPool() {
  {
    const MutexLock lock(mu_);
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
  const MutexLock one_loop(loop_mu_);
  {
    const MutexLock lock(mu_);
    loop_ = &loop;
    ++loops_;
  }
  started_.notify_all();
  loop.Run();
  // A worker that has not woken yet is not waited for.
  const MutexLock lock(mu_);
  loop_ = nullptr;
  while (inside_ > 0) mu_.Wait(left_);
}

void ThreadPool::Work() {
  uint64_t seen = 0;
  MutexLock lock(mu_);
  while (true) {
    while (!stop_ && (loop_ == nullptr || loops_ == seen)) mu_.Wait(started_);
    if (stop_) return;
    seen = loops_;
    Loop* const loop = loop_;
    ++inside_;
    lock.Unlock();
    loop->Run();
    lock.Lock();
    if (--inside_ == 0) left_.notify_one();
  }
}

}  // namespace tidegate::internal
