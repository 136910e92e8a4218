// The subcommands of `tidegate-training`, to which `tidegate` hands over.

#include <array>

#include "tidegate/tools/command.h"

namespace tidegate::tools {

std::span<const Command* const> Commands() {
  static constexpr std::array kCommands = {&kTrainCommand, &kThroughputCommand};
  return kCommands;
}

}  // namespace tidegate::tools
