// Parses the command line, and runs the subcommand that it names.
//
// A new subcommand needs a struct in arguments.h, a member of Subcommands, and its options in
// command_line.cc. Only that file includes CLI11, which is slow to compile.

#ifndef TIDEGATE_TOOLS_CLI_COMMAND_LINE_H_
#define TIDEGATE_TOOLS_CLI_COMMAND_LINE_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "tidegate/tools/cli/arguments.h"
#include "tidegate/tools/cli/report.h"

namespace tidegate::tools {

template <typename Arguments>
using Subcommand = absl::StatusOr<Report> (*)(const Arguments& arguments);

// The subcommands that one executable holds.
struct Subcommands {
  Subcommand<StreamArguments> stream = nullptr;
  Subcommand<PlanArguments> plan = nullptr;
  Subcommand<ReplayArguments> replay = nullptr;
  // If these two are null, they are run by the second executable: see hand_over.h.
  Subcommand<TrainArguments> train = nullptr;
  Subcommand<ThroughputArguments> throughput = nullptr;
};

// Returns the text for standard output: a report, the help or the version. `words` leave out the
// program's name. Bad usage is kInvalidArgument.
absl::StatusOr<std::string> RunCommandLine(const Subcommands& subcommands,
                                           std::vector<std::string> words);

}  // namespace tidegate::tools

#endif  // TIDEGATE_TOOLS_CLI_COMMAND_LINE_H_
