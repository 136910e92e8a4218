// The leases of a step over some list of stages: which memory each call needs, and in what order.

#ifndef TIDEGATE_TRAINING_INTERNAL_STEP_PROGRAM_H_
#define TIDEGATE_TRAINING_INTERNAL_STEP_PROGRAM_H_

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "absl/status/statusor.h"
#include "tidegate/training/internal/parameter_store.h"
#include "tidegate/training/trainable_model.h"

namespace tidegate::internal {

// Unset for memory of no size.
using Temporary = std::optional<StorageId>;

struct StageLease {
  UnitId unit{};
  Temporary input;
  Temporary output;
  Temporary saved;
  Temporary scratch;
  Temporary output_gradient;
  Temporary input_gradient;
  // For a backward: takes the loss and the sums of squares.
  StorageId results{};
  // Those whose contents end with the lease.
  std::vector<StorageId> spent;
};

struct StageProgram {
  // As the model lists them.
  std::vector<StoredParameter*> parameters;
  // Not for the last stage.
  StageLease forward;
  StageLease backward;
  bool recomputes = false;
  // The trainable parameters that no earlier stage uses, and those that no later one does. The
  // first are updated before its forward and final after its backward; the second start at zero.
  std::vector<StoredParameter*> first_used;
  std::vector<StoredParameter*> last_used;
};

struct StepProgram {
  std::vector<UnitUse> Order(size_t micro_batches) const;

  std::vector<StageProgram> stages;
  // Stages before it need no backward.
  size_t first_backward = 0;
  // The activations that last from forward to backward.
  std::vector<StorageId> kept;
};

// Makes programs, which share their temporaries. Thread-compatible.
class ProgramMaker {
 public:
  ProgramMaker(ParameterStore& store, bool recompute) : store_(store), recompute_(recompute) {}

  absl::StatusOr<StepProgram> Make(const std::vector<Stage>& stages);

 private:
  absl::Status AssignParameters(const std::vector<Stage>& stages, StepProgram& program);
  absl::Status AssignTemporaries(const std::vector<Stage>& stages, size_t index,
                                 StepProgram& program);
  absl::Status AddUnit(std::string name, const StageProgram& stage, bool backward, bool last,
                       StageLease& lease);
  // The same arguments give the same storage.
  absl::StatusOr<Temporary> Find(const char* kind, size_t place, Bytes size);

  ParameterStore& store_;
  const bool recompute_;
  std::map<std::tuple<std::string, size_t, Bytes>, StorageId> temporaries_;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_TRAINING_INTERNAL_STEP_PROGRAM_H_
