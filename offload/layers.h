// Finds a model's layers from the numbers in its tensors' names.
//
// A tensor's layer is its name up to and including the first number, so "encoder.block.3" and
// "decoder.block.3" differ. Three kinds of number are tried in turn: a whole part between dots or
// slashes, a number set off by "_" or "-" as in "layer_3", and one that ends a word as in "fc1".
// FindLayers() costs one sort, and keeps no state.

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
