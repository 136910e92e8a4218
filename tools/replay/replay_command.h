// `tidegate replay`, which runs recorded allocations through the pool.

#ifndef TIDEGATE_TOOLS_REPLAY_REPLAY_COMMAND_H_
#define TIDEGATE_TOOLS_REPLAY_REPLAY_COMMAND_H_

#include "absl/status/statusor.h"
#include "tidegate/tools/cli/arguments.h"
#include "tidegate/tools/cli/report.h"

namespace tidegate::tools {

absl::StatusOr<Report> RunReplay(const ReplayArguments& arguments);

}  // namespace tidegate::tools

#endif  // TIDEGATE_TOOLS_REPLAY_REPLAY_COMMAND_H_
