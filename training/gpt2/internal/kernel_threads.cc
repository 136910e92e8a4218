#include "tidegate/training/gpt2/internal/kernel_threads.h"

#include <pmmintrin.h>

#include <algorithm>
#include <atomic>

// From OpenMP's standard. The toolchain's clang, which lints and sanitizes this, finds no <omp.h>.
extern "C" int omp_get_max_threads();
extern "C" void omp_set_num_threads(int threads);

namespace tidegate::internal::gpt2 {
namespace {

// The caller's thread belongs to a stream, so its settings are put back.
class TaskSettings {
 public:
  TaskSettings() {
    // A softmax leaves many subnormal numbers, and some processors multiply those very slowly.
    _mm_setcsr(_MM_MASK_MASK | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON);
    omp_set_num_threads(1);
  }
  TaskSettings(const TaskSettings&) = delete;
  TaskSettings& operator=(const TaskSettings&) = delete;
  ~TaskSettings() {
    omp_set_num_threads(threads_);
    _mm_setcsr(control_);
  }

 private:
  const unsigned control_ = _mm_getcsr();
  const int threads_ = omp_get_max_threads();
};

}  // namespace

void KernelThreads::Run(size_t count,
                        absl::FunctionRef<void(size_t index, size_t worker)> task) const {
  std::atomic<size_t> next = 0;
  pool_->ForEach(std::min(count, size()), [&](size_t worker) {
    const TaskSettings settings;
    for (size_t index = next++; index < count; index = next++) task(index, worker);
  });
}

}  // namespace tidegate::internal::gpt2
