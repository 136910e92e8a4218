// The subcommands of `tidegate`, and the command line that they share.

#ifndef TIDEGATE_TOOLS_COMMAND_H_
#define TIDEGATE_TOOLS_COMMAND_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "tidegate/base/bytes.h"
#include "tidegate/base/version.h"
#include "tidegate/device/trace/tracer.h"
#include "tidegate/tools/report.h"

namespace tidegate::tools {

struct Arguments {
  std::string input;
  std::string device = "auto";
  Bytes budget = Bytes::Unlimited();
  size_t passes = 1;
  std::string output;
  std::string trace;
  std::string snapshot;
  // Set for the run if either of those two is.
  std::optional<Tracer> tracer;
  std::optional<int64_t> stop_after;
  std::vector<int> batch_sizes;
  std::optional<int> warmup;
  std::optional<int> steps;
  std::optional<int> workers;
  std::optional<int> recorded_device;
  std::string save_csv;
  bool plan_only = false;
  bool resume = false;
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
  // Null if it is in the second executable: see hand_over.h.
  absl::StatusOr<Report> (*run)(const Arguments& arguments) = nullptr;
};

extern const Command kStreamCommand;
extern const Command kPlanCommand;
extern const Command kReplayCommand;
extern const Command kTrainCommand;
extern const Command kThroughputCommand;

// Each executable defines its own.
std::span<const Command* const> Commands();

// `words` are those after the subcommand's name. Bad usage is kInvalidArgument.
absl::StatusOr<Arguments> ParseArguments(const Command& command,
                                         std::span<const std::string_view> words);

std::string Help(const Command& command);

}  // namespace tidegate::tools

#endif  // TIDEGATE_TOOLS_COMMAND_H_
