// Records a subcommand's run, and writes the files of --trace and --snapshot.

#ifndef TIDEGATE_TOOLS_CLI_RECORDING_H_
#define TIDEGATE_TOOLS_CLI_RECORDING_H_

#include <optional>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "tidegate/device/trace/tracer.h"
#include "tidegate/tools/cli/arguments.h"
#include "tidegate/tools/cli/report.h"

namespace tidegate::tools {

// What a run reads or writes, and a recording therefore must not replace.
struct RunPaths {
  std::vector<std::string> files;
  // The folder that the run will create, if there is one. A recording may be written into it.
  std::string output_folder;
};

// Calls `run`, with a tracer if either file was asked for.
//
// A file that could not be written is refused before the run. The files are written even if the run
// fails, since they show why, but not if it refused its input.
absl::StatusOr<Report> RunAndRecord(
    const CommonArguments& arguments, const RunPaths& paths,
    absl::FunctionRef<absl::StatusOr<Report>(const std::optional<Tracer>& tracer)> run);

}  // namespace tidegate::tools

#endif  // TIDEGATE_TOOLS_CLI_RECORDING_H_
