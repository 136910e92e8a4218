// Threads that share a loop with its caller. They sleep between loops.
//
// Thread-safe: loops take turns. A task must not start a loop on the same pool.

#ifndef TIDEGATE_TRAINING_INTERNAL_THREAD_POOL_H_
#define TIDEGATE_TRAINING_INTERNAL_THREAD_POOL_H_

#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "tidegate/base/internal/mutex.h"

namespace tidegate::internal {

class ThreadPool {
 public:
  // `threads` includes the caller. Zero means one for each core that the process may use.
  static absl::StatusOr<std::unique_ptr<ThreadPool>> Create(int threads);

  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool();

  int threads() const { return static_cast<int>(workers_.size()) + 1; }

  // Calls `task` once for each index below `count`, in any order, and returns when all are done.
  // Whichever thread is free takes the next index, so one that is held up delays little.
  void ForEach(size_t count, absl::FunctionRef<void(size_t index)> task);

 private:
  struct Loop {
    void Run();

    const size_t count;
    const absl::FunctionRef<void(size_t)> task;
    std::atomic<size_t> next = 0;
  };

  ThreadPool() = default;
  void Work();

  // Held for the whole of a loop, so that only one runs at a time. Taken before mu_.
  Mutex loop_mu_;

  Mutex mu_;
  std::condition_variable started_;
  std::condition_variable left_;
  // The running loop, which is on its caller's stack. Null once all of its indices are taken.
  Loop* loop_ ABSL_GUARDED_BY(mu_) = nullptr;
  // Counts the loops, so that a worker joins each only once.
  uint64_t loops_ ABSL_GUARDED_BY(mu_) = 0;
  // The number of workers that are in the loop.
  int inside_ ABSL_GUARDED_BY(mu_) = 0;
  bool stop_ ABSL_GUARDED_BY(mu_) = false;

  std::vector<std::thread> workers_;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_TRAINING_INTERNAL_THREAD_POOL_H_
