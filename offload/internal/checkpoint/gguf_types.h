// The types of tensors in a GGUF file, by the numbers of ggml's `enum ggml_type`.

#ifndef TIDEGATE_OFFLOAD_INTERNAL_CHECKPOINT_GGUF_TYPES_H_
#define TIDEGATE_OFFLOAD_INTERNAL_CHECKPOINT_GGUF_TYPES_H_

#include <cstdint>

#include "absl/status/status.h"
#include "tidegate/offload/tensor_info.h"

namespace tidegate::internal::gguf {

// Sets the tensor's dtype, block type and length. kInvalidArgument if the type is unknown, or if
// the tensor's shape is not a whole number of its blocks.
absl::Status SetType(uint64_t number, TensorInfo& tensor);

}  // namespace tidegate::internal::gguf

#endif  // TIDEGATE_OFFLOAD_INTERNAL_CHECKPOINT_GGUF_TYPES_H_
