// The body of main() in both executables.

#ifndef TIDEGATE_TOOLS_CLI_MAIN_H_
#define TIDEGATE_TOOLS_CLI_MAIN_H_

#include "tidegate/tools/cli/command_line.h"

namespace tidegate::tools {

// Runs the command line, prints its output or its error, and returns the exit status.
int Main(int argc, char** argv, const Subcommands& subcommands);

}  // namespace tidegate::tools

#endif  // TIDEGATE_TOOLS_CLI_MAIN_H_
