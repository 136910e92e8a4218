// Estimates how much of the budget plain allocations take while a model runs, such as its
// activations, so that the plan can leave that much. Thread-compatible.

#ifndef TIDEGATE_OFFLOAD_INTERNAL_SCHEDULER_EXTERNAL_USAGE_H_
#define TIDEGATE_OFFLOAD_INTERNAL_SCHEDULER_EXTERNAL_USAGE_H_

#include <algorithm>
#include <cstdint>
#include <utility>

#include "tidegate/base/bytes.h"

namespace tidegate::internal {

class ExternalUsage {
 public:
  Bytes estimate() const { return estimate_; }

  void Observe(Bytes usage) { peak_ = std::max(peak_, usage); }
  // Takes up memory that is allocated now, without waiting for the end of the pass.
  void Raise(Bytes usage) {
    Observe(usage);
    estimate_ = std::max(estimate_, usage);
  }
  // Forgets the past, as when the budget has changed.
  void Reset(Bytes usage) {
    *this = {};
    estimate_ = peak_ = usage;
  }

  // Returns whether the estimate has changed. It does not fall to gain less than `worthwhile`.
  //
  // Memory that is allocated and freed between leases is seen only when it evicts something, so
  // room that was left for it looks unused. Each fall that has to be taken back therefore makes the
  // next one wait eight times as many passes.
  bool EndPass(Bytes worthwhile) {
    ++passes_;
    const bool rises = peak_ > estimate_;
    if (!rises && passes_ < patience_) return false;
    const Bytes peak = std::exchange(peak_, Bytes());
    const bool falls = peak + worthwhile < estimate_;
    // The model takes a pass to fill the room, and only then is anything evicted.
    if (rises && probation_ > 0) patience_ *= 8;
    probation_ = rises ? 0 : std::max(probation_ - 1, 0);
    if (falls) probation_ = 2;
    passes_ = 0;
    if (rises || falls) estimate_ = peak;
    return rises || falls;
  }

 private:
  Bytes estimate_;
  // The peak in the last `passes_` passes and the present one.
  Bytes peak_;
  uint64_t passes_ = 0;
  uint64_t patience_ = 1;
  // For how many more decisions a rise counts as taking back the last fall.
  int probation_ = 0;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_OFFLOAD_INTERNAL_SCHEDULER_EXTERNAL_USAGE_H_
