// Gives each model in a budget its share, and has it plan for that.
//
// The shares follow the budget's limit, what plain allocations take, and how busy each model is. A
// model that has not run for a while is put to sleep: it becomes dormant, and keeps only what it
// holds. Thread-compatible.

#ifndef TIDEGATE_OFFLOAD_INTERNAL_SCHEDULER_BUDGET_SHARING_H_
#define TIDEGATE_OFFLOAD_INTERNAL_SCHEDULER_BUDGET_SHARING_H_

#include <cstdint>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tidegate/device/backend.h"
#include "tidegate/memory/pool.h"
#include "tidegate/offload/internal/plan/shares.h"
#include "tidegate/offload/internal/scheduler/model.h"
#include "tidegate/offload/verdict.h"

namespace tidegate::internal {

class BudgetSharing {
 public:
  BudgetSharing(Pool pool, DeviceInfo device);

  void Join(Model& model);
  void Leave(Model& model);

  // Call it before each lease or hint. It wakes the model, and replans whatever is stale.
  absl::Status Refresh(Model& model);
  // Call it for each lease that has opened.
  void CountLease(Model& model);
  void EndPass(Model& model, bool explicitly);
  // The model's needs have changed in a way that the others should see.
  void NoteChange() { rebalance_due_ = true; }
  // Samples what plain allocations take.
  void ObserveExternal();
  // A plain allocation lacks this much room.
  void NoteShortfall(Bytes shortfall);
  Bytes ExternalLive() const;

  // The plan that the model has or, if it is dormant, would get. Storages and units go by their
  // ids.
  absl::StatusOr<Plan> PlanOf(Model& model);
  absl::StatusOr<Verdict> VerdictOn(Model& model, std::optional<Bytes> others);
  // An error if the budget is too small for the model, or for that unit of it.
  absl::Status CheckFits(Model& model, const UnitRecord* unit = nullptr);
  bool CanEverFit(const UnitRecord& unit) const { return unit.footprint() <= limit(); }

  // Counts a hint as a sign of life.
  void CountHint(Model& model) const { model.activity.NoteHint(passes_); }

  const std::vector<Model*>& models() const { return models_; }

 private:
  struct Division {
    // Both are by position in `models_`.
    std::vector<Demand> demands;
    std::vector<Share> shares;
    // What is left for plain allocations.
    Bytes external;
    // The position of the model that asked.
    size_t own = 0;
  };

  // `model` counts as active, even if it is dormant.
  absl::StatusOr<Division> Divide(Model& model);
  absl::Status Rebalance(Model& model);
  Bytes limit() const;
  // The most that the model's plan may ever use.
  Bytes MostFor(const Model& model, const std::vector<Demand>& demands) const;
  void Observe(Bytes usage);

  const Pool pool_;
  const Budget budget_;
  const DeviceInfo device_;
  const Bytes granule_;

  std::vector<Model*> models_;
  // The passes that all models have ended: the clock of their `activity`.
  uint64_t passes_ = 0;
  Bytes planned_limit_;
  bool rebalance_due_ = false;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_OFFLOAD_INTERNAL_SCHEDULER_BUDGET_SHARING_H_
