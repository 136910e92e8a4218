// libFuzzer's entry points for every parser. libFuzzer ignores flags that begin with two dashes.
//
//   fuzzer --write-seeds=FOLDER     starts a corpus in FOLDER/NAME for each, and prints the names
//   fuzzer --parser=NAME CORPUS     fuzzes one

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <string>
#include <string_view>

#include "absl/strings/strip.h"
#include "tidegate/tests/stress/fuzz/parsers.h"

namespace {

using tidegate::test::Parser;
using tidegate::test::Parsers;

const Parser* chosen = nullptr;

void WriteSeeds(const std::filesystem::path& folder) {
  for (const Parser& parser : Parsers()) {
    std::filesystem::create_directories(folder / parser.name);
    for (size_t i = 0; i < parser.seeds.size(); ++i) {
      std::ofstream(folder / parser.name / ("seed-" + std::to_string(i))) << parser.seeds[i];
    }
    std::cout << parser.name << "\n";
  }
}

}  // namespace

// NOLINTBEGIN(concurrency-mt-unsafe, readability-non-const-parameter): libFuzzer's own interface.
extern "C" int LLVMFuzzerInitialize(int* argc, char*** argv) {
  std::string_view flag = *argc > 1 ? (*argv)[1] : "";
  if (absl::ConsumePrefix(&flag, "--write-seeds=")) {
    WriteSeeds(flag);
    std::exit(0);
  }
  for (const Parser& parser : Parsers()) {
    if (flag == "--parser=" + std::string(parser.name)) chosen = &parser;
  }
  if (chosen != nullptr) return 0;
  std::cerr << "Begin with --write-seeds=FOLDER, or with --parser= and a name that it prints.\n";
  std::exit(2);
}
// NOLINTEND(concurrency-mt-unsafe, readability-non-const-parameter)

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  chosen->Accepts({reinterpret_cast<const char*>(data), size});
  return 0;
}
