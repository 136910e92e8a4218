// Sorts a model's trainable parameters into those that weight decay shrinks and those it spares.
//
// Decay only harms parameters that set a scale or an offset. A pure function, linear in the number
// of parameters.

#ifndef TIDEGATE_TRAINING_PARAMETER_GROUPS_H_
#define TIDEGATE_TRAINING_PARAMETER_GROUPS_H_

#include <cstddef>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "tidegate/training/parameter.h"

namespace tidegate {

struct ParameterGroup {
  double weight_decay = 0;
  // Indices, in rising order.
  std::vector<size_t> parameters;
};

// Returns the group with weight decay and then the group without, leaving out one that is empty.
// There is no decay for the parameters of norms and embeddings, names that end in "bias", tensors
// of fewer than two dimensions, and those with `no_weight_decay`. Of tied parameters, only the
// first is listed.
//
// Fails if nothing is trainable, or a `same_as` is not an earlier index.
absl::StatusOr<std::vector<ParameterGroup>> MakeParameterGroups(
    std::span<const ParameterInfo> parameters, double weight_decay);

}  // namespace tidegate

#endif  // TIDEGATE_TRAINING_PARAMETER_GROUPS_H_
