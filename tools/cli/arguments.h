// What the command line says, with one struct for each subcommand.
//
// docs/cli.md describes the options, and command_line.cc parses them.

#ifndef TIDEGATE_TOOLS_CLI_ARGUMENTS_H_
#define TIDEGATE_TOOLS_CLI_ARGUMENTS_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "tidegate/base/bytes.h"

namespace tidegate::tools {

// The options that every subcommand takes. A path is empty if its option was not given.
struct CommonArguments {
  std::string device = "auto";
  Bytes budget = Bytes::Unlimited();
  bool check = false;
  bool json = false;
  // The files of --trace and --snapshot.
  std::string timeline;
  std::string snapshot;
};

struct StreamArguments : CommonArguments {
  std::string model;
  size_t passes = 1;
};

struct PlanArguments : CommonArguments {
  std::string model;
};

struct ReplayArguments : CommonArguments {
  // The file of allocations to replay.
  std::string input;
  size_t passes = 1;
  bool verify = false;
  std::optional<int> recorded_device;
  std::string save_csv;
};

struct TrainArguments : CommonArguments {
  std::string config;
  std::string output;
  bool resume = false;
  std::optional<int64_t> stop_after;
};

struct ThroughputArguments : CommonArguments {
  std::string config;
  std::string output;
  // Where these are not given, the config or ThroughputOptions has the default.
  std::vector<int> batch_sizes;
  std::optional<int> warmup;
  std::optional<int> steps;
  std::optional<int> workers;
  bool plan_only = false;
};

}  // namespace tidegate::tools

#endif  // TIDEGATE_TOOLS_CLI_ARGUMENTS_H_
