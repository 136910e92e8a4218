// `tidegate stream`, which moves a checkpoint through a budget and checksums it.

#ifndef TIDEGATE_TOOLS_CHECKPOINT_STREAM_COMMAND_H_
#define TIDEGATE_TOOLS_CHECKPOINT_STREAM_COMMAND_H_

#include "absl/status/statusor.h"
#include "tidegate/tools/cli/arguments.h"
#include "tidegate/tools/cli/report.h"

namespace tidegate::tools {

absl::StatusOr<Report> RunStream(const StreamArguments& arguments);

}  // namespace tidegate::tools

#endif  // TIDEGATE_TOOLS_CHECKPOINT_STREAM_COMMAND_H_
