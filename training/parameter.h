// What training needs to know of a model's parameter, as a plain value.

#ifndef TIDEGATE_TRAINING_PARAMETER_H_
#define TIDEGATE_TRAINING_PARAMETER_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "tidegate/offload/file_range.h"

namespace tidegate {

struct ParameterInfo {
  // A buffer gets no gradient, but a forward pass may change it.
  enum class Role : uint8_t { kTrainable, kFrozen, kBuffer };
  // The kind of layer that it belongs to. Layer, group and RMS norms are all kNorm.
  enum class Owner : uint8_t { kOther, kNorm, kEmbedding };

  std::string name;
  std::vector<int64_t> shape;
  Role role = Role::kTrainable;
  Owner owner = Owner::kOther;
  bool no_weight_decay = false;
  // The earlier parameter that this one is tied to, which decides everything for both.
  std::optional<size_t> same_as;
  // For a frozen parameter only: the file range that holds its bytes, in whatever format the model
  // wants. They are read from there whenever they are needed.
  std::optional<FileRange> source;
};

}  // namespace tidegate

#endif  // TIDEGATE_TRAINING_PARAMETER_H_
