// How busy one model is beside the others in its budget.
//
// Time is counted in the passes that all the models have ended, so the answers do not depend on the
// machine's speed. Thread-compatible.

#ifndef TIDEGATE_OFFLOAD_INTERNAL_SCHEDULER_ACTIVITY_H_
#define TIDEGATE_OFFLOAD_INTERNAL_SCHEDULER_ACTIVITY_H_

#include <cstddef>
#include <cstdint>
#include <limits>
#include <optional>

namespace tidegate::internal {

class Activity {
 public:
  // `models` is how many share the budget.
  void NoteLease(uint64_t now, size_t models);
  void NoteHint(uint64_t now) { last_used_ = now; }
  // For a program that does not say where its passes end: whether it has taken a pass's leases.
  bool PassIsOver(size_t steps_in_order) const;
  // `explicitly` if the program said so. REQUIRES: mid_pass().
  void EndPass(uint64_t now, bool explicitly);
  // Tells it that another model has ended a pass.
  void NoteAbsence(uint64_t now);

  bool mid_pass() const { return leases_in_pass_ > 0; }
  // Its own passes so far.
  uint64_t passes() const { return passes_; }
  // Whether it has stayed away so long that it should give up its memory.
  bool ShouldSleep(uint64_t now) const;
  // The time from one of its passes to the next. It is infinite before the second, and while it is
  // overdue. The figure changes only when it is far off, because each change can move storages.
  double period() const { return period_; }

 private:
  static constexpr double kNever = std::numeric_limits<double>::infinity();

  uint64_t passes_ = 0;
  size_t leases_in_pass_ = 0;
  // How many leases there were in the last pass that the program ended itself.
  size_t explicit_pass_length_ = 0;

  uint64_t last_used_ = 0;
  uint64_t usual_absence_ = 2;
  std::optional<uint64_t> last_pass_end_;
  std::optional<double> moving_average_;
  double period_ = kNever;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_OFFLOAD_INTERNAL_SCHEDULER_ACTIVITY_H_
