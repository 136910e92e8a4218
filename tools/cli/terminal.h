// What the command shows on standard error. For the main thread only.

#ifndef TIDEGATE_TOOLS_CLI_TERMINAL_H_
#define TIDEGATE_TOOLS_CLI_TERMINAL_H_

#include <string>
#include <string_view>

#include "absl/time/time.h"
#include "tidegate/base/internal/printable.h"

namespace tidegate::tools {

using internal::Printable;

// Draws nothing unless standard error is a terminal, and clears its line when it is destroyed.
class ProgressBar {
 public:
  explicit ProgressBar(std::string_view label);
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar();

  // `done` goes from 0 to 1, and `note` follows the bar. It draws at most ten times a second.
  void Update(double done, std::string_view note = "");

 private:
  const std::string label_;
  const bool enabled_;
  absl::Duration next_draw_;
  size_t drawn_ = 0;
};

}  // namespace tidegate::tools

#endif  // TIDEGATE_TOOLS_CLI_TERMINAL_H_
