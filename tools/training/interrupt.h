// Lets a subcommand finish its step and save its work after Ctrl-C, SIGTERM or SIGHUP.
//
// While one exists the first such signal is only noted, and a second Ctrl-C ends the process as it
// otherwise would. There may be one at a time.

#ifndef TIDEGATE_TOOLS_TRAINING_INTERRUPT_H_
#define TIDEGATE_TOOLS_TRAINING_INTERRUPT_H_

namespace tidegate::tools {

class DeferInterrupt {
 public:
  DeferInterrupt();
  DeferInterrupt(const DeferInterrupt&) = delete;
  DeferInterrupt& operator=(const DeferInterrupt&) = delete;
  ~DeferInterrupt();

  static bool requested();
};

}  // namespace tidegate::tools

#endif  // TIDEGATE_TOOLS_TRAINING_INTERRUPT_H_
