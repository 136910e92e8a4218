// `tidegate plan`, which shows what would stay on the device and what would stream.

#ifndef TIDEGATE_TOOLS_CHECKPOINT_PLAN_COMMAND_H_
#define TIDEGATE_TOOLS_CHECKPOINT_PLAN_COMMAND_H_

#include "absl/status/statusor.h"
#include "tidegate/tools/cli/arguments.h"
#include "tidegate/tools/cli/report.h"

namespace tidegate::tools {

absl::StatusOr<Report> RunPlan(const PlanArguments& arguments);

}  // namespace tidegate::tools

#endif  // TIDEGATE_TOOLS_CHECKPOINT_PLAN_COMMAND_H_
