// Converts a memory snapshot of PyTorch's, or of ours, to an AllocationList. It keeps no state.

#ifndef TIDEGATE_TOOLS_REPLAY_SNAPSHOT_CONVERT_H_
#define TIDEGATE_TOOLS_REPLAY_SNAPSHOT_CONVERT_H_

#include <optional>
#include <string_view>

#include "absl/status/statusor.h"
#include "tidegate/tools/replay/allocation_list.h"

namespace tidegate::tools {

// With no `device` it takes the one with the most blocks. Errors are kInvalidArgument, and name
// the byte or the entry.
absl::StatusOr<AllocationList> FromSnapshot(std::string_view pickle, std::optional<int> device);

}  // namespace tidegate::tools

#endif  // TIDEGATE_TOOLS_REPLAY_SNAPSHOT_CONVERT_H_
