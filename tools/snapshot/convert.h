// Converts a memory snapshot of PyTorch's, or of ours, to a table of lifetimes. It keeps no state.

#ifndef TIDEGATE_TOOLS_SNAPSHOT_CONVERT_H_
#define TIDEGATE_TOOLS_SNAPSHOT_CONVERT_H_

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "tidegate/base/bytes.h"

namespace tidegate::tools {

// What a snapshot says besides its blocks.
struct SnapshotFacts {
  // The device whose blocks were taken, and the others that have some.
  size_t device = 0;
  std::vector<size_t> other_devices;
  bool has_history = false;
  // Those that were allocated before the history begins.
  size_t earlier_blocks = 0;
  size_t failed_allocations = 0;
  // By the allocator that was recorded.
  Bytes peak_reserved;
};

struct ConvertedSnapshot {
  std::string csv;
  SnapshotFacts facts;
};

// With no `device` it takes the one with the most blocks. Errors are kInvalidArgument, and name
// the byte or the entry.
absl::StatusOr<ConvertedSnapshot> ConvertSnapshot(std::string_view pickle,
                                                  std::optional<int> device);

}  // namespace tidegate::tools

#endif  // TIDEGATE_TOOLS_SNAPSHOT_CONVERT_H_
