// Finds a model's layers from the numbers in its tensors' names.
//
// A layer is everything up to a name's first number, so "encoder.block.3" and "decoder.block.3"
// differ. The number is a whole part between dots or slashes or, if the name has none such, one
// set off by "_" or "-" as in "layer_3" or, failing that, one that ends a word as in "fc1".
// It costs one sort, and keeps no state.

#ifndef TIDEGATE_OFFLOAD_LAYERS_H_
#define TIDEGATE_OFFLOAD_LAYERS_H_

#include <span>
#include <string>
#include <vector>

#include "tidegate/offload/tensor_info.h"

namespace tidegate {

struct Layer {
  std::string name;
  // In the order of their bytes on disk. They point into the argument of FindLayers().
  std::vector<const TensorInfo*> tensors;
};

// Sorted by name, with numbers in numeric order. A tensor with no number is a layer of its own.
std::vector<Layer> FindLayers(std::span<const TensorInfo> tensors);

}  // namespace tidegate

#endif  // TIDEGATE_OFFLOAD_LAYERS_H_
