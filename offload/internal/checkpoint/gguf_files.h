// Reads a GGUF checkpoint from one file, or from the parts of a split one.
//
// Each part is a GGUF file whose metadata gives its number and the number of parts. They lie in
// one folder, and are named PREFIX-00001-of-00003.gguf and so on.

#ifndef TIDEGATE_OFFLOAD_INTERNAL_CHECKPOINT_GGUF_FILES_H_
#define TIDEGATE_OFFLOAD_INTERNAL_CHECKPOINT_GGUF_FILES_H_

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "tidegate/offload/tensor_info.h"

namespace tidegate::internal::gguf {

inline constexpr std::string_view kSuffix = ".gguf";

// For the path of any part, returns that of the first. Any other path is returned as it is.
std::string FirstPartOf(const std::string& path);

// Returns the tensors of all parts, sorted by name. `path` may be that of any part.
absl::StatusOr<std::vector<TensorInfo>> ReadFiles(const std::string& path);

}  // namespace tidegate::internal::gguf

#endif  // TIDEGATE_OFFLOAD_INTERNAL_CHECKPOINT_GGUF_FILES_H_
