#include "tidegate/tools/cli/command_line.h"

#include <algorithm>
#include <cstdint>
#include <functional>
#include <limits>
#include <map>
#include <memory>
#include <string_view>
#include <utility>

#include "CLI/CLI.hpp"
#include "absl/status/status.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "tidegate/base/internal/quote.h"
#include "tidegate/base/status.h"
#include "tidegate/base/version.h"
#include "tidegate/tools/cli/hand_over.h"

namespace tidegate::tools {
namespace {

using internal::Quote;

// CLI11's callbacks report a bad value by throwing. RunCommandLine() turns that into a Status.

constexpr int kMaxCount = 1'000'000;
constexpr int kMaxWorkers = 256;

// CLI11 takes any word for an option's value, so `--trace --json` would write a file of that name.
std::string CheckIsValue(const std::string& word) {
  if (word.starts_with("--")) return absl::StrCat("it needs a value, but ", word, " follows");
  return word.empty() ? "its value is empty" : "";
}

std::string CheckIsNumber(const std::string& word) {
  double number = 0;
  return absl::SimpleAtod(word, &number) ? "" : absl::StrCat(Quote(word), " is not a number");
}

// Always decimal. CLI11's own conversion would read "010" as eight.
template <typename Int>
Int ParseCount(const std::string& option, const std::string& word, Int least, Int most) {
  Int count = 0;
  if (absl::SimpleAtoi(word, &count) && count >= least && count <= most) return count;
  throw CLI::ValidationError(
      option, absl::StrCat(Quote(word), " is not a whole number from ", least, " to ", most));
}

CLI::Option* AddValue(CLI::App& app, const std::string& name, const std::string& value,
                      const std::string& help, const std::function<void(const std::string&)>& set) {
  return app.add_option_function<std::string>(name, set, help)
      ->type_name(value)
      ->check(CheckIsValue)
      ->take_last();
}

CLI::Option* AddText(CLI::App& app, const std::string& name, const std::string& value,
                     const std::string& help, std::string& text) {
  return AddValue(app, name, value, help, [&text](const std::string& word) { text = word; });
}

template <typename Int, typename Target>
void AddCount(CLI::App& app, const std::string& name, const std::string& help, Target& count,
              Int least, Int most = kMaxCount) {
  AddValue(app, name, "N", help, [&count, name, least, most](const std::string& word) {
    count = ParseCount(name, word, least, most);
  });
}

void AddSwitch(CLI::App& app, const std::string& name, const std::string& help, bool& on) {
  app.add_flag(name, on, help)->check([](const std::string& value) -> std::string {
    // CLI11 gives a bare switch the value "true".
    return value == "true" ? "" : "it takes no value";
  });
}

// The one positional argument of a subcommand.
void AddInput(CLI::App& app, const std::string& name, const std::string& help, std::string& path) {
  app.usage(absl::StrCat("Usage: tidegate ", app.get_name(), " ", name, " [OPTIONS]"));
  app.add_option(name, path, help)
      ->option_text(" ")
      ->required()
      ->check(
          [](const std::string& word) -> std::string { return word.empty() ? "it is empty" : ""; });
}

void AddModel(CLI::App& app, std::string& model) {
  AddInput(app, "MODEL",
           "A .safetensors or .gguf file, a .safetensors.index.json, or a folder that holds one",
           model);
}

void AddPasses(CLI::App& app, size_t& passes) {
  AddCount(app, "--passes", "Do it all N times (default: 1)", passes, 1);
}

void AddConfigAndOutput(CLI::App& app, std::string& config, std::string& output) {
  AddInput(app, "CONFIG", "A TOML file: see docs/training.md", config);
  AddText(app, "--output", "DIR", "The folder to write to (required)", output)
      ->option_text("DIR")
      ->required();
}

void AddVersion(CLI::App& app) {
  app.set_version_flag("--version", absl::StrCat("tidegate ", kVersion), "Print the version");
}

void AddCommonOptions(CLI::App& app, CommonArguments& arguments) {
  AddValue(app, "--budget", "SIZE",
           "Device memory to stay within: 96MiB, 1.5GB, 2g or bytes (default: all)",
           [&arguments](const std::string& word) {
             const absl::StatusOr<Bytes> size = Bytes::Parse(word);
             if (!size.ok()) {
               throw CLI::ValidationError("--budget", std::string(size.status().message()));
             }
             arguments.budget = *size;
           });
  AddText(app, "--device", "NAME", "auto, host or cuda:N (default: auto)", arguments.device);
  AddSwitch(app, "--check", "Look for races between streams, and fail if there is one",
            arguments.check);
  AddText(app, "--trace", "FILE", "Write a timeline of the run, for ui.perfetto.dev",
          arguments.timeline);
  AddText(app, "--snapshot", "FILE", "Write the history of its memory, for pytorch.org/memory_viz",
          arguments.snapshot);
  AddSwitch(app, "--json", "Print one JSON object instead of the summary", arguments.json);
  AddVersion(app);
}

void Define(CLI::App& app, StreamArguments& arguments) {
  app.description("Move a checkpoint through a budget, layer by layer, and checksum it");
  app.footer("--json gives each tensor's CRC-32, computed in device memory.");
  AddModel(app, arguments.model);
  AddPasses(app, arguments.passes);
}

void Define(CLI::App& app, PlanArguments& arguments) {
  app.description("Show what would stay on the device in a budget, and what would stream");
  app.footer("Only the model's headers are read, and the budget may be larger than this machine.");
  AddModel(app, arguments.model);
}

void Define(CLI::App& app, ReplayArguments& arguments) {
  app.description("Run an allocation trace through the pool");
  app.footer(
      "A CSV file has the columns id,lower,upper,size[,stream[,used_on]], or those of RMM's log, "
      "Thread,Time,Action,Pointer,Size,Stream. Nothing in a snapshot's pickle is run.");
  AddInput(app, "TRACE", "A CSV file, or a snapshot from torch.cuda.memory._dump_snapshot()",
           arguments.input);
  AddPasses(app, arguments.passes);
  AddSwitch(app, "--verify", "Write and check a pattern in every block, on its streams",
            arguments.verify);
  AddCount(app, "--recorded-device",
           "Which device of a snapshot (default: the one with most blocks)",
           arguments.recorded_device, 0);
  AddText(app, "--save-csv", "FILE", "Also save TRACE as a table of lifetimes", arguments.save_csv);
}

void Define(CLI::App& app, TrainArguments& arguments) {
  app.description("Train a GPT-2 within a budget, with the same bits at every budget");
  app.footer(
      "The folder given by --output gets metrics.jsonl, a checkpoint, and a model that "
      "`transformers` loads. The budget changes only the time. Ctrl-C saves a checkpoint and "
      "stops.");
  AddConfigAndOutput(app, arguments.config, arguments.output);
  AddSwitch(app, "--resume", "Go on from that folder's checkpoint", arguments.resume);
  AddCount<int64_t>(app, "--stop-after", "Save and stop once N steps of the run are done",
                    arguments.stop_after, 0, std::numeric_limits<int64_t>::max());
}

void Define(CLI::App& app, ThroughputArguments& arguments) {
  app.description("Measure the speed of training, resident and within a budget");
  app.footer(
      "It times real steps with everything resident and, given --budget, within that, and throws "
      "the updates away. The folder given by --output must be new or empty, and gets report.json: "
      "see docs/throughput.md.");
  AddConfigAndOutput(app, arguments.config, arguments.output);
  // The list ends at the first word that is not a number, so CONFIG may follow it.
  app.validate_optional_arguments();
  app.add_option_function<std::vector<std::string>>(
         "--batch-sizes",
         [&arguments](const std::vector<std::string>& words) {
           for (const std::string& word : words) {
             arguments.batch_sizes.push_back(ParseCount("--batch-sizes", word, 1, kMaxCount));
           }
         },
         "Rows in a micro-batch (default: the config's)")
      ->type_name("N")
      ->check(CheckIsNumber);
  AddCount(app, "--warmup", "Steps that the figures leave out (default: 32)", arguments.warmup, 0);
  AddCount(app, "--steps", "Steps to measure (default: 128)", arguments.steps, 1);
  AddCount(app, "--workers", "The loader's threads (default: the config's)", arguments.workers, 0,
           kMaxWorkers);
  AddSwitch(app, "--plan-only", "Only read the batches, with no model", arguments.plan_only);
}

// Runs a subcommand with the arguments that have been parsed, and returns its output.
using Action = std::function<absl::StatusOr<std::string>()>;

// If `run` is null the subcommand is only listed in the help, and its action is empty.
template <typename Arguments>
std::pair<std::string, Action> AddSubcommand(CLI::App& parent, const std::string& name,
                                             Subcommand<Arguments> run) {
  CLI::App& app = *parent.add_subcommand(name)->group("COMMANDS");
  const auto arguments = std::make_shared<Arguments>();
  Define(app, *arguments);
  AddCommonOptions(app, *arguments);
  if (run == nullptr) return {name, nullptr};
  return {name, [arguments, run]() -> absl::StatusOr<std::string> {
            TG_ASSIGN_OR_RETURN(const Report report, run(*arguments));
            return arguments->json ? report.ToJson() : report.ToText();
          }};
}

absl::Status BadUsage(std::string_view cause, std::string_view command = "tidegate") {
  return absl::InvalidArgumentError(
      absl::StrCat(cause, cause.ends_with('.') ? "" : ".", " See `", command, " --help`."));
}

bool AsksForHelp(std::string_view word) {
  return word == "help" || word == "--help" || word == "-h";
}

}  // namespace

absl::StatusOr<std::string> RunCommandLine(const Subcommands& subcommands,
                                           std::vector<std::string> words) {
  CLI::App app("Asynchronous device memory: offloading, a pool and training in a budget",
               "tidegate");
  app.set_help_flag("-h,--help", "Print this help");
  app.require_subcommand(1);
  app.get_formatter()->column_width(26);
  app.get_formatter()->right_column_width(74);
  app.get_formatter()->long_option_alignment_ratio(0.25F);

  std::map<std::string, Action> actions;
  if (subcommands.stream) actions.insert(AddSubcommand(app, "stream", subcommands.stream));
  if (subcommands.plan) actions.insert(AddSubcommand(app, "plan", subcommands.plan));
  if (subcommands.replay) actions.insert(AddSubcommand(app, "replay", subcommands.replay));
  actions.insert(AddSubcommand(app, "train", subcommands.train));
  actions.insert(AddSubcommand(app, "throughput", subcommands.throughput));

  // These come after the subcommands, which would otherwise inherit them.
  AddVersion(app);
  app.usage("Usage: tidegate COMMAND [OPTIONS]");
  app.footer(
      "`tidegate COMMAND --help` lists a command's options, such as --budget and --device.\n\n"
      "Exit status: 0 done; 2 bad input or usage; 3 does not fit the budget; 1 anything else.");

  if (words.empty()) return BadUsage("a command is needed, such as stream, plan or replay");
  if (AsksForHelp(words.front())) {
    if (words.size() == 1 || AsksForHelp(words[1])) return app.help();
    // `help COMMAND` means `COMMAND --help`.
    words = {words[1], "--help"};
  }
  const std::string name = words.front();
  if (name == "--version") return app.version() + "\n";
  const auto action = actions.find(name);
  if (action == actions.end()) {
    return BadUsage(absl::StrCat(Quote(name), " is not a command",
                                 name.starts_with('-') ? "; options go after the command" : ""));
  }
  if (!action->second) return HandOver(words);

  try {
    // CLI11 takes the words from the back.
    std::ranges::reverse(words);
    app.parse(words);
  } catch (const CLI::CallForHelp&) {
    return app.help();
  } catch (const CLI::CallForVersion& version) {
    return absl::StrCat(version.what(), "\n");
  } catch (const CLI::ParseError& error) {
    return BadUsage(error.what(), absl::StrCat("tidegate ", name));
  }
  return action->second();
}

}  // namespace tidegate::tools
