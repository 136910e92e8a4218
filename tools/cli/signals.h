// Keeps the promise that the command ends with an exit status, and never by a signal.

#ifndef TIDEGATE_TOOLS_CLI_SIGNALS_H_
#define TIDEGATE_TOOLS_CLI_SIGNALS_H_

#include <array>
#include <csignal>

namespace tidegate::tools {

inline constexpr std::array kInterrupts = {SIGINT, SIGTERM, SIGHUP};

// From now on an interrupt or an uncaught exception prints a message and exits with status 1, and a
// closed pipe is an error from write(). A subcommand with work to save uses DeferInterrupt as well.
void ExitWithStatusNotSignal();

// Holds interrupts back, also across exec(), until the next ExitWithStatusNotSignal().
void BlockInterrupts();

}  // namespace tidegate::tools

#endif  // TIDEGATE_TOOLS_CLI_SIGNALS_H_
