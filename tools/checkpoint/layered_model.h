// A checkpoint as `stream` and `plan` both see it: a storage for each tensor, and a unit for each
// layer. Making one reads nothing. It points into the checkpoint, and any thread may read it.

#ifndef TIDEGATE_TOOLS_CHECKPOINT_LAYERED_MODEL_H_
#define TIDEGATE_TOOLS_CHECKPOINT_LAYERED_MODEL_H_

#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tidegate/base/bytes.h"
#include "tidegate/device/backend.h"
#include "tidegate/offload/checkpoint.h"
#include "tidegate/offload/plan.h"

namespace tidegate::tools {

struct LayeredModel {
  static LayeredModel Of(const Checkpoint& checkpoint);

  absl::StatusOr<Plan> PlanFor(Bytes budget, Bytes granule,
                               FilePlacement placement = FilePlacement::kAligned) const;

  // If the plan does not fit, these return kResourceExhausted with the largest layer's name and the
  // smallest budget that works.
  absl::Status CheckFits(const Plan& plan, Bytes budget, Bytes granule) const;
  absl::Status CheckFits(const Plan& plan, const DeviceInfo& device) const;

  // Indexed by StorageId. Each layer has at least one tensor, and its tensors are consecutive.
  std::vector<const TensorInfo*> tensors;
  // Indexed by UnitId, which is also the order of a pass.
  std::vector<Unit> layers;
};

}  // namespace tidegate::tools

#endif  // TIDEGATE_TOOLS_CHECKPOINT_LAYERED_MODEL_H_
