#include "tidegate/offload/internal/scheduler/activity.h"

#include <algorithm>

namespace tidegate::internal {

void Activity::NoteLease(uint64_t now, size_t models) {
  // Over a longer absence, another model gains more from the memory than reloading this one costs.
  const uint64_t longest_worth_waiting = 4 + (2 * models);
  const uint64_t absence = now - last_used_;
  if (passes_ > 0 && absence <= longest_worth_waiting)
    usual_absence_ = std::max(usual_absence_, absence);
  last_used_ = now;
  ++leases_in_pass_;
}

bool Activity::PassIsOver(size_t steps_in_order) const {
  // A program that has ended passes itself is given ample time to do so again.
  return leases_in_pass_ >= std::max(steps_in_order, 4 * explicit_pass_length_);
}

void Activity::EndPass(uint64_t now, bool explicitly) {
  constexpr double kWeightOfLatest = 0.25;
  constexpr double kTolerance = 1.5;
  if (last_pass_end_) {
    const auto latest = static_cast<double>(now - *last_pass_end_);
    const double earlier = moving_average_.value_or(latest);
    const double average = earlier + (kWeightOfLatest * (latest - earlier));
    moving_average_ = average;
    if (average > period_ * kTolerance || average * kTolerance < period_) period_ = average;
  }
  if (explicitly) explicit_pass_length_ = leases_in_pass_;
  last_pass_end_ = last_used_ = now;
  leases_in_pass_ = 0;
  ++passes_;
}

void Activity::NoteAbsence(uint64_t now) {
  if (now - last_used_ > usual_absence_) period_ = kNever;
}

bool Activity::ShouldSleep(uint64_t now) const {
  // In the middle of a pass, a model is more likely slow than finished.
  constexpr uint64_t kMidPassPatience = 32;
  return now - last_used_ > usual_absence_ * (mid_pass() ? kMidPassPatience : 1);
}

}  // namespace tidegate::internal
