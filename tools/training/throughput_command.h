// `tidegate throughput`, which measures the speed of training.

#ifndef TIDEGATE_TOOLS_TRAINING_THROUGHPUT_COMMAND_H_
#define TIDEGATE_TOOLS_TRAINING_THROUGHPUT_COMMAND_H_

#include "absl/status/statusor.h"
#include "tidegate/tools/cli/arguments.h"
#include "tidegate/tools/cli/report.h"

namespace tidegate::tools {

absl::StatusOr<Report> RunThroughput(const ThroughputArguments& arguments);

}  // namespace tidegate::tools

#endif  // TIDEGATE_TOOLS_TRAINING_THROUGHPUT_COMMAND_H_
