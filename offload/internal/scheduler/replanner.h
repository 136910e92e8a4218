// Keeps one model's plan up to date with its storages, its order of use and its share of the
// budget.
//
// The order is the declared one, or else the learned one, or else a guess: the units as they were
// added. Only a declared order has units on demand. Thread-compatible.

#ifndef TIDEGATE_OFFLOAD_INTERNAL_SCHEDULER_REPLANNER_H_
#define TIDEGATE_OFFLOAD_INTERNAL_SCHEDULER_REPLANNER_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tidegate/offload/internal/plan/shares.h"
#include "tidegate/offload/internal/scheduler/activity.h"
#include "tidegate/offload/internal/scheduler/order_learner.h"
#include "tidegate/offload/internal/scheduler/prefetcher.h"
#include "tidegate/offload/internal/scheduler/residency.h"
#include "tidegate/offload/internal/scheduler/storage_table.h"
#include "tidegate/offload/internal/timing/stall_timer.h"
#include "tidegate/offload/plan.h"

namespace tidegate::internal {

// A model as the pure planner takes it. The request numbers storages and units densely, by their
// positions in the two lists, which are valid while the mutex is held.
struct PlanInput {
  PlanRequest request;
  std::vector<StorageRecord*> storages;
  std::vector<UnitRecord*> units;
};

class Replanner {
 public:
  Replanner(const StorageTable& table, const Activity& activity, Residency& residency,
            Prefetcher& prefetcher, StallTimer& timer, Bytes granule)
      : table_(table),
        activity_(activity),
        residency_(residency),
        prefetcher_(prefetcher),
        timer_(timer),
        granule_(granule) {}

  // --- What can make the plan stale

  // An empty order withdraws the declaration.
  void DeclareOrder(PassOrder order, std::optional<size_t> passes);
  bool order_declared() const { return !declared_.empty(); }
  void NoteUnitAdded(const UnitRecord& unit);
  void NoteUnitRemoved(UnitId unit);
  // The user has changed the conditions, as by a hold or a new budget. If the next plan has other
  // residents, or `reloads` anyway, the verdict starts again.
  void NoteNewConditions(bool reloads = false);

  // These tell the learner of leases. The first returns what to give to the second.
  std::optional<uint64_t> NoteOpen(const UnitRecord& unit);
  void NoteClose(std::optional<uint64_t> lease);
  void EndPass();

  // Added and removed units are taken up once that costs little for each of them, or each lease
  // since. Until then the new ones are loaded on demand.
  bool stale() const {
    const size_t steps = prefetcher_.order().size();
    return stale_ || (edits_ > 0 && (4 * edits_) + leases_since_plan_ >= steps);
  }

  // --- Planning

  // What the model could use as it is now. Its `period` and `dormant` are not set.
  absl::StatusOr<Demand> demand();
  // The least budget that works. REQUIRES: demand() has been called since the last change.
  Bytes smallest_budget() const { return smallest_budget_; }
  PlanInput Describe(Share share) const;
  // Plans for the share and puts the plan into effect, unless that has been done already.
  absl::Status Adopt(Share share);
  // The next pass loads the model afresh, so those before it no longer say anything.
  void RestartVerdict();

 private:
  std::vector<PassOrder> CurrentOrder() const;

  const StorageTable& table_;
  const Activity& activity_;
  Residency& residency_;
  Prefetcher& prefetcher_;
  StallTimer& timer_;
  const Bytes granule_;

  PassOrder declared_;
  std::optional<size_t> declared_passes_;
  OrderLearner learner_;

  // What has happened since the last plan.
  bool stale_ = true;
  bool order_restarts_ = true;
  bool new_conditions_ = true;
  bool reloads_ = true;
  size_t edits_ = 0;
  size_t leases_since_plan_ = 0;

  std::optional<Demand> demand_;
  Bytes smallest_budget_;
  // The footprint of the largest unit on demand so far.
  Bytes largest_on_demand_;
  // What the last plan was for.
  Share share_;
  std::vector<PassOrder> order_;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_OFFLOAD_INTERNAL_SCHEDULER_REPLANNER_H_
