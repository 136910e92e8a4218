#include "tidegate/training/schedule.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace tidegate {

double LearningRateFactor(int64_t step, const ScheduleOptions& options) {
  step = std::max<int64_t>(step, 0);
  const int64_t warmup = std::max<int64_t>(options.warmup_steps, 0);
  if (step < warmup) return static_cast<double>(step + 1) / static_cast<double>(warmup);

  const int64_t decay_steps = options.lr_decay_steps.value_or(0);
  const int64_t horizon = std::max<int64_t>(decay_steps != 0 ? decay_steps : options.max_steps, 1);
  const auto length = static_cast<double>(std::max<int64_t>(horizon - warmup, 1));
  const double progress = std::min(static_cast<double>(step - warmup) / length, 1.0);
  const double cosine = (1 + std::cos(std::numbers::pi * progress)) / 2;
  return options.min_lr_ratio + (1 - options.min_lr_ratio) * cosine;
}

int64_t RecurrentDepth(int64_t step, const DepthOptions& options) {
  const int64_t start = options.start.value_or(options.target);
  step = std::max<int64_t>(step, 0);
  if (start >= options.target || step >= options.ramp) return options.target;

  // In integers, because a double can miss an exact half.
  const __int128_t rise = (__int128_t{options.target} - start) * step;
  const auto below = static_cast<int64_t>(start + rise / options.ramp);
  const __int128_t twice_the_rest = 2 * (rise % options.ramp);
  const bool up = twice_the_rest == options.ramp ? below % 2 != 0 : twice_the_rest > options.ramp;
  return up ? below + 1 : below;
}

}  // namespace tidegate
