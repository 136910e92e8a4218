// The subcommands of the `tidegate` executable.

#include <array>

#include "tidegate/tools/command.h"
#include "tidegate/tools/hand_over.h"

namespace tidegate::tools {

std::span<const Command* const> Commands() {
  static constexpr std::array kCommands = {&kStreamCommand, &kPlanCommand, &kReplayCommand,
                                           &kTrainElsewhere, &kThroughputElsewhere};
  return kCommands;
}

}  // namespace tidegate::tools
