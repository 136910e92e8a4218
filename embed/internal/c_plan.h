// Conversions that the C interface's planner and offloader share.

#ifndef TIDEGATE_EMBED_INTERNAL_C_PLAN_H_
#define TIDEGATE_EMBED_INTERNAL_C_PLAN_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tidegate/embed/internal/boundary.h"
#include "tidegate/offload/plan.h"

namespace tidegate::internal {

template <typename Id>
absl::StatusOr<std::vector<Id>> IdsOf(const uint32_t* numbers, size_t count, const char* name) {
  TG_ASSIGN_OR_RETURN(const auto given, SpanOf(numbers, count, name));
  std::vector<Id> ids(count);
  std::ranges::transform(given, ids.begin(), [](uint32_t number) { return Id{number}; });
  return ids;
}

absl::StatusOr<std::vector<UnitUse>> OrderOf(const tg_unit* units, const size_t* steps,
                                             size_t count);

// Also sets the first `count` flags of `resident`, by storage.
absl::Status WritePlan(const Plan& made, tg_plan* plan, uint8_t* resident, size_t count);

}  // namespace tidegate::internal

#endif  // TIDEGATE_EMBED_INTERNAL_C_PLAN_H_
