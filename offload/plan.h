// The offload planner: from sizes, an order of use and a budget to what stays and what streams.
//
// It is a pure function, so a plan can be made and printed with no device. It first sets aside room
// for the two largest streamed steps, so that one loads while the other computes. Of the rest it
// keeps resident what would move most often, and spreads what streams evenly over the pass. It
// prefers a few large transfers to many small ones.

#ifndef TIDEGATE_OFFLOAD_PLAN_H_
#define TIDEGATE_OFFLOAD_PLAN_H_

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tidegate/base/bytes.h"

namespace tidegate {

// A storage is bytes that move as one; tied weights share one. A unit is the storages that some
// work needs at once. Both are numbered from 0, in the order in which they were added. After a
// removal, numbers may be skipped.
enum class StorageId : uint32_t {};
enum class UnitId : uint32_t {};

struct Unit {
  std::string name;
  std::vector<StorageId> reads;
  // The storages that the unit's work may also change, such as buffers and gradients.
  std::vector<StorageId> writes;
  // False for a unit that only loads or saves the weights. Its leases are left out of the verdict.
  bool computes = true;
  // True if the data decides whether the unit is used, as a router does for an expert. It is then
  // in no guessed or learned order, and is loaded only for a lease or a hint. The streaming area
  // keeps room for it, and caches the most used of such units in whatever it has to spare.
  bool on_demand = false;
};

// One step of a pass.
struct UnitUse {
  // NOLINTNEXTLINE(google-explicit-constructor): most orders are plain lists of units.
  UnitUse(UnitId unit, size_t steps = 1) : unit(unit), steps(steps) {}

  friend bool operator==(const UnitUse&, const UnitUse&) = default;

  UnitId unit;
  // For how many steps the unit's lease stays open, including this one. It is above 1 for a module
  // whose lease encloses those of other modules.
  size_t steps;
};

struct PlanRequest {
  // By StorageId.
  std::vector<Bytes> storages;
  // By UnitId.
  std::vector<Unit> units;
  // One pass, which repeats. Empty means each unit in turn, except those on demand.
  std::vector<UnitUse> order;
  // Units that stay resident whatever the order.
  std::vector<UnitId> held;
  Bytes budget = Bytes::Unlimited();
  // The device's unit of mapping, a power of two.
  Bytes granule = 2_MiB;
  // Units that are in use now and then, outside the order. None is kept resident, but they count in
  // `resident_budget`, and in `moved_per_pass` if the budget is less than that.
  std::vector<UnitId> occasional;
  // By StorageId: whether each storage is resident now. Among equally good plans, the planner
  // prefers one that keeps these resident.
  std::vector<bool> incumbent;
  // Other models use the same memory between passes, so only what is held can be resident.
  bool time_shared = false;
};

struct Plan {
  // By StorageId.
  std::vector<bool> resident;
  // The size of the resident storages. This and the sizes below count each storage's Footprint().
  Bytes resident_bytes;
  // The rest of the budget, through which the other storages pass. Zero if all are resident.
  Bytes streaming_area;
  // The part of the streaming area that loading ahead leaves free for units on demand.
  Bytes demand_area;
  // At least this many streamed steps are loaded ahead of the one in use. With 0, compute waits.
  size_t prefetch_depth = 0;
  // An upper bound on the bytes that are loaded and written back in each pass after the first.
  Bytes moved_per_pass;

  // The least budget that works. With less, the plan keeps only held storages resident.
  Bytes smallest_budget;
  // The unit whose step determines `smallest_budget`.
  UnitId largest_unit{};
  // The least budget at which loads always overlap compute, and the least at which nothing moves.
  Bytes overlap_budget;
  Bytes resident_budget;
};

// The device memory that a storage takes: whole pages, so that a disk can reach it directly.
Bytes Footprint(Bytes size, Bytes granule);

// Fails only for an unknown id, a granule that is not a power of two, or storages of more than 1
// PiB in all. A budget that is too small is not an error: compare it with `smallest_budget`.
absl::StatusOr<Plan> MakePlan(const PlanRequest& request);

// Makes the kResourceExhausted error for a budget that is too small: "budget 64 MiB is too small:
// CAUSE. The smallest budget that works is 72 MiB (75497472 bytes)." and then `advice`, if any.
absl::Status BudgetTooSmall(Bytes budget, Bytes smallest, std::string_view cause,
                            std::string_view advice = {});

}  // namespace tidegate

#endif  // TIDEGATE_OFFLOAD_PLAN_H_
