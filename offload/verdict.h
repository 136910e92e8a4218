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
  // From 0 to 1.
  double wait_share() const {
    return time > absl::ZeroDuration() ? absl::FDivDuration(waited, time) : 0;
  }

  // One that was cut short counts in part.
  double passes = 0;
  absl::Duration time;
  // The part of it in which compute stood idle for want of a transfer.
  absl::Duration waited;
};

struct Verdict {
  // The last pass that loaded the model afresh, which no budget spares, and the passes since.
  PassTimes first;
  PassTimes steady;
  // The one that would remove the wait. Unset if the wait is negligible, if no budget would, or if
  // there is too little to go on.
  std::optional<Bytes> budget;
  // All of that, for people.
  std::string text;
};

}  // namespace tidegate

#endif  // TIDEGATE_OFFLOAD_VERDICT_H_
