// The planner's analysis of one pass: which storages each step needs, and how often each storage
// would move. None of this depends on the budget.

#ifndef TIDEGATE_OFFLOAD_INTERNAL_PLAN_PASS_H_
#define TIDEGATE_OFFLOAD_INTERNAL_PLAN_PASS_H_

#include <cstddef>
#include <cstdint>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tidegate/offload/plan.h"

namespace tidegate::internal {

struct Pass {
  struct Storage {
    Bytes footprint;
    bool held = false;
    // Whether the storage is resident under the current plan.
    bool incumbent = false;
    // The storage's loads and write-backs in one pass, if it streams. Zero if no step uses it.
    uint32_t trips = 0;
    size_t first_step = 0;
  };

  // The sizes of the largest step and of the second largest.
  struct Steps {
    Bytes total() const { return first + second; }

    Bytes first;
    Bytes second;
  };

  static absl::StatusOr<Pass> Of(const PlanRequest& request);

  // Measures each step by the footprints of its storages that are not `resident`.
  Steps TwoLargestSteps(const std::vector<bool>& resident) const;

  std::vector<Storage> storages;
  // The storages that are under a lease in each step, each once.
  std::vector<std::vector<uint32_t>> steps;
  // The total footprint of the storages that the order uses. This and the sizes below leave out
  // held storages.
  Bytes used;
  // The total footprint of the storages that only occasional units and units on demand use.
  Bytes occasional;
  // The most that one unit on demand needs of those storages.
  Bytes on_demand;
  // The most that one step needs, including the granules that enclosing leases may waste, and that
  // step's unit.
  Bytes peak;
  UnitId peak_unit{};
};

template <typename Id>
size_t Index(Id id) {
  return static_cast<size_t>(id);
}

// The request's own order, or else each unit in turn that is not on demand.
std::vector<UnitUse> OrderOf(const PlanRequest& request);

absl::Status CheckId(StorageId storage, const PlanRequest& request);
absl::Status CheckId(UnitId unit, const PlanRequest& request);

}  // namespace tidegate::internal

#endif  // TIDEGATE_OFFLOAD_INTERNAL_PLAN_PASS_H_
