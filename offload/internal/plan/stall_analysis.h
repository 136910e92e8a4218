// Makes a verdict from measurements. Like the planner, these are pure functions.

#ifndef TIDEGATE_OFFLOAD_INTERNAL_PLAN_STALL_ANALYSIS_H_
#define TIDEGATE_OFFLOAD_INTERNAL_PLAN_STALL_ANALYSIS_H_

#include "absl/status/statusor.h"
#include "tidegate/base/bytes.h"
#include "tidegate/offload/plan.h"
#include "tidegate/offload/verdict.h"

namespace tidegate::internal {

// Returns the least budget, no lower than the request's, at which loads overlap compute and a pass
// moves at most `hidden` bytes. The result is at most the budget at which nothing moves.
absl::StatusOr<Bytes> BudgetToHide(PlanRequest request, Bytes hidden);

// `first` and `steady` were measured under the plan for `request`. `others` is the part of the
// user's budget that the plan may not use. `reloaded` is what was loaded more than once meanwhile.
absl::StatusOr<Verdict> MakeVerdict(const PlanRequest& request, const PassTimes& first,
                                    const PassTimes& steady, Bytes others, Bytes device_memory,
                                    Bytes reloaded = {});

}  // namespace tidegate::internal

#endif  // TIDEGATE_OFFLOAD_INTERNAL_PLAN_STALL_ANALYSIS_H_
