#include "tidegate/training/parameter_groups.h"

#include <cmath>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"

namespace tidegate {
namespace {

bool Decays(const ParameterInfo& parameter) {
  return parameter.owner == ParameterInfo::Owner::kOther && parameter.shape.size() > 1 &&
         !parameter.name.ends_with("bias") && !parameter.no_weight_decay;
}

}  // namespace

absl::StatusOr<std::vector<ParameterGroup>> MakeParameterGroups(
    std::span<const ParameterInfo> parameters, double weight_decay) {
  if (!std::isfinite(weight_decay) || weight_decay < 0) {
    return absl::InvalidArgumentError(
        absl::StrCat("weight_decay is ", weight_decay, ", but must be finite and at least 0"));
  }
  std::vector<ParameterGroup> groups = {{.weight_decay = weight_decay}, {.weight_decay = 0}};
  for (size_t i = 0; i < parameters.size(); ++i) {
    const ParameterInfo& parameter = parameters[i];
    if (parameter.same_as && *parameter.same_as >= i) {
      return absl::InvalidArgumentError(
          absl::StrCat("parameter ", i, " (\"", parameter.name, "\") has same_as ",
                       *parameter.same_as, ", which must be the index of an earlier parameter"));
    }
    if (parameter.same_as || parameter.role != ParameterInfo::Role::kTrainable) continue;
    groups[Decays(parameter) ? 0 : 1].parameters.push_back(i);
  }
  std::erase_if(groups, [](const ParameterGroup& group) { return group.parameters.empty(); });
  if (groups.empty()) {
    return absl::InvalidArgumentError(absl::StrCat(
        "the model has no trainable parameter among its ", parameters.size(), ". Unfreeze one."));
  }
  return groups;
}

}  // namespace tidegate
