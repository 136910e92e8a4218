// Recognises what people get in place of a checkpoint, so that the error can say what to do.

#ifndef TIDEGATE_OFFLOAD_INTERNAL_CHECKPOINT_FOREIGN_FILE_H_
#define TIDEGATE_OFFLOAD_INTERNAL_CHECKPOINT_FOREIGN_FILE_H_

#include <string_view>

#include "absl/status/status.h"

namespace tidegate::internal {

// kInvalidArgument if `start`, a file's first bytes, is that of a known other format.
// REQUIRES: the file has already failed to parse. A header's length can look like any signature.
absl::Status RefuseForeignFile(std::string_view start);

}  // namespace tidegate::internal

#endif  // TIDEGATE_OFFLOAD_INTERNAL_CHECKPOINT_FOREIGN_FILE_H_
