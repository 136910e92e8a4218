// Chooses where weights and activations go, from the model's sizes and the budget.

#ifndef TIDEGATE_TRAINING_INTERNAL_PLACEMENT_H_
#define TIDEGATE_TRAINING_INTERNAL_PLACEMENT_H_

#include "absl/status/statusor.h"
#include "tidegate/runtime/runtime.h"
#include "tidegate/training/step_options.h"
#include "tidegate/training/trainable_model.h"

namespace tidegate::internal {

// Returns `options` with kAuto replaced by a choice. Weights stay kAuto if they are to stream as
// the offloader's plan says.
absl::StatusOr<StepOptions> ChoosePlacement(Runtime& runtime, const TrainableModel& model,
                                            StepOptions options);

}  // namespace tidegate::internal

#endif  // TIDEGATE_TRAINING_INTERNAL_PLACEMENT_H_
