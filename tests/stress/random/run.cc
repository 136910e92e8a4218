// run FIRST_SEED COUNT: runs that many random programs, and stops at the first that fails.

#include <unistd.h>

#include <array>
#include <charconv>
#include <cinttypes>
#include <csignal>
#include <cstdint>
#include <cstdio>
#include <string_view>

#include "absl/strings/numbers.h"
#include "tidegate/tests/stress/random/execute.h"

namespace {

volatile uint64_t running_seed = 0;

// Memory that is given back too early can crash a program before anything reports it.
void NameTheSeed(int signal) {
  constexpr std::string_view kPrefix = "crashed at seed ";
  std::array<char, 64> text{};
  char* end = text.data() + kPrefix.copy(text.data(), kPrefix.size());
  end = std::to_chars(end, &text.back(), uint64_t{running_seed}).ptr;
  *end++ = '\n';
  [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, text.data(), end - text.data());
  std::signal(signal, SIG_DFL);
  std::raise(signal);
}

}  // namespace

int main(int argc, char** argv) {
  uint64_t first = 0;
  uint64_t count = 0;
  if (argc != 3 || !absl::SimpleAtoi(argv[1], &first) || !absl::SimpleAtoi(argv[2], &count) ||
      count == 0) {
    std::fprintf(stderr, "usage: %s FIRST_SEED COUNT, with a count of 1 or more\n", argv[0]);
    return 2;
  }
  for (const int signal : {SIGSEGV, SIGBUS, SIGABRT}) std::signal(signal, NameTheSeed);

  uint64_t steps = 0;
  tidegate::test::Outcome total;
  for (uint64_t seed = first; seed - first < count; ++seed) {
    running_seed = seed;
    const tidegate::test::Program program = tidegate::test::Generate(seed);
    const tidegate::test::Outcome outcome = Execute(program);
    if (!outcome.violation.empty()) {
      // First, because a shrunk program may crash where this one did not.
      std::fprintf(stderr, "seed %" PRIu64 " fails %s\n", seed, outcome.violation.c_str());
      std::fprintf(stderr, "\n%s", Explain(program).c_str());
      return 1;
    }
    steps += program.steps.size();
    total.steps_refused += outcome.steps_refused;
    total.backend_calls += outcome.backend_calls;
    total.bytes_compared += outcome.bytes_compared;
  }
  std::printf("%" PRIu64 " programs: no violation and no leak. %" PRIu64 " steps (%" PRIu64
              " refused), %" PRIu64 " backend calls, %" PRIu64 " bytes compared.\n",
              count, steps, total.steps_refused, total.backend_calls, total.bytes_compared);
  return 0;
}
