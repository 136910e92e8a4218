// Recognises files that are often mistaken for a checkpoint, such as a Git LFS pointer or a
// pickle, so that the error can say what to do.

#ifndef TIDEGATE_OFFLOAD_INTERNAL_CHECKPOINT_FOREIGN_FILE_H_
#define TIDEGATE_OFFLOAD_INTERNAL_CHECKPOINT_FOREIGN_FILE_H_

#include <string_view>

#include "absl/status/status.h"

namespace tidegate::internal {

// Returns kInvalidArgument if `start`, a file's first bytes, is empty or has the signature of
// another known format. REQUIRES: the file has already failed to parse as the `expected` format,
// because the header length that begins a valid safetensors file can look like a signature.
absl::Status RefuseForeignFile(std::string_view start, std::string_view expected);

}  // namespace tidegate::internal

#endif  // TIDEGATE_OFFLOAD_INTERNAL_CHECKPOINT_FOREIGN_FILE_H_
