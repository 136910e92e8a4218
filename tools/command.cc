// Abseil's flags are not used here: they are global rather than a subcommand's own, and a bad one
// ends the process with status 1, where scripts rely on 2.

#include "tidegate/tools/command.h"

#include <algorithm>
#include <array>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "tidegate/base/internal/quote.h"
#include "tidegate/base/status.h"

namespace tidegate::tools {
namespace {

using internal::Quote;

constexpr int kMaxCount = 1'000'000;

struct Flag {
  std::string_view name;
  // Empty for a flag that takes no value. With "..." it also takes the numbers that follow.
  std::string_view value;
  std::string_view help;
  bool common;
  absl::Status (*set)(std::string_view value, Arguments& arguments);
};

template <bool Arguments::* kMember>
absl::Status SwitchOn(std::string_view /*value*/, Arguments& arguments) {
  arguments.*kMember = true;
  return absl::OkStatus();
}

absl::Status SetDevice(std::string_view value, Arguments& arguments) {
  arguments.device = value;
  return absl::OkStatus();
}

absl::Status SetBudget(std::string_view value, Arguments& arguments) {
  TG_ASSIGN_OR_RETURN(arguments.budget, Bytes::Parse(value));
  return absl::OkStatus();
}

absl::StatusOr<int> ParseCount(std::string_view value, int least, int most) {
  int count = 0;
  if (absl::SimpleAtoi(value, &count) && count >= least && count <= most) return count;
  return absl::InvalidArgumentError(
      absl::StrCat(Quote(value), " is not a whole number from ", least, " to ", most));
}

absl::Status SetPasses(std::string_view value, Arguments& arguments) {
  TG_ASSIGN_OR_RETURN(arguments.passes, ParseCount(value, 1, kMaxCount));
  return absl::OkStatus();
}

absl::Status SetOutput(std::string_view value, Arguments& arguments) {
  arguments.output = value;
  return absl::OkStatus();
}

template <std::string Arguments::* kMember>
absl::Status SetFile(std::string_view value, Arguments& arguments) {
  arguments.*kMember = value;
  return value.empty() ? absl::InvalidArgumentError("the file's name is empty") : absl::OkStatus();
}

absl::Status SetStopAfter(std::string_view value, Arguments& arguments) {
  int64_t& steps = arguments.stop_after.emplace();
  if (absl::SimpleAtoi(value, &steps) && steps >= 0) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(Quote(value), " is not a number of steps"));
}

template <std::optional<int> Arguments::* kMember, int kLeast, int kMost = kMaxCount>
absl::Status SetCount(std::string_view value, Arguments& arguments) {
  TG_ASSIGN_OR_RETURN(arguments.*kMember, ParseCount(value, kLeast, kMost));
  return absl::OkStatus();
}

absl::Status AddBatchSize(std::string_view value, Arguments& arguments) {
  TG_ASSIGN_OR_RETURN(const int size, ParseCount(value, 1, kMaxCount));
  arguments.batch_sizes.push_back(size);
  return absl::OkStatus();
}

constexpr auto kFlags = std::to_array<Flag>({
    {"--budget", "SIZE", "Device memory to stay within: 96MiB, 1.5GB, 2g or bytes (default: all)",
     true, SetBudget},
    {"--device", "NAME", "auto, host or cuda:N (default: auto)", true, SetDevice},
    {"--passes", "N", "Do it all N times (default: 1)", false, SetPasses},
    {"--verify", "", "Write and check a pattern in every block, on its streams", false,
     SwitchOn<&Arguments::verify>},
    {"--recorded-device", "N", "Which device of a snapshot (default: the one with most blocks)",
     false, SetCount<&Arguments::recorded_device, 0>},
    {"--save-csv", "FILE", "Also save the trace as a table of lifetimes", false,
     SetFile<&Arguments::save_csv>},
    {"--output", "DIR", "The folder to write to (required)", false, SetOutput},
    {"--resume", "", "Go on from that folder's checkpoint", false, SwitchOn<&Arguments::resume>},
    {"--stop-after", "N", "Save and stop once N steps of the run are done", false, SetStopAfter},
    {"--batch-sizes", "N...", "Rows in a micro-batch (default: the config's)", false, AddBatchSize},
    {"--warmup", "N", "Steps that the figures leave out (default: 32)", false,
     SetCount<&Arguments::warmup, 0>},
    {"--steps", "N", "Steps to measure (default: 128)", false, SetCount<&Arguments::steps, 1>},
    {"--workers", "N", "The loader's threads (default: the config's)", false,
     SetCount<&Arguments::workers, 0, 256>},
    {"--plan-only", "", "Only read the batches, with no model", false,
     SwitchOn<&Arguments::plan_only>},
    {"--check", "", "Look for races between streams, and fail if there is one", true,
     SwitchOn<&Arguments::check>},
    {"--trace", "FILE", "Write a timeline of the run, for ui.perfetto.dev", true,
     SetFile<&Arguments::trace>},
    {"--snapshot", "FILE", "Write the history of its memory, for pytorch.org/memory_viz", true,
     SetFile<&Arguments::snapshot>},
    {"--json", "", "Print one JSON object instead of the summary", true,
     SwitchOn<&Arguments::json>},
    {"--help", "", "Print this help", true, SwitchOn<&Arguments::help>},
    {"--version", "", "Print the version", true, SwitchOn<&Arguments::version>},
});

bool Takes(const Command& command, const Flag& flag) {
  return flag.common || std::ranges::count(command.flags, flag.name) > 0;
}

bool IsNumber(std::string_view word) {
  double number = 0;
  return absl::SimpleAtod(word, &number);
}

// Takes the flag at the front of `words`, with its value.
absl::Status TakeFlag(const Command& command, std::span<const std::string_view>& words,
                      Arguments& arguments) {
  const std::string_view word = words.front() == "-h" ? "--help" : words.front();
  words = words.subspan(1);
  const std::string_view name = word.substr(0, word.find('='));
  const auto* const flag = std::ranges::find(kFlags, name, &Flag::name);
  if (flag == kFlags.end() || !Takes(command, *flag)) {
    return absl::InvalidArgumentError(absl::StrCat(command.name, " has no option ", Quote(name)));
  }
  std::string_view value;
  if (name != word) {
    if (flag->value.empty())
      return absl::InvalidArgumentError(absl::StrCat(name, " takes no value"));
    value = word.substr(name.size() + 1);
  } else if (!flag->value.empty()) {
    if (words.empty() || words.front().starts_with("--"))
      return absl::InvalidArgumentError(absl::StrCat(name, " needs a value"));
    value = words.front();
    words = words.subspan(1);
  }
  absl::Status status = flag->set(value, arguments);
  while (flag->value.ends_with("...") && !words.empty() && IsNumber(words.front())) {
    status.Update(flag->set(words.front(), arguments));
    words = words.subspan(1);
  }
  return WithContext(status, name);
}

}  // namespace

absl::StatusOr<Arguments> ParseArguments(const Command& command,
                                         std::span<const std::string_view> words) {
  Arguments arguments;
  std::vector<std::string_view> inputs;
  while (!words.empty() && words.front() != "--") {
    if (words.front().starts_with('-')) {
      TG_RETURN_IF_ERROR(TakeFlag(command, words, arguments));
    } else {
      inputs.push_back(words.front());
      words = words.subspan(1);
    }
  }
  if (!words.empty()) inputs.insert(inputs.end(), words.begin() + 1, words.end());

  if (arguments.help || arguments.version) return arguments;
  if (inputs.empty() || inputs.front().empty()) {
    return absl::InvalidArgumentError(absl::StrCat(command.name, " needs a ", command.input));
  }
  if (inputs.size() > 1) {
    return absl::InvalidArgumentError(absl::StrCat(command.name, " takes one ", command.input,
                                                   ", but ", Quote(inputs[1]), " is a second"));
  }
  arguments.input = inputs.front();
  return arguments;
}

std::string Help(const Command& command) {
  std::string help =
      absl::StrCat("Usage: tidegate ", command.name, " ", command.input, " [OPTIONS]\n\n",
                   command.summary, ".\n\n", command.details, "\n\nOptions:\n");
  for (const Flag& flag : kFlags) {
    if (!Takes(command, flag)) continue;
    absl::StrAppendFormat(&help, "  %-21s%s\n", absl::StrCat(flag.name, " ", flag.value),
                          flag.help);
  }
  return help;
}

}  // namespace tidegate::tools
