// What a checkpoint says of one tensor, without its bytes. A plain value.

#ifndef TIDEGATE_OFFLOAD_TENSOR_INFO_H_
#define TIDEGATE_OFFLOAD_TENSOR_INFO_H_

#include <cstdint>
#include <string>
#include <vector>

#include "tidegate/memory/dtype.h"
#include "tidegate/offload/file_range.h"

namespace tidegate {

struct TensorInfo {
  std::string name;
  Dtype dtype = Dtype::kU8;
  // Empty for a scalar.
  std::vector<int64_t> shape;
  // The offset counts from the start of the file.
  FileRange data;
};

}  // namespace tidegate

#endif  // TIDEGATE_OFFLOAD_TENSOR_INFO_H_
