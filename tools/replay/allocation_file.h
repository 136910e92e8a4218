// Reads an AllocationList from a file of any format that `tidegate replay` takes, and saves one.
//
// Reading takes memory in proportion to the file. Bad input is kInvalidArgument or kNotFound, with
// the place and the cause.

#ifndef TIDEGATE_TOOLS_REPLAY_ALLOCATION_FILE_H_
#define TIDEGATE_TOOLS_REPLAY_ALLOCATION_FILE_H_

#include <optional>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tidegate/tools/replay/allocation_list.h"

namespace tidegate::tools {

// `bytes` are a CSV file or a memory snapshot. `device` chooses among the devices of a snapshot.
absl::StatusOr<AllocationList> ParseAllocations(std::string bytes,
                                                std::optional<int> device = std::nullopt);

// `path` may be a pipe. Errors begin with the path.
absl::StatusOr<AllocationList> ReadAllocations(const std::string& path,
                                               std::optional<int> device = std::nullopt);

// Writes a table of lifetimes atomically. It refuses to replace `source`, the file that the list
// was read from. Errors begin with `path`.
absl::Status SaveAllocations(const AllocationList& list, const std::string& path,
                             const std::string& source);

}  // namespace tidegate::tools

#endif  // TIDEGATE_TOOLS_REPLAY_ALLOCATION_FILE_H_
