// Runs a subcommand, and writes the files of --trace and --snapshot.

#ifndef TIDEGATE_TOOLS_RECORDED_RUN_H_
#define TIDEGATE_TOOLS_RECORDED_RUN_H_

#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tidegate/tools/command.h"

namespace tidegate::tools {

// A file that could not be written is refused before the run. They are written also when the run
// fails, unless it refused its input.
absl::StatusOr<Report> RunAndRecord(const Command& command, Arguments arguments);

// kInvalidArgument if either file would take the place of `path`, which the run reads or writes.
absl::Status CheckNotRecordedOver(const Arguments& arguments, const std::string& path);

}  // namespace tidegate::tools

#endif  // TIDEGATE_TOOLS_RECORDED_RUN_H_
