// Lets the budget choose where weights and activations go.

#ifndef TIDEGATE_TRAINING_INTERNAL_PLACEMENT_H_
#define TIDEGATE_TRAINING_INTERNAL_PLACEMENT_H_

#include "absl/status/statusor.h"
#include "tidegate/runtime/runtime.h"
#include "tidegate/training/step_options.h"
#include "tidegate/training/trainable_model.h"

namespace tidegate::internal {

// The options with the choices made. Weights stay kAuto where they are to stream as the plan says.
absl::StatusOr<StepOptions> ChoosePlacement(Runtime& runtime, const TrainableModel& model,
                                            StepOptions options);

}  // namespace tidegate::internal

#endif  // TIDEGATE_TRAINING_INTERNAL_PLACEMENT_H_
