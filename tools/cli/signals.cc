#include "tidegate/tools/cli/signals.h"

#include <unistd.h>

#include <exception>
#include <new>
#include <string_view>

namespace tidegate::tools {
namespace {

// It allocates nothing, so it is safe in a signal handler and when memory has run out.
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

}  // namespace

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

void BlockInterrupts() { MaskInterrupts(SIG_BLOCK); }

}  // namespace tidegate::tools
