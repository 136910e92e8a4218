// The subcommands of `tidegate`, and the command line that they share.

#ifndef TIDEGATE_TOOLS_COMMAND_H_
#define TIDEGATE_TOOLS_COMMAND_H_

#include <cstddef>
#include <span>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "tidegate/base/bytes.h"
#include "tidegate/tools/report.h"

namespace tidegate::tools {

struct Arguments {
  std::string input;
  std::string device = "auto";
  Bytes budget = Bytes::Unlimited();
  size_t passes = 1;
  bool check = false;
  bool json = false;
  bool verify = false;
  bool help = false;
  bool version = false;
};

struct Command {
  std::string_view name;
  // What its one argument is called in the help.
  std::string_view input;
  std::string_view summary;
  std::string_view details;
  // The flags that it takes besides the common ones.
  std::span<const std::string_view> flags;
  absl::StatusOr<Report> (*run)(const Arguments& arguments) = nullptr;
};

extern const Command kStreamCommand;
extern const Command kPlanCommand;
extern const Command kReplayCommand;

// `words` are those after the subcommand's name. Bad usage is kInvalidArgument.
absl::StatusOr<Arguments> ParseArguments(const Command& command,
                                         std::span<const std::string_view> words);

std::string Help(const Command& command);

}  // namespace tidegate::tools

#endif  // TIDEGATE_TOOLS_COMMAND_H_
