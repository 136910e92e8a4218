// What a safetensors or GGUF checkpoint holds, and where each tensor's bytes are.
//
// Opening reads and checks the headers only. Each tensor's FileRange keeps its file open. The
// result never changes, so any thread may read it. It accepts up to 1,000,000 tensors of up to 32
// dimensions, in headers of up to 100 MB.

#ifndef TIDEGATE_OFFLOAD_CHECKPOINT_H_
#define TIDEGATE_OFFLOAD_CHECKPOINT_H_

#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "tidegate/base/bytes.h"
#include "tidegate/offload/tensor_info.h"

namespace tidegate {

class Checkpoint {
 public:
  // `path` is a .safetensors file, a .safetensors.index.json, a GGUF file or any part of a split
  // one, or a folder that holds one of these. Bad input is kInvalidArgument or kNotFound, naming
  // the file, the place and the cause.
  static absl::StatusOr<Checkpoint> Open(const std::string& path);

  // Sorted by name.
  std::span<const TensorInfo> tensors() const { return tensors_; }

  // Returns null if no tensor has this name. The checkpoint owns the result.
  const TensorInfo* Find(std::string_view name) const;

  // The total size of all the tensors.
  Bytes size() const;

 private:
  explicit Checkpoint(std::vector<TensorInfo> tensors) : tensors_(std::move(tensors)) {}

  std::vector<TensorInfo> tensors_;
};

}  // namespace tidegate

#endif  // TIDEGATE_OFFLOAD_CHECKPOINT_H_
