// The subcommands that need oneDNN live in a second executable, `tidegate-training`, so that
// `tidegate` stays small and runs without that library.

#ifndef TIDEGATE_TOOLS_CLI_HAND_OVER_H_
#define TIDEGATE_TOOLS_CLI_HAND_OVER_H_

#include <span>
#include <string>

#include "absl/status/status.h"

namespace tidegate::tools {

// Replaces this process by the second executable, which must be in the same folder. `words` are its
// command line, from the subcommand's name on. Returns only if the executable cannot be run.
absl::Status HandOver(std::span<const std::string> words);

}  // namespace tidegate::tools

#endif  // TIDEGATE_TOOLS_CLI_HAND_OVER_H_
