#include "tidegate/tools/checkpoint/layered_model.h"

#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "tidegate/base/internal/quote.h"
#include "tidegate/offload/layers.h"
#include "tidegate/tools/cli/budget_error.h"

namespace tidegate::tools {
namespace {

std::string DescribeLargest(const LayeredModel& model, const Plan& plan, Bytes granule) {
  const Unit& layer = model.layers[static_cast<size_t>(plan.largest_unit)];
  Bytes size;
  for (const StorageId tensor : layer.reads)
    size += Footprint(model.tensors[static_cast<size_t>(tensor)]->data.length, granule);
  return absl::StrCat("layer ", internal::Quote(layer.name), " needs ", size,
                      ", mapped in units of ", granule);
}

}  // namespace

LayeredModel LayeredModel::Of(const Checkpoint& checkpoint) {
  LayeredModel model;
  for (Layer& layer : FindLayers(checkpoint.tensors())) {
    Unit& unit = model.layers.emplace_back(Unit{.name = std::move(layer.name)});
    for (const TensorInfo* tensor : layer.tensors) {
      unit.reads.push_back(static_cast<StorageId>(model.tensors.size()));
      model.tensors.push_back(tensor);
    }
  }
  return model;
}

absl::StatusOr<Plan> LayeredModel::PlanFor(Bytes budget, Bytes granule,
                                           FilePlacement placement) const {
  PlanRequest request{.units = layers, .budget = budget, .granule = granule};
  for (const TensorInfo* tensor : tensors)
    request.storages.push_back(SkewOf(tensor->data, placement) + tensor->data.length);
  return MakePlan(request);
}

absl::Status LayeredModel::CheckFits(const Plan& plan, Bytes budget, Bytes granule) const {
  if (budget >= plan.smallest_budget) return absl::OkStatus();
  return BudgetTooSmall(budget, plan.smallest_budget, DescribeLargest(*this, plan, granule),
                        AdviseBudget(plan.smallest_budget));
}

absl::Status LayeredModel::CheckFits(const Plan& plan, const DeviceInfo& device) const {
  if (device.memory >= plan.smallest_budget) return absl::OkStatus();
  return DeviceTooSmall("the model", device, plan.smallest_budget,
                        DescribeLargest(*this, plan, device.granule));
}

}  // namespace tidegate::tools
