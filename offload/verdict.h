// Whether compute waited for transfers, and what budget would remove that wait.
//
// Like the planner these are pure functions. Offloader::verdict() gives them its measurements.

#ifndef TIDEGATE_OFFLOAD_VERDICT_H_
#define TIDEGATE_OFFLOAD_VERDICT_H_

#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "tidegate/base/bytes.h"
#include "tidegate/offload/plan.h"

namespace tidegate {

// A pass lasts from its first lease to the end of the work under its last.
struct PassTimes {
  // From 0 to 1.
  double wait_share() const;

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

// The least budget, from the request's on, at which loads overlap compute and a pass moves no more
// than `hidden`. It is at most the budget at which nothing moves.
absl::StatusOr<Bytes> BudgetToHide(PlanRequest request, Bytes hidden);

// The times are of passes under the plan for `request`. `others` is the part of the user's budget
// that is not the plan's.
absl::StatusOr<Verdict> MakeVerdict(const PlanRequest& request, const PassTimes& first,
                                    const PassTimes& steady, Bytes others, Bytes device_memory);

}  // namespace tidegate

#endif  // TIDEGATE_OFFLOAD_VERDICT_H_
