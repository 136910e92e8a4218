// The subcommands that need oneDNN live in a second executable, so that `tidegate` stays small and
// runs without it.

#ifndef TIDEGATE_TOOLS_HAND_OVER_H_
#define TIDEGATE_TOOLS_HAND_OVER_H_

#include <span>
#include <string_view>

#include "absl/status/status.h"
#include "tidegate/tools/command.h"

namespace tidegate::tools {

// All that `tidegate` knows of them.
inline constexpr Command kTrainElsewhere{
    .name = "train",
    .input = "CONFIG",
    .summary = "Train a GPT-2 within a budget, with the same bits at every budget"};
inline constexpr Command kThroughputElsewhere{
    .name = "throughput",
    .input = "CONFIG",
    .summary = "Measure the speed of training, resident and within a budget"};

// Replaces this process by the second executable, which must be beside this one, and gives it the
// words. Returns only if that fails.
absl::Status HandOver(const Command& command, std::span<const std::string_view> words);

}  // namespace tidegate::tools

#endif  // TIDEGATE_TOOLS_HAND_OVER_H_
