// An operator's arguments or results with the tensors taken out.
//
// A queued operator may hold no device tensor, since that would change when the allocator sees it
// freed. It holds a frame, and the layout and address of each tensor.

#ifndef TIDEGATE_TESTS_EMULATED_GPU_OPERATORS_FRAME_H_
#define TIDEGATE_TESTS_EMULATED_GPU_OPERATORS_FRAME_H_

#include <ATen/core/Tensor.h>
#include <ATen/core/stack.h>

#include <cstddef>
#include <optional>
#include <vector>

namespace tidegate::emulated_gpu {

using torch::jit::Stack;
using Tensors = std::vector<at::Tensor>;

// Where a tensor was.
struct Slot {
  size_t value = 0;
  // Its place in that value, if the value is a list.
  std::optional<size_t> element;
  // Its index among the tensors that were taken out.
  size_t tensor = 0;
};

struct Frame {
  Stack values;
  std::vector<Slot> slots;
};

// Appends each defined tensor of `values` to `tensors`, unless it is there already.
Frame TakeTensors(Stack values, Tensors& tensors);
Stack PutTensors(const Frame& frame, const Tensors& tensors);

// How a tensor's elements lie, from its first one on.
struct Layout {
  static Layout Of(const at::Tensor& tensor);

  // The bytes from the start of the first element to the end of the last.
  size_t Extent() const;
  // A CPU tensor over memory that it does not own.
  at::Tensor View(void* bytes) const;
  // A CPU tensor of zeros, whose pages cost nothing until they are written.
  at::Tensor Zeros() const;

  at::DimVector sizes;
  at::DimVector strides;
  at::ScalarType type = at::kFloat;
  bool conjugate = false;
  bool negative = false;
};

}  // namespace tidegate::emulated_gpu

#endif  // TIDEGATE_TESTS_EMULATED_GPU_OPERATORS_FRAME_H_
