// The start of both executables: picks a subcommand, and turns what happens into an exit status.

#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <exception>
#include <new>
#include <span>
#include <string>
#include <string_view>
#include <system_error>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "tidegate/base/internal/quote.h"
#include "tidegate/base/status.h"
#include "tidegate/tools/command.h"
#include "tidegate/tools/hand_over.h"
#include "tidegate/tools/recorded_run.h"
#include "tidegate/tools/terminal.h"

namespace tidegate::tools {
namespace {

using internal::Quote;

constexpr std::array kInterrupts = {SIGINT, SIGTERM, SIGHUP};

// Safe in a signal handler and without memory. A subcommand with work to save defers signals.
[[noreturn]] void Quit(std::string_view message, std::string_view detail = "") {
  const std::string_view new_line = isatty(STDERR_FILENO) == 1 ? "\n" : "";
  for (const std::string_view part :
       std::to_array<std::string_view>({new_line, "tidegate: ", message, detail, "\n"})) {
    if (write(STDERR_FILENO, part.data(), part.size()) < 0) break;
  }
  _exit(1);
}

[[noreturn]] void OnTerminate() {
  try {
    if (const std::exception_ptr error = std::current_exception()) std::rethrow_exception(error);
  } catch (const std::bad_alloc&) {
    Quit("the process is out of memory");
  } catch (const std::exception& error) {
    Quit("cannot go on: ", error.what());
  }
  Quit("cannot go on");
}

// `how` is SIG_BLOCK or SIG_UNBLOCK.
void MaskInterrupts(int how) {
  sigset_t signals;
  sigemptyset(&signals);
  for (const int signal : kInterrupts) sigaddset(&signals, signal);
  pthread_sigmask(how, &signals, nullptr);
}

void ExitWithStatusNotSignal() {
  std::set_terminate(OnTerminate);
  // These two become errors from write().
  for (const int signal : {SIGPIPE, SIGXFSZ}) std::signal(signal, SIG_IGN);
  for (const int signal : kInterrupts) {
    // What the parent ignores, as nohup does, stays ignored.
    if (std::signal(signal, [](int) { Quit("interrupted"); }) == SIG_IGN)
      std::signal(signal, SIG_IGN);
  }
  MaskInterrupts(SIG_UNBLOCK);
}

std::string Overview() {
  std::string help = "Usage: tidegate COMMAND [OPTIONS]\n\nCommands:\n";
  for (const Command* command : Commands()) {
    absl::StrAppendFormat(&help, "  %-20s%s\n", absl::StrCat(command->name, " ", command->input),
                          command->summary);
  }
  return help +
         "\n`tidegate COMMAND --help` lists a command's options, such as --budget and --device.\n"
         "`tidegate --version` prints the version.\n\n"
         "Exit status: 0 done; 2 bad input or usage; 3 does not fit the budget; 1 anything else.\n";
}

absl::Status BadUsage(std::string_view cause, std::string_view help_command = "tidegate") {
  return absl::InvalidArgumentError(
      absl::StrCat(cause, cause.ends_with('.') ? "" : ".", " See `", help_command, " --help`."));
}

// Returns what goes to standard output.
absl::StatusOr<std::string> Dispatch(std::span<const std::string_view> words) {
  if (words.empty()) return BadUsage("a command is needed, such as stream, plan or replay");
  const auto asks_for_help = [](std::string_view word) {
    return word == "--help" || word == "-h" || word == "help";
  };
  const std::span<const std::string_view> all_words = words;
  const bool help = asks_for_help(words.front());
  if (help && words.size() > 1) words = words.subspan(1);
  const std::string_view name = words.front();
  if (asks_for_help(name)) return Overview();
  if (name == "--version") return absl::StrCat("tidegate ", kVersion, "\n");
  for (const Command* command : Commands()) {
    if (command->name != name) continue;
    if (command->run == nullptr) {
      // Until the other executable has handlers of its own, a signal would kill it.
      MaskInterrupts(SIG_BLOCK);
      return HandOver(*command, all_words);
    }
    if (help) return Help(*command);
    const absl::StatusOr<Arguments> arguments = ParseArguments(*command, words.subspan(1));
    if (!arguments.ok())
      return BadUsage(arguments.status().message(), absl::StrCat("tidegate ", name));
    if (arguments->help) return Help(*command);
    if (arguments->version) return absl::StrCat("tidegate ", kVersion, "\n");
    TG_ASSIGN_OR_RETURN(const Report report, RunAndRecord(*command, *arguments));
    return arguments->json ? report.ToJson() : report.ToText();
  }
  return BadUsage(absl::StrCat(Quote(name), " is not a command",
                               name.starts_with('-') ? "; options go after the command" : ""));
}

absl::Status Run(std::span<const std::string_view> words) {
  TG_ASSIGN_OR_RETURN(const std::string output, Dispatch(words));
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
}  // namespace tidegate::tools

int main(int argc, char** argv) {
  namespace tools = tidegate::tools;
  tools::ExitWithStatusNotSignal();
  const absl::Status status =
      tools::Run(std::vector<std::string_view>(argv + (argc > 0 ? 1 : 0), argv + argc));
  if (!status.ok()) absl::FPrintF(stderr, "tidegate: %s\n", tools::Printable(status.message()));
  return tools::ExitStatus(status);
}
