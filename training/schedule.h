// What changes from step to step: the learning rate, and the depth of a recurrent model.
//
// Both are pure functions of the step, counted from 0, so a resumed run needs nothing else.

#ifndef TIDEGATE_TRAINING_SCHEDULE_H_
#define TIDEGATE_TRAINING_SCHEDULE_H_

#include <cstdint>
#include <optional>

namespace tidegate {

struct ScheduleOptions {
  int64_t max_steps = 0;
  int64_t warmup_steps = 0;
  // The step at which the decay ends. Unset or zero means `max_steps`.
  std::optional<int64_t> lr_decay_steps;
  double min_lr_ratio = 0;
};

// What to multiply the learning rate by. It rises in a line to 1 at the last step of the warm-up,
// then falls along half a cosine to `min_lr_ratio`, and stays there. A negative step counts as 0.
double LearningRateFactor(int64_t step, const ScheduleOptions& options);

struct DepthOptions {
  int64_t target = 1;
  std::optional<int64_t> start;
  // The step at which the depth reaches the target.
  int64_t ramp = 0;
};

// Goes in a line from `start` to `target`, with halves rounded to even. It is always the target if
// there is no start below it, or the ramp is not positive. A negative step counts as 0.
int64_t RecurrentDepth(int64_t step, const DepthOptions& options);

}  // namespace tidegate

#endif  // TIDEGATE_TRAINING_SCHEDULE_H_
