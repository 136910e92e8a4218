// The work behind a StepBuilder: runs a step's program over its micro-batches. Thread-compatible.

#ifndef TIDEGATE_TRAINING_INTERNAL_STEP_RUNNER_H_
#define TIDEGATE_TRAINING_INTERNAL_STEP_RUNNER_H_

#include <cstddef>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tidegate/training/internal/parameter_store.h"
#include "tidegate/training/internal/state_io.h"
#include "tidegate/training/internal/step_program.h"
#include "tidegate/training/step_builder.h"

namespace tidegate::internal {

class StepRunner {
 public:
  // What the caller has asked to stay on the device.
  struct Holds {
    bool weights = false;
    bool activations = false;
  };

  static absl::StatusOr<std::unique_ptr<StepRunner>> Create(Runtime& runtime, TrainableModel& model,
                                                            const StepOptions& asked);

  StepRunner(Runtime& runtime, TrainableModel& model, const Stream& stream,
             std::unique_ptr<ParameterStore> store, StepOptions options, Holds holds);
  StepRunner(const StepRunner&) = delete;
  StepRunner& operator=(const StepRunner&) = delete;
  ~StepRunner();

  absl::StatusOr<StepResult> Step(std::span<const MicroBatch> batches, double learning_rate);
  absl::Status Finish();
  absl::StatusOr<StoredParameter*> Find(size_t parameter);

  const StepOptions& options() const { return options_; }
  ParameterStore& store() { return *store_; }
  StateIo& io() { return io_; }

 private:
  // The state of the step that is running.
  struct Progress {
    const StepProgram& program;
    float loss_scale = 1;
    // Each micro-batch's loss, and each gradient's sums of squares, as doubles in the order of the
    // program. They are added up in that order, wherever and whenever they were computed.
    HostBuffer losses;
    HostBuffer squares;
    size_t squares_filled = 0;
  };

  absl::StatusOr<const StepProgram*> Prepare(size_t micro_batches);
  absl::Status Hold(const StepProgram& program);
  absl::StatusOr<StepResult> ComputeGradients(const StepProgram& program,
                                              std::span<const MicroBatch> batches, int64_t tokens);
  absl::Status Forward(const Progress& progress, size_t index, const void* batch);
  absl::Status Backward(Progress& progress, size_t index, std::span<const MicroBatch> batches,
                        size_t batch);
  StageCall CallOf(const StageProgram& stage, const StageLease& memory, const Lease& lease);
  absl::Status Download(const HostBuffer& to, size_t first, const double* from, size_t count);
  absl::Status DiscardDead(const StageLease& memory);

  Runtime& runtime_;
  TrainableModel& model_;
  const Stream stream_;
  const std::unique_ptr<ParameterStore> store_;
  Offloader& offloader_;
  const StepOptions options_;
  const Holds holds_;
  size_t holds_asked_ = 0;
  StateIo io_;
  ProgramMaker maker_;
  std::map<std::vector<Stage>, StepProgram> programs_;
  // The program and the number of micro-batches for which the offloader's order was last set.
  const StepProgram* ordered_program_ = nullptr;
  size_t ordered_batches_ = 0;
  std::vector<StageCall::Parameter> call_parameters_;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_TRAINING_INTERNAL_STEP_RUNNER_H_
