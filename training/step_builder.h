// Trains a model of any size within the runtime's budget, with the same bits at every budget.
//
// It builds each step from an Offloader's leases, so a resident run is only the case where all
// fits. A step's update is put off until the next step's forward pass reaches each parameter, so
// that the optimizer's transfers overlap that. Nothing that can be observed shows the delay.
//
// One thread at a time may use it.

#ifndef TIDEGATE_TRAINING_STEP_BUILDER_H_
#define TIDEGATE_TRAINING_STEP_BUILDER_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tidegate/offload/verdict.h"
#include "tidegate/runtime/runtime.h"
#include "tidegate/training/step_options.h"
#include "tidegate/training/trainable_model.h"

namespace tidegate {

namespace internal {
class StepRunner;
}

struct MicroBatch {
  // The batch, which is passed to the model as StageCall::batch. It need only last until Step()
  // returns.
  const void* data = nullptr;
  // The number of tokens that this micro-batch's loss is summed over. A step's loss is the mean
  // over the tokens of all its micro-batches.
  int64_t tokens = 0;
};

struct StepResult {
  double loss = 0;
  // The global norm of the gradients, before clipping.
  double gradient_norm = 0;
  int64_t tokens = 0;
};

// Selects what Import() and Export() move. All are fp32, whatever the precision. Only trainable
// parameters have moments.
enum class StateKind : uint8_t { kValue, kFirstMoment, kSecondMoment };

class StepBuilder {
 public:
  // `runtime` and `model` must outlive it. The budget must hold the model's largest stage, or the
  // error gives the smallest that does. Import() every value that has no source before a step.
  static absl::StatusOr<std::unique_ptr<StepBuilder>> Create(Runtime& runtime,
                                                             TrainableModel& model,
                                                             const StepOptions& options = {});

  StepBuilder(const StepBuilder&) = delete;
  StepBuilder& operator=(const StepBuilder&) = delete;
  ~StepBuilder();

  // Accumulates the gradients of the micro-batches, clips them and takes one step of the optimizer.
  // It returns when the loss is known. After an error, such as kOutOfRange for a loss or norm that
  // is not finite, parameters, buffers and optimizer are as they were before the call.
  absl::StatusOr<StepResult> Step(std::span<const MicroBatch> batches, double learning_rate);

  // Carries out the update that was put off, and waits for it. It is needed only for timing.
  absl::Status Finish();

  // These pass all of one parameter's values in order, a few MiB at a time.
  absl::Status Import(size_t parameter, StateKind kind,
                      absl::FunctionRef<absl::Status(std::span<float> to_fill)> source);
  absl::Status Export(size_t parameter, StateKind kind,
                      absl::FunctionRef<absl::Status(std::span<const float> values)> sink);

  // How many steps have updated the parameter. To resume, import its moments and then set this.
  absl::StatusOr<int64_t> updates(size_t parameter) const;
  absl::Status SetUpdates(size_t parameter, int64_t updates);

  // Returns the options, with kAuto replaced wherever the builder made a choice.
  const StepOptions& options() const;
  OffloadStats stats() const;
  // Says what limits the speed. The verdict counts each step as one pass.
  absl::StatusOr<Verdict> verdict() const;

 private:
  explicit StepBuilder(std::unique_ptr<internal::StepRunner> runner);

  std::unique_ptr<internal::StepRunner> runner_;
};

}  // namespace tidegate

#endif  // TIDEGATE_TRAINING_STEP_BUILDER_H_
