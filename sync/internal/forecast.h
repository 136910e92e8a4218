// Predicts when a stream's awaited event will complete.
//
// The last few waits span a window. The poller sleeps until the window opens, polls closely inside
// it, and backs off once it has passed. Steady work gives a narrow window, and so a prompt release
// for few polls. Thread-compatible.

#ifndef TIDEGATE_SYNC_INTERNAL_FORECAST_H_
#define TIDEGATE_SYNC_INTERNAL_FORECAST_H_

#include <algorithm>
#include <array>
#include <cstddef>

#include "absl/time/time.h"

namespace tidegate::internal {

// The pause that lets many releases share one event.
inline constexpr absl::Duration kBatchingPause = absl::Microseconds(100);
// No predicted pause is longer, which bounds the cost of a wrong prediction.
inline constexpr absl::Duration kLongestPause = absl::Microseconds(1600);

// Returns how long to sleep when all that is known is that something is `overdue` by so much.
absl::Duration BackoffAfter(absl::Duration overdue);

class Forecast {
 public:
  // Notes how long a wait took.
  void Add(absl::Duration wait);
  // Returns how long to sleep before the next poll, in a wait that has lasted for `waited`.
  absl::Duration PauseAfter(absl::Duration waited) const;
  // The longest of the last few waits.
  absl::Duration longest() const { return std::ranges::max(waits_); }

 private:
  std::array<absl::Duration, 8> waits_;  // A ring buffer.
  size_t added_ = 0;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_SYNC_INTERNAL_FORECAST_H_
