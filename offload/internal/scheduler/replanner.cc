#include "tidegate/offload/internal/scheduler/replanner.h"

#include <algorithm>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "tidegate/base/status.h"

namespace tidegate::internal {
namespace {

// A unit outside the order counts as occasional for this many passes after its last lease.
constexpr uint64_t kOccasionalPasses = 256;

}  // namespace

void Replanner::DeclareOrder(PassOrder order, std::optional<size_t> passes) {
  declared_ = std::move(order);
  declared_passes_ = passes;
  order_restarts_ = true;
  NoteNewConditions();
}

void Replanner::NoteUnitAdded(const UnitRecord& unit) {
  if (unit.on_demand) {
    // The plan changes only if it has to leave more room.
    stale_ = stale_ || unit.footprint() > largest_on_demand_ || !residency_.streams();
    largest_on_demand_ = std::max(largest_on_demand_, unit.footprint());
    demand_.reset();
    return;
  }
  const bool guessed = !order_declared() && learner_.order().empty();
  if (!guessed && prefetcher_.order().size() > 0) return;
  ++edits_;
  demand_.reset();
}

void Replanner::NoteUnitRemoved(UnitId unit) {
  if (prefetcher_.order().Contains(unit)) ++edits_;
  demand_.reset();
}

void Replanner::NoteNewConditions(bool reloads) {
  stale_ = new_conditions_ = true;
  reloads_ = reloads_ || reloads;
  demand_.reset();
}

std::optional<uint64_t> Replanner::NoteOpen(const UnitRecord& unit) {
  ++leases_since_plan_;
  if (order_declared() || unit.on_demand) return std::nullopt;
  return learner_.NoteOpen(unit.id);
}

void Replanner::NoteClose(std::optional<uint64_t> lease) {
  if (lease) learner_.NoteClose(*lease);
}

void Replanner::EndPass() {
  const bool guessed = learner_.order().empty();
  if (order_declared() || !learner_.EndPass()) return;
  // When a later order is learned, the loads that follow are part of how this program runs.
  new_conditions_ = new_conditions_ || guessed;
  stale_ = order_restarts_ = true;
  demand_.reset();
}

void Replanner::RestartVerdict() {
  timer_.Restart();
  residency_.NewEpoch();
}

std::vector<PassOrder> Replanner::CurrentOrder() const {
  std::vector<PassOrder> order =
      order_declared() ? std::vector<PassOrder>{declared_} : learner_.order();
  for (PassOrder& pass : order)
    std::erase_if(pass,
                  [this](const UnitUse& use) { return table_.FindOrNull(use.unit) == nullptr; });
  std::erase_if(order, [](const PassOrder& pass) { return pass.empty(); });
  if (order.empty()) {
    PassOrder& guess = order.emplace_back();
    for (const UnitRecord* unit : table_.Units()) {
      if (!unit->on_demand) guess.emplace_back(unit->id);
    }
  }
  return order;
}

PlanInput Replanner::Describe(Share share) const {
  PlanInput input = {
      .request = {.budget = share.bytes, .granule = granule_, .time_shared = share.overcommitted},
      .storages = table_.Storages(),
      .units = table_.Units()};
  PlanRequest& request = input.request;
  absl::flat_hash_map<StorageId, StorageId> storage_index;
  for (const StorageRecord* storage : input.storages) {
    storage_index[storage->id] = static_cast<StorageId>(request.storages.size());
    request.storages.push_back(storage->skew + storage->size);
    request.incumbent.push_back(storage->resident && storage->device.exists());
  }
  absl::flat_hash_map<UnitId, UnitId> unit_index;
  for (const UnitRecord* record : input.units) {
    const auto index = unit_index[record->id] = static_cast<UnitId>(request.units.size());
    Unit& unit = request.units.emplace_back();
    unit.on_demand = record->on_demand;
    for (const UnitRecord::Member& member : record->members)
      (member.written ? unit.writes : unit.reads).push_back(storage_index[member.storage->id]);
    if (record->held) request.held.push_back(index);
    // The planner leaves out those that are in the order too.
    if (record->computes && record->last_pass &&
        activity_.passes() - *record->last_pass <= kOccasionalPasses)
      request.occasional.push_back(index);
  }
  for (const PassOrder& pass : CurrentOrder()) {
    for (const UnitUse& use : pass) request.order.emplace_back(unit_index[use.unit], use.steps);
  }
  return input;
}

absl::StatusOr<Demand> Replanner::demand() {
  if (demand_) return *demand_;
  // With no budget at all, only what is held is resident.
  TG_ASSIGN_OR_RETURN(const Plan plan, MakePlan(Describe({}).request));
  smallest_budget_ = plan.smallest_budget;
  return demand_.emplace(Demand{.held = RoundUp(plan.resident_bytes, granule_),
                                .overlap = plan.overlap_budget,
                                .resident = plan.resident_budget});
}

absl::Status Replanner::Adopt(Share share) {
  if (!stale() && !residency_.dormant() && share == share_) return absl::OkStatus();
  const PlanInput input = Describe(share);
  TG_ASSIGN_OR_RETURN(const Plan plan, MakePlan(input.request));

  if (std::vector<PassOrder> order = CurrentOrder(); order_restarts_ || order != order_) {
    order_ = std::move(order);
    prefetcher_.SetOrder(AccessOrder(order_, declared_passes_), order_declared());
    if (order_restarts_) {
      residency_.ForgiveWastedPrefetches();
      timer_.EndPass();
    }
  }
  // A share that has grown under a running model is a new condition too, once nothing streams.
  const bool now_fits = !residency_.dormant() && share.bytes > share_.bytes &&
                        residency_.streams() && plan.moved_per_pass == Bytes();
  const bool changed = residency_.Apply(plan, input.storages, share.bytes);
  prefetcher_.Rewind();
  if (reloads_ || now_fits || (changed && new_conditions_)) RestartVerdict();

  share_ = share;
  stale_ = order_restarts_ = new_conditions_ = reloads_ = false;
  edits_ = leases_since_plan_ = 0;
  return absl::OkStatus();
}

}  // namespace tidegate::internal
