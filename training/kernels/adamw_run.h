// The optimizer's kernels on the calling thread, with the widest vectors that the processor has.

#ifndef TIDEGATE_TRAINING_KERNELS_ADAMW_RUN_H_
#define TIDEGATE_TRAINING_KERNELS_ADAMW_RUN_H_

#include <cfenv>
#include <cstdint>

#include "tidegate/training/kernels/adamw_body.h"

namespace tidegate::internal {

// Within its scope, this thread rounds to nearest and keeps subnormals, as a GPU does. The program
// may have asked for something else, and threads inherit that.
class StandardRounding {
 public:
  StandardRounding() {
    std::fegetenv(&before_);
    std::fesetenv(FE_DFL_ENV);
  }
  StandardRounding(const StandardRounding&) = delete;
  StandardRounding& operator=(const StandardRounding&) = delete;
  ~StandardRounding() { std::fesetenv(&before_); }

 private:
  std::fenv_t before_;
};

// These do the kernel's work for the elements from `begin` to `end`.
void RunAdamW(const AdamWParameters& parameters, uint64_t begin, uint64_t end);
// REQUIRES: each is a multiple of kSumBlock, or the count.
void RunSumSquares(const SumSquaresParameters& parameters, uint64_t begin, uint64_t end);

}  // namespace tidegate::internal

#endif  // TIDEGATE_TRAINING_KERNELS_ADAMW_RUN_H_
