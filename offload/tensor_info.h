// What a checkpoint says of one tensor, without its bytes. A plain value.

#ifndef TIDEGATE_OFFLOAD_TENSOR_INFO_H_
#define TIDEGATE_OFFLOAD_TENSOR_INFO_H_

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "tidegate/memory/dtype.h"
#include "tidegate/offload/file_range.h"

namespace tidegate {

struct TensorInfo {
  std::string name;
  // kU8 if there is a block type.
  Dtype dtype = Dtype::kU8;
  // Empty unless the elements are quantised in blocks, as in GGUF. It is then a literal with ggml's
  // name of the type, such as "Q4_K". Blocks lie along the last dimension, and fill it exactly.
  std::string_view block_type;
  // In elements, outermost first. Empty for a scalar.
  std::vector<int64_t> shape;
  // The offset counts from the start of the file.
  FileRange data;

  // The block type, or else the dtype's name. It is a literal, so it ends in a null.
  std::string_view type_name() const { return block_type.empty() ? DtypeName(dtype) : block_type; }
};

}  // namespace tidegate

#endif  // TIDEGATE_OFFLOAD_TENSOR_INFO_H_
