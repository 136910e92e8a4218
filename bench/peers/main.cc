// Tidegate's pool beside PyTorch's and RMM's. scripts/peers.sh builds the folder that it runs from.

#include <algorithm>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "tidegate/bench/peers/must.h"
#include "tidegate/bench/peers/rows.h"

namespace tidegate::peers {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kUsage =
    R"(Usage: ./dev bench-peers [OPTIONS] [TRACE...]
       ./dev bench-peers --plot JSON FOLDER

Gives the same work to Tidegate and to PyTorch's caching allocator, both through the calls that
PyTorch makes for a tensor; and to the pool's C++ interface and RMM's pool. Each TRACE is a file
that `tidegate replay` reads, or a folder of .csv files, and joins those in bench/traces.

  --rows=ROW,...    Run only these rows
  --rounds=N        How many turns each allocator gets at each time (5)
  --stand-in        Use the stand-in driver even if there is a GPU
  --keep-processes  Give each allocator one process for all its turns, as on a GPU
  --json            Print the figures as JSON, from which --plot draws two SVG files

Rows:
)";

struct Options {
  std::vector<std::string> rows;
  int rounds = 5;
  TrialRunner::Options runner;
  bool json = false;
  bool help = false;
  std::vector<fs::path> traces;
};

Options Parse(const std::vector<std::string_view>& arguments) {
  Options options;
  for (std::string_view argument : arguments) {
    if (absl::ConsumePrefix(&argument, "--rows=")) {
      for (const std::string_view row : absl::StrSplit(argument, ',')) {
        if (std::ranges::count(Experiments(), row, &Experiment::name) == 0)
          Die(absl::StrCat("there is no row \"", row, "\". --help lists them"));
        options.rows.emplace_back(row);
      }
    } else if (absl::ConsumePrefix(&argument, "--rounds=")) {
      if (!absl::SimpleAtoi(argument, &options.rounds) || options.rounds < 1)
        Die(absl::StrCat("--rounds needs a whole number from 1 up, not \"", argument, "\""));
    } else if (argument == "--stand-in") {
      options.runner.stand_in = true;
    } else if (argument == "--keep-processes") {
      options.runner.keep_processes = true;
    } else if (argument == "--json") {
      options.json = true;
    } else if (argument == "--help" || argument == "-h") {
      options.help = true;
    } else if (argument.starts_with('-')) {
      Die(absl::StrCat("there is no option \"", argument, "\". --help lists them"));
    } else {
      options.traces.emplace_back(argument);
    }
  }
  return options;
}

void AddTraces(const fs::path& path, std::vector<NamedTrace>& traces) {
  std::vector<fs::path> files;
  if (std::error_code error; fs::is_directory(path, error)) {
    for (const fs::path& file : fs::directory_iterator(path, error)) {
      if (file.extension() == ".csv") files.push_back(file);
    }
    if (error) Die(absl::StrCat(path.string(), ": ", error.message()));
    if (files.empty()) Die(absl::StrCat(path.string(), " has no .csv file"));
    std::ranges::sort(files);
  } else {
    files.push_back(path);
  }
  for (const fs::path& file : files) {
    traces.push_back({file.stem(), Must(tools::ReadAllocations(file))});
    if (traces.back().trace.peak_live == Bytes()) Die(file.string() + " allocates nothing");
  }
}

// What follows `key` and a colon on the first line that starts with it.
std::string Field(const fs::path& path, std::string_view key) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    if (line.starts_with(key))
      return std::string(absl::StripAsciiWhitespace(line.substr(line.find(':') + 1)));
  }
  return "unknown";
}

void Run(const Options& options) {
  const fs::path home = fs::read_symlink("/proc/self/exe").parent_path();
  Benchmark benchmark = {TrialRunner(home, options.runner), {}, options.rounds};
  AddTraces(home / "traces", benchmark.traces);
  for (const fs::path& path : options.traces) AddTraces(path, benchmark.traces);

  Report report = {.gpu = benchmark.runner.gpu(),
                   .processor = absl::StrCat(Field("/proc/cpuinfo", "model name"), ", ",
                                             std::thread::hardware_concurrency(), " cores"),
                   .versions = absl::StrCat("PyTorch ", Field(home / "versions", "torch"), ", RMM ",
                                            Field(home / "versions", "librmm-cu13")),
                   .rounds = options.rounds,
                   .ratios = {{"Tidegate/PyTorch", kTidegate.name, kPyTorch.name},
                              {"Pool/RMM", kCppPool.name, kRmm.name}}};
  for (const AllocatorSpec& spec : benchmark.runner.Specs()) report.allocators.push_back(spec.name);
  for (const Experiment& experiment : Experiments()) {
    if (!options.rows.empty() && std::ranges::count(options.rows, experiment.name) == 0) continue;
    absl::FPrintF(stderr, "peers: running %s\n", experiment.name);
    experiment.run(benchmark, report);
  }
  absl::PrintF("%s", options.json ? AsJson(report) : AsText(report));
}

}  // namespace
}  // namespace tidegate::peers

int main(int argc, char** argv) {
  namespace peers = tidegate::peers;
  const peers::Options options = peers::Parse({argv + 1, argv + argc});
  if (options.help) {
    absl::PrintF("%s", peers::kUsage);
    for (const peers::Experiment& experiment : peers::Experiments()) {
      absl::PrintF("  %-16s%s\n", experiment.name, experiment.summary);
    }
  } else {
    peers::Run(options);
  }
  if (std::fflush(stdout) != 0 || std::ferror(stdout) != 0) peers::Die("cannot write the report");
}
