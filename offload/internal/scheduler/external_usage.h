// Estimates how much of the budget plain allocations take while a model runs, such as its
// activations, so that the plan can leave that much. Thread-compatible.

#ifndef TIDEGATE_OFFLOAD_INTERNAL_SCHEDULER_EXTERNAL_USAGE_H_
#define TIDEGATE_OFFLOAD_INTERNAL_SCHEDULER_EXTERNAL_USAGE_H_

#include <algorithm>
#include <utility>

#include "tidegate/base/bytes.h"

namespace tidegate::internal {

class ExternalUsage {
 public:
  Bytes estimate() const { return estimate_; }

  void Observe(Bytes usage) { peak_ = std::max(peak_, usage); }
  // Takes up a rise at once, without waiting for the end of the pass.
  void Raise() { estimate_ = std::max(estimate_, peak_); }
  // Forgets the past, as when the budget has changed.
  void Reset(Bytes usage) { estimate_ = peak_ = usage; }

  // Returns whether the estimate has changed. It does not fall to gain less than `worthwhile`,
  // since it would probably rise again.
  bool EndPass(Bytes worthwhile) {
    const Bytes peak = std::exchange(peak_, Bytes());
    if (peak <= estimate_ && peak + worthwhile >= estimate_) return false;
    estimate_ = peak;
    return true;
  }

 private:
  Bytes estimate_;
  // In the present pass.
  Bytes peak_;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_OFFLOAD_INTERNAL_SCHEDULER_EXTERNAL_USAGE_H_
