// `tidegate train`, which trains a GPT-2 and keeps the run in a folder.

#ifndef TIDEGATE_TOOLS_TRAINING_TRAIN_COMMAND_H_
#define TIDEGATE_TOOLS_TRAINING_TRAIN_COMMAND_H_

#include "absl/status/statusor.h"
#include "tidegate/tools/cli/arguments.h"
#include "tidegate/tools/cli/report.h"

namespace tidegate::tools {

absl::StatusOr<Report> RunTrain(const TrainArguments& arguments);

}  // namespace tidegate::tools

#endif  // TIDEGATE_TOOLS_TRAINING_TRAIN_COMMAND_H_
