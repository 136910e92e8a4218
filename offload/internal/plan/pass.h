// What a plan request's order means for each storage and each step, whatever the budget.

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
    bool incumbent = false;
    // How often it moves in a pass if it streams. Zero if no step uses it.
    uint32_t trips = 0;
    size_t first_step = 0;
  };

  struct Steps {
    Bytes total() const { return first + second; }

    Bytes first;
    Bytes second;
  };

  static absl::StatusOr<Pass> Of(const PlanRequest& request);

  // By the bytes that they need and that are not resident.
  Steps TwoLargestSteps(const std::vector<bool>& resident) const;

  std::vector<Storage> storages;
  // The storages that are under a lease in each step, each once.
  std::vector<std::vector<uint32_t>> steps;
  // The sizes below leave out what is held. `peak` is the most that one step needs, with the
  // granules that the leases still open around it may waste.
  Bytes used;
  // What only the occasional units use.
  Bytes occasional;
  Bytes peak;
  UnitId peak_unit{};
};

template <typename Id>
size_t Index(Id id) {
  return static_cast<size_t>(id);
}

// The request's own order, or else each unit in turn.
std::vector<UnitUse> OrderOf(const PlanRequest& request);

absl::Status CheckId(StorageId storage, const PlanRequest& request);
absl::Status CheckId(UnitId unit, const PlanRequest& request);

}  // namespace tidegate::internal

#endif  // TIDEGATE_OFFLOAD_INTERNAL_PLAN_PASS_H_
