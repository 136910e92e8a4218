// The C interface's planner, which needs no runtime.

#include "tidegate/embed/internal/c_plan.h"

#include <bit>
#include <span>
#include <vector>

#include "absl/strings/str_cat.h"

using namespace tidegate;            // NOLINT(google-build-using-namespace)
using namespace tidegate::internal;  // NOLINT(google-build-using-namespace)

namespace tidegate::internal {

absl::StatusOr<std::vector<UnitUse>> OrderOf(const tg_unit* units, const size_t* steps,
                                             size_t count) {
  TG_ASSIGN_OR_RETURN(const auto given, SpanOf(units, count, "the array of units in the order"));
  std::vector<UnitUse> order;
  for (const tg_unit unit : given)
    order.emplace_back(UnitId{unit}, steps != nullptr ? steps[order.size()] : 1);
  return order;
}

absl::Status WritePlan(const Plan& made, tg_plan* plan, uint8_t* resident, size_t count) {
  TG_ASSIGN_OR_RETURN(const auto flags, SpanOf(resident, count, "the array for residency"));
  for (size_t i = 0; i < count; ++i)
    flags[i] = i < made.resident.size() && made.resident[i] ? 1 : 0;
  return WriteStruct(
      tg_plan{0, made.resident_bytes.count(), made.streaming_area.count(), made.prefetch_depth,
              made.moved_per_pass.count(), made.smallest_budget.count(),
              made.overlap_budget.count(), made.resident_budget.count()},
      plan, "tg_plan");
}

}  // namespace tidegate::internal

namespace {

absl::StatusOr<PlanRequest> RequestOf(const tg_plan_request& given) {
  PlanRequest request = {.budget = LimitOf(given.budget)};
  if (given.granule != 0) request.granule = Bytes(given.granule);
  if (!std::has_single_bit(request.granule.count()) || request.granule > 1_GiB)
    return absl::InvalidArgumentError("the granule must be a power of two, up to 1 GiB");
  TG_ASSIGN_OR_RETURN(const auto sizes,
                      SpanOf(given.sizes, given.storage_count, "the array of sizes"));
  request.storages = std::vector<Bytes>(sizes.begin(), sizes.end());
  TG_ASSIGN_OR_RETURN(const auto units,
                      SpanOf(given.units, given.unit_count, "the array of units"));
  for (const tg_plan_unit& unit : units) {
    Unit& added = request.units.emplace_back(Unit{absl::StrCat("number ", request.units.size())});
    TG_ASSIGN_OR_RETURN(added.reads,
                        IdsOf<StorageId>(unit.reads, unit.read_count, "an array of storages"));
    TG_ASSIGN_OR_RETURN(added.writes,
                        IdsOf<StorageId>(unit.writes, unit.write_count, "an array of storages"));
  }
  TG_ASSIGN_OR_RETURN(request.order, OrderOf(given.order, given.steps, given.order_count));
  TG_ASSIGN_OR_RETURN(request.held,
                      IdsOf<UnitId>(given.held, given.held_count, "the array of held units"));
  return request;
}

}  // namespace

tg_status tg_make_plan(const tg_plan_request* request, tg_plan* plan, uint8_t* resident,
                       size_t count) {
  return Guard([=]() -> absl::Status {
    TG_RETURN_IF_ERROR(NotNull(request, "tg_plan_request"));
    TG_ASSIGN_OR_RETURN(const tg_plan_request given, ReadStruct(request, "tg_plan_request"));
    TG_ASSIGN_OR_RETURN(const PlanRequest wanted, RequestOf(given));
    TG_ASSIGN_OR_RETURN(const Plan made, MakePlan(wanted));
    return WritePlan(made, plan, resident, count);
  });
}
