// Makes a verdict from measurements. Like the planner, these are pure functions.

#ifndef TIDEGATE_OFFLOAD_INTERNAL_PLAN_STALL_ANALYSIS_H_
#define TIDEGATE_OFFLOAD_INTERNAL_PLAN_STALL_ANALYSIS_H_

#include "absl/status/statusor.h"
#include "tidegate/base/bytes.h"
#include "tidegate/offload/plan.h"
#include "tidegate/offload/verdict.h"

namespace tidegate::internal {

// The least budget, from the request's on, at which loads overlap compute and a pass moves no more
// than `hidden`. It is at most the budget at which nothing moves.
absl::StatusOr<Bytes> BudgetToHide(PlanRequest request, Bytes hidden);

// The times are of passes under the plan for `request`. `others` is the part of the user's budget
// that is not the plan's.
absl::StatusOr<Verdict> MakeVerdict(const PlanRequest& request, const PassTimes& first,
                                    const PassTimes& steady, Bytes others, Bytes device_memory);

}  // namespace tidegate::internal

#endif  // TIDEGATE_OFFLOAD_INTERNAL_PLAN_STALL_ANALYSIS_H_
