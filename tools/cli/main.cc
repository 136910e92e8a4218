#include "tidegate/tools/cli/main.h"

#include <cerrno>
#include <cstdio>
#include <string>
#include <system_error>

#include "absl/status/status.h"
#include "absl/strings/str_format.h"
#include "tidegate/tools/cli/signals.h"
#include "tidegate/tools/cli/terminal.h"

namespace tidegate::tools {
namespace {

absl::Status Print(const std::string& output) {
  if (std::fwrite(output.data(), 1, output.size(), stdout) == output.size() &&
      std::fflush(stdout) == 0) {
    return absl::OkStatus();
  }
  const int error = errno;
  return absl::UnavailableError("cannot write to standard output: " +
                                std::generic_category().message(error));
}

int ExitStatus(const absl::Status& status) {
  if (status.ok()) return 0;
  if (absl::IsInvalidArgument(status) || absl::IsNotFound(status)) return 2;
  return absl::IsResourceExhausted(status) ? 3 : 1;
}

}  // namespace

int Main(int argc, char** argv, const Subcommands& subcommands) {
  ExitWithStatusNotSignal();
  const absl::StatusOr<std::string> output =
      RunCommandLine(subcommands, {argv + (argc > 0 ? 1 : 0), argv + argc});
  const absl::Status status = output.ok() ? Print(*output) : output.status();
  if (!status.ok()) absl::FPrintF(stderr, "tidegate: %s\n", Printable(status.message()));
  return ExitStatus(status);
}

}  // namespace tidegate::tools
