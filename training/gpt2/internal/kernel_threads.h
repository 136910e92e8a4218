// The threads that run the model's kernels.
//
// oneDNN's own threads spin between loops, which takes the cores from the threads that move data,
// and only the environment can stop that. So the work is cut up here, for threads that sleep.

#ifndef TIDEGATE_TRAINING_GPT2_INTERNAL_KERNEL_THREADS_H_
#define TIDEGATE_TRAINING_GPT2_INTERNAL_KERNEL_THREADS_H_

#include <cstddef>
#include <memory>
#include <utility>

#include "absl/functional/function_ref.h"
#include "tidegate/training/internal/thread_pool.h"

namespace tidegate::internal::gpt2 {

class KernelThreads {
 public:
  explicit KernelThreads(std::unique_ptr<ThreadPool> pool) : pool_(std::move(pool)) {}

  size_t size() const { return pool_->threads(); }

  // Returns when all are done. `worker` is below size(), and tasks that run at the same time have
  // different ones. In a task, subnormal numbers count as zero and oneDNN starts no threads.
  void Run(size_t count, absl::FunctionRef<void(size_t index, size_t worker)> task) const;

 private:
  std::unique_ptr<ThreadPool> pool_;
};

}  // namespace tidegate::internal::gpt2

#endif  // TIDEGATE_TRAINING_GPT2_INTERNAL_KERNEL_THREADS_H_
