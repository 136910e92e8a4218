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

// The storage of a temporary, or nothing if its size is zero.
using Temporary = std::optional<StorageId>;

struct StageLease {
  UnitId unit{};
  Temporary input;
  Temporary output;
  Temporary saved;
  Temporary scratch;
  Temporary output_gradient;
  Temporary input_gradient;
  // The storage in which a backward leaves the loss and the gradients' sums of squares.
  StorageId results{};
  // The storages whose contents are not needed after this lease.
  std::vector<StorageId> dead;
};

struct StageProgram {
  // The stage's parameters, in the order in which the model lists them.
  std::vector<StoredParameter*> parameters;
  // The last stage has no forward, and leaves `forward` empty.
  StageLease forward;
  StageLease backward;
  bool recomputes = false;
  // `first_used` has the trainable parameters that no earlier stage uses: they are updated before
  // this stage's forward, and their gradients are final after its backward. `last_used` has those
  // that no later stage uses: their gradients are zeroed before its backward.
  std::vector<StoredParameter*> first_used;
  std::vector<StoredParameter*> last_used;
};

struct StepProgram {
  std::vector<UnitUse> Order(size_t micro_batches) const;

  std::vector<StageProgram> stages;
  // The first stage that needs a backward. Those before it have nothing to train.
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
  // Finds or adds a temporary. The same arguments always give the same storage.
  absl::StatusOr<Temporary> Find(const char* kind, size_t place, Bytes size);

  ParameterStore& store_;
  const bool recompute_;
  std::map<std::tuple<std::string, size_t, Bytes>, StorageId> temporaries_;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_TRAINING_INTERNAL_STEP_PROGRAM_H_
