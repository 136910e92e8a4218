#include "tidegate/tools/cli/terminal.h"

#include <unistd.h>

#include <algorithm>
#include <cstdio>

#include "absl/strings/str_format.h"
#include "tidegate/base/clock.h"

namespace tidegate::tools {

ProgressBar::ProgressBar(std::string_view label)
    : label_(label), enabled_(isatty(STDERR_FILENO) == 1) {}

ProgressBar::~ProgressBar() {
  if (drawn_ > 0) absl::FPrintF(stderr, "\r%s\r", std::string(drawn_, ' '));
}

void ProgressBar::Update(double done, std::string_view note) {
  if (!enabled_ || Clock::Monotonic().Now() < next_draw_) return;
  next_draw_ = Clock::Monotonic().Now() + absl::Milliseconds(100);
  constexpr int kWidth = 30;
  done = std::clamp(done, 0.0, 1.0);
  const std::string line =
      absl::StrFormat("%s [%-*s] %3.0f%% %s", label_, kWidth,
                      std::string(static_cast<size_t>(done * kWidth), '#'), done * 100, note);
  drawn_ = std::max(drawn_, line.size());
  absl::FPrintF(stderr, "\r%-*s", drawn_, line);
}

}  // namespace tidegate::tools
