#include "tidegate/sync/internal/forecast.h"

#include <algorithm>
#include <cstdint>
#include <span>

namespace tidegate::internal {
namespace {

// Linux lets a timer fire this late, so the window opens at least so much earlier.
constexpr absl::Duration kTimerSlack = absl::Microseconds(50);
constexpr absl::Duration kShortestPause = absl::Microseconds(10);

// A wait may spend one poll for each kTimePerPoll of its length, and at least kFewestPolls. They
// are spread over the window.
constexpr absl::Duration kTimePerPoll = absl::Microseconds(300);
constexpr int64_t kFewestPolls = 8;

}  // namespace

absl::Duration BackoffAfter(absl::Duration overdue) {
  return std::clamp(overdue / 4, kBatchingPause, kLongestPause);
}

void Forecast::Add(absl::Duration wait) { waits_[added_++ % waits_.size()] = wait; }

absl::Duration Forecast::PauseAfter(absl::Duration waited) const {
  if (added_ == 0) return BackoffAfter(waited);
  const auto [shortest, longest] =
      std::ranges::minmax(std::span(waits_).first(std::min(added_, waits_.size())));
  const absl::Duration margin = kTimerSlack + (longest - shortest) / 8;
  const absl::Duration opens = shortest - margin - kTimerSlack;
  const absl::Duration closes = longest + margin;
  if (waited >= closes) return BackoffAfter(waited - closes);
  const absl::Duration step = (closes - opens) / std::max(kFewestPolls, longest / kTimePerPoll);
  return std::clamp(std::max(opens - waited, step), kShortestPause, kLongestPause);
}

}  // namespace tidegate::internal
