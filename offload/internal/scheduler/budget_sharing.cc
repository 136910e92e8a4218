#include "tidegate/offload/internal/scheduler/budget_sharing.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "tidegate/base/internal/quote.h"
#include "tidegate/base/status.h"
#include "tidegate/offload/internal/plan/pass.h"
#include "tidegate/offload/internal/plan/stall_analysis.h"

namespace tidegate::internal {

BudgetSharing::BudgetSharing(Pool pool, DeviceInfo device)
    : pool_(std::move(pool)),
      budget_(pool_.budget()),
      device_(std::move(device)),
      granule_(pool_.granule()) {}

void BudgetSharing::Join(Model& model) { models_.push_back(&model); }

void BudgetSharing::Leave(Model& model) {
  std::erase(models_, &model);
  rebalance_due_ = true;
}

Bytes BudgetSharing::limit() const {
  return RoundDown(std::min(budget_.limit(), device_.memory), granule_);
}

Bytes BudgetSharing::ExternalLive() const {
  Bytes live = pool_.stats().live;
  for (const Model* model : models_) live = Excess(live, model->transfers.pool_bytes());
  return live;
}

void BudgetSharing::ObserveExternal() { Observe(ExternalLive()); }

void BudgetSharing::NoteShortfall(Bytes shortfall) {
  // The request needs all that the models do not have, and the shortfall too.
  Bytes needed = limit() + shortfall;
  for (const Model* model : models_) needed = Excess(needed, model->transfers.pool_bytes());
  Observe(std::min(needed, limit()));
}

void BudgetSharing::Observe(Bytes usage) {
  if (usage == Bytes()) return;
  usage = RoundUp(usage, granule_);
  for (Model* model : models_) {
    if (!model->residency.dormant()) model->external.Observe(usage);
  }
}

absl::Status BudgetSharing::Refresh(Model& model) {
  if (rebalance_due_ || model.residency.dormant() || model.replanner.stale() ||
      budget_.limit() != planned_limit_)
    TG_RETURN_IF_ERROR(Rebalance(model));
  if (model.residency.needs_layout()) model.residency.LayOut();
  return absl::OkStatus();
}

absl::Status BudgetSharing::Rebalance(Model& model) {
  const Bytes external = RoundUp(ExternalLive(), granule_);
  if (const Bytes limit = budget_.limit(); std::exchange(planned_limit_, limit) != limit) {
    for (Model* each : models_) {
      each->external.Reset(external);
      each->replanner.NoteNewConditions();
    }
  }
  model.external.Raise(external);
  TG_ASSIGN_OR_RETURN(const Division division, Divide(model));
  for (size_t index = 0; index < models_.size(); ++index) {
    if (!division.demands[index].dormant)
      TG_RETURN_IF_ERROR(models_[index]->replanner.Adopt(division.shares[index]));
  }
  rebalance_due_ = false;
  return absl::OkStatus();
}

absl::StatusOr<BudgetSharing::Division> BudgetSharing::Divide(Model& model) {
  Division division;
  for (Model* each : models_) {
    if (each == &model) division.own = division.demands.size();
    Demand& demand = division.demands.emplace_back();
    if (each->residency.dormant() && each != &model) {
      demand = {.held = RoundUp(each->residency.held_while_dormant(), granule_), .dormant = true};
      continue;
    }
    TG_ASSIGN_OR_RETURN(demand, each->replanner.demand());
    demand.period = each->activity.period();
    division.external =
        std::max({division.external, RoundUp(each->reserved, granule_), each->external.estimate()});
  }
  division.shares = DivideBudget(Excess(limit(), division.external), division.demands, granule_);
  for (size_t index = 0; index < models_.size(); ++index) {
    if (division.demands[index].dormant) continue;
    // If a model does not fit beside the plain allocations, those will have to give way.
    const Model& each = *models_[index];
    const Bytes least = std::min(each.replanner.smallest_budget(), MostFor(each, division.demands));
    division.shares[index].bytes = std::max(division.shares[index].bytes, least);
  }
  return division;
}

Bytes BudgetSharing::MostFor(const Model& model, const std::vector<Demand>& demands) const {
  Bytes most = Excess(limit(), RoundUp(model.reserved, granule_));
  for (size_t index = 0; index < models_.size(); ++index) {
    if (models_[index] != &model) most = Excess(most, demands[index].held);
  }
  return most;
}

void BudgetSharing::CountLease(Model& model) { model.activity.NoteLease(passes_, models_.size()); }

void BudgetSharing::EndPass(Model& model, bool explicitly) {
  if (!model.activity.mid_pass()) return;
  ++passes_;
  bool alone = true;
  for (Model* each : models_) {
    const double period = each->activity.period();
    if (each == &model) {
      each->activity.EndPass(passes_, explicitly);
    } else if (!each->residency.dormant()) {
      alone = false;
      each->activity.NoteAbsence(passes_);
      if (each->activity.ShouldSleep(passes_)) {
        each->Sleep();
        rebalance_due_ = true;
      }
    }
    rebalance_due_ = rebalance_due_ || (models_.size() > 1 && each->activity.period() != period);
  }

  const Bytes before = std::max(model.external.estimate(), model.reserved);
  if (model.external.EndPass(limit() / 8) &&
      std::max(model.external.estimate(), model.reserved) != before)
    model.replanner.NoteNewConditions();
  model.residency.EndPass(alone ? std::optional(pool_.stats().total_reserved) : std::nullopt);
}

absl::StatusOr<Plan> BudgetSharing::PlanOf(Model& model) {
  TG_RETURN_IF_ERROR(CheckFits(model));
  TG_ASSIGN_OR_RETURN(const Division division, Divide(model));
  const PlanInput input = model.replanner.Describe(division.shares[division.own]);
  TG_ASSIGN_OR_RETURN(Plan plan, MakePlan(input.request));
  std::vector<bool> by_id;
  for (size_t index = 0; index < input.storages.size(); ++index) {
    const size_t id = Index(input.storages[index]->id);
    if (id >= by_id.size()) by_id.resize(id + 1);
    by_id[id] = plan.resident[index];
  }
  plan.resident = std::move(by_id);
  // The planner knows nothing of storages that are sent home, or that give way to others.
  if (plan.moved_per_pass == Bytes()) plan.moved_per_pass = model.residency.reloaded_in_last_pass();
  if (!input.units.empty()) plan.largest_unit = input.units[Index(plan.largest_unit)]->id;
  return plan;
}

absl::StatusOr<Verdict> BudgetSharing::VerdictOn(Model& model, std::optional<Bytes> others) {
  TG_ASSIGN_OR_RETURN(const Division division, Divide(model));
  // A budget is named that leaves room for all that the other models could use, since with less
  // they would take part of what is meant for this one.
  Bytes rest = division.external;
  for (size_t index = 0; index < models_.size(); ++index) {
    const Demand& demand = division.demands[index];
    if (index != division.own) rest += demand.dormant ? demand.held : demand.resident;
  }
  const StallTimer::Totals totals = model.timer.totals();
  return MakeVerdict(model.replanner.Describe(division.shares[division.own]).request, totals.first,
                     totals.steady, others.value_or(rest), device_.memory,
                     model.residency.reloaded());
}

absl::Status BudgetSharing::CheckFits(Model& model, const UnitRecord* unit) {
  TG_ASSIGN_OR_RETURN(const Division division, Divide(model));
  const Bytes most = MostFor(model, division.demands);
  const Bytes for_unit = unit != nullptr ? RoundUp(unit->footprint(), granule_) : Bytes();
  const Bytes needed = std::max(model.replanner.smallest_budget(), for_unit);
  if (needed <= most) return absl::OkStatus();

  if (for_unit <= most) {
    const PlanInput input = model.replanner.Describe({});
    TG_ASSIGN_OR_RETURN(const Plan plan, MakePlan(input.request));
    unit = input.units[Index(plan.largest_unit)];
  }
  Bytes smallest = needed + RoundUp(model.reserved, granule_);
  Bytes held;
  for (const Demand& demand : division.demands) held += demand.held;
  smallest += held - division.demands[division.own].held;
  const std::string cause =
      absl::StrCat("unit ", Quote(unit->name), " needs ", unit->footprint(),
                   held > Bytes() ? absl::StrCat(", and ", held, " is held") : "");
  if (smallest <= device_.memory)
    return BudgetTooSmall(budget_.limit(), smallest, cause, "Raise the budget, or split the unit.");
  return absl::ResourceExhaustedError(absl::StrCat(
      device_.name, ", which has ", device_.memory, ", is too small: ", cause, ". The model needs ",
      smallest, " at least. Split the unit, or use a larger device."));
}

}  // namespace tidegate::internal
