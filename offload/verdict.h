// Whether compute waited for transfers, and what budget would remove that wait.
// Offloader::verdict() gives one.

#ifndef TIDEGATE_OFFLOAD_VERDICT_H_
#define TIDEGATE_OFFLOAD_VERDICT_H_

#include <optional>
#include <string>

#include "absl/time/time.h"
#include "tidegate/base/bytes.h"

namespace tidegate {

// A pass lasts from its first lease to the end of the work under its last.
struct PassTimes {
  // The fraction of the time in which compute waited, from 0 to 1.
  double wait_share() const {
    return time > absl::ZeroDuration() ? absl::FDivDuration(waited, time) : 0;
  }

  // The number of passes measured. A pass that was cut short counts as a fraction.
  double passes = 0;
  absl::Duration time;
  // The part of `time` in which compute stood idle, waiting for a transfer.
  absl::Duration waited;
};

struct Verdict {
  // `first` is the latest pass that had to load the model from scratch, as it would under any
  // budget. `steady` is the total of the passes since.
  PassTimes first;
  PassTimes steady;
  // The budget that would remove the wait. Unset if the wait is negligible, if no budget would
  // remove it, or if too few passes were measured.
  std::optional<Bytes> budget;
  // The verdict in words, for display.
  std::string text;
};

}  // namespace tidegate

#endif  // TIDEGATE_OFFLOAD_VERDICT_H_
