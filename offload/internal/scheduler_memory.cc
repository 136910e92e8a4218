// Adopting a plan, loading ahead of the itinerary, and eviction.

#include <algorithm>
#include <chrono>

#include "tidegate/base/internal/blocking.h"
#include "tidegate/offload/internal/plan/pass.h"
#include "tidegate/offload/internal/scheduler.h"

namespace tidegate::internal {
namespace {

Bytes Excess(Bytes amount, Bytes allowed) { return amount - std::min(amount, allowed); }

}  // namespace

Bytes Scheduler::OthersLive() const { return Excess(pool_.stats().live, residence_.on_device()); }

absl::StatusOr<Plan> Scheduler::PlanWithin(Bytes limit, Bytes others) {
  limit = RoundDown(std::min(limit, device_.memory), device_.granule);
  const Bytes most = RoundDown(Excess(limit, reserved_), device_.granule);
  request_.budget = std::min(most, RoundDown(Excess(limit, others), device_.granule));
  TG_ASSIGN_OR_RETURN(Plan plan, MakePlan(request_));
  if (request_.budget >= plan.smallest_budget || request_.budget == most) return plan;
  // The others will have to give way.
  request_.budget = std::min(most, plan.smallest_budget);
  return MakePlan(request_);
}

absl::Status Scheduler::Refresh() {
  const Bytes limit = budget_.limit();
  bool stale = order_changed_ || needs_layout_ || limit != planned_limit_;
  if (stale)
    others_peak_ = needs_layout_ || limit != planned_limit_
                       ? Bytes()
                       : std::max(others_peak_, planned_others_);
  others_peak_ = std::max(others_peak_, OthersLive());
  if (!stale && !itinerary_.between_passes()) return absl::OkStatus();

  // A new plan can load everything again, so it is not made to gain a little.
  const Bytes others = RoundUp(std::exchange(others_peak_, Bytes()), device_.granule);
  stale = stale || others > std::max(planned_others_, reserved_) ||
          others + limit / 8 < planned_others_;
  if (!stale) return absl::OkStatus();
  TG_ASSIGN_OR_RETURN(const Plan plan, PlanWithin(limit, others));
  planned_limit_ = limit;
  planned_others_ = others;
  streams_ = plan.moved_per_pass > Bytes();
  area_ = Excess(request_.budget, plan.resident_bytes);

  WantNothing();
  if (std::exchange(order_changed_, false)) {
    itinerary_.Reset(OrderOf(request_), units_.size(), passes_);
    meter_.EndPass();
  }
  wanted_from_ = fetched_to_ = wanted_to_ = itinerary_.next();
  in_area_ = {};
  for (Storage& storage : storages_) {
    const bool resident = plan.resident[Index(storage.id)];
    if (std::exchange(storage.resident, resident) != resident) needs_layout_ = true;
    if (storage.has_memory() && !resident) in_area_ += storage.footprint;
    Relist(storage);
  }
  if (std::exchange(needs_layout_, false)) {
    meter_.Restart();
    LayOut(request_.budget >= plan.smallest_budget);
  }
  return absl::OkStatus();
}

// Resident storages go side by side, and leave the streaming area in one piece. Scattered through
// it, they would make the pool unmap and map again in every pass. All of this is only for speed.
void Scheduler::LayOut(bool fits) {
  if (!fits) return;
  absl::Status ignored;
  if (streams_) Evict(Bytes::Unlimited(), Reach::kResident, ignored);
  // Held ones apart, since a device that cannot map gives back only whole pieces.
  for (const bool held : {true, false}) {
    std::vector<Storage*> missing;
    Bytes size = streams_ && !held ? Excess(area_, in_area_) : Bytes();
    for (Storage& storage : storages_) {
      if (!storage.resident || storage.held != held || storage.has_memory() ||
          storage.size == Bytes())
        continue;
      missing.push_back(&storage);
      size += storage.footprint;
    }
    residence_.Consolidate(size);
    for (Storage* storage : missing) {
      if (!residence_.Allocate(*storage, /*may_wait=*/false).ok()) return;
    }
  }
}

void Scheduler::Want(UnitId unit, int change) {
  for (const Member& member : units_[Index(unit)]) {
    member.storage->wanted += change;
    Relist(*member.storage);
  }
}

void Scheduler::CatchUp() {
  const uint64_t next = itinerary_.next();
  for (; wanted_from_ < std::min(next, wanted_to_); ++wanted_from_)
    Want(itinerary_.UnitAt(wanted_from_), -1);
  wanted_from_ = next;
  fetched_to_ = std::max(fetched_to_, next);
  wanted_to_ = std::max(wanted_to_, next);
}

void Scheduler::WantNothing() {
  while (wanted_to_ > wanted_from_) Want(itinerary_.UnitAt(--wanted_to_), -1);
  fetched_to_ = wanted_from_;
}

bool Scheduler::Withdraw(UnitId announced) {
  if (std::erase(announced_, announced) == 0) return false;
  Want(announced, -1);
  return true;
}

absl::Status Scheduler::Prefetch(UnitId unit) {
  TG_RETURN_IF_ERROR(CheckId(unit, request_));
  TG_RETURN_IF_ERROR(Refresh());
  if (std::ranges::count(announced_, unit) == 0) {
    announced_.push_back(unit);
    Want(unit, 1);
  }
  const absl::Status fetched = Fetch(unit, Urgency::kAnnounced);
  TG_RETURN_IF_ERROR(residence_.SealLoads());
  return absl::IsResourceExhausted(fetched) ? absl::OkStatus() : fetched;
}

absl::Status Scheduler::EndPass() {
  while (!announced_.empty()) Withdraw(announced_.back());
  itinerary_.SkipToNextPass();
  meter_.EndPass();
  CatchUp();
  if (!order_declared_) {
    if (std::optional<std::vector<UnitUse>> order = itinerary_.Learn(request_.order.empty())) {
      request_.order = *std::move(order);
      order_changed_ = true;
    }
  }
  if (!order_changed_ && !needs_layout_) FetchAhead();
  return absl::OkStatus();
}

void Scheduler::FetchAhead() {
  // An error waits until a lease needs the storage, and meets it again.
  if (CallbackScope::active()) return;
  const bool announced_fit = std::ranges::all_of(
      announced_, [this](UnitId unit) { return Fetch(unit, Urgency::kExpected).ok(); });
  for (; announced_fit && !led_by_caller_ && fetched_to_ < itinerary_.horizon(); ++fetched_to_) {
    const UnitId unit = itinerary_.UnitAt(fetched_to_);
    if (fetched_to_ == wanted_to_) {
      Want(unit, 1);
      ++wanted_to_;
    }
    if (!Fetch(unit, Urgency::kExpected).ok() || !residence_.SealLoads().ok()) break;
  }
  residence_.SealLoads().IgnoreError();
}

absl::Status Scheduler::Fetch(UnitId unit, Urgency urgency) {
  for (const Member& member : units_[Index(unit)]) {
    Storage& storage = *member.storage;
    if (!storage.has_memory()) TG_RETURN_IF_ERROR(GiveMemory(storage, urgency));
    if (storage.on_device || !storage.at_home) continue;
    if (urgency == Urgency::kNeeded) ++misses_;
    TG_RETURN_IF_ERROR(residence_.Load(storage));
  }
  return absl::OkStatus();
}

absl::Status Scheduler::GiveMemory(Storage& storage, Urgency urgency) {
  const bool needed = urgency == Urgency::kNeeded;
  const Reach reach = urgency == Urgency::kExpected ? Reach::kIdle : Reach::kPrefetched;
  absl::Status trouble;
  if (!storage.resident) {
    Evict(Excess(in_area_ + storage.footprint, area_), reach, trouble);
    // With no message it allocates nothing: most steps end their prefetching here.
    if (!needed && in_area_ + storage.footprint > area_) return absl::ResourceExhaustedError("");
  }
  while (true) {
    const absl::Status status = residence_.Allocate(storage, /*may_wait=*/needed);
    if (status.ok()) break;
    if (!absl::IsResourceExhausted(status) ||
        Evict(storage.footprint, needed ? Reach::kResident : Reach::kIdle, trouble) == Bytes()) {
      return trouble.ok() ? status : trouble;
    }
  }
  if (!storage.resident) in_area_ += storage.footprint;
  return absl::OkStatus();
}

Bytes Scheduler::Evict(Bytes wanted, Reach reach, absl::Status& trouble) {
  Bytes freed;
  const auto take = [&](Storage& storage) {
    if (!storage.has_memory() || !storage.leases.empty() || storage.held) return;
    const absl::Status dropped = Drop(storage);
    if (dropped.ok()) freed += storage.footprint;
    trouble.Update(dropped);
  };
  for (auto next = idle_.begin(); next != idle_.end() && freed < wanted;) take(**next++);
  if (reach == Reach::kIdle || freed >= wanted) return freed;

  // The step that is furthest ahead gives way first.
  while (freed < wanted && wanted_to_ > wanted_from_) {
    const UnitId unit = itinerary_.UnitAt(--wanted_to_);
    Want(unit, -1);
    for (const Member& member : units_[Index(unit)]) {
      if (member.storage->idle()) take(*member.storage);
    }
  }
  fetched_to_ = wanted_from_;
  if (reach == Reach::kPrefetched) return freed;

  for (const bool resident : {false, true}) {
    for (size_t tries = storages_.size(); tries > 0 && freed < wanted; --tries) {
      Storage& storage = storages_[next_victim_++ % storages_.size()];
      if (storage.resident == resident) take(storage);
    }
  }
  return freed;
}

Bytes Scheduler::EvictForOthers(Bytes wanted) {
  // The thread that has the lock may be queueing for memory behind this one.
  const std::unique_lock lock(mu_, std::chrono::seconds(1));
  // Its own allocations choose what to evict themselves.
  if (!lock || depth_ > 0) return {};
  others_peak_ = std::max(others_peak_, OthersLive() + wanted);
  absl::Status trouble;
  return Evict(wanted, Reach::kResident, trouble);
}

absl::Status Scheduler::Drop(Storage& storage) {
  if (!storage.has_memory()) return absl::OkStatus();
  TG_RETURN_IF_ERROR(residence_.Drop(storage));
  if (!storage.resident) in_area_ -= storage.footprint;
  Relist(storage);
  return absl::OkStatus();
}

void Scheduler::Relist(Storage& storage) {
  const bool idle = storage.idle();
  if (std::exchange(storage.listed_idle, idle) == idle) return;
  std::list<Storage*>& to = idle ? idle_ : busy_;
  to.splice(to.end(), idle ? busy_ : idle_, storage.node);
}

}  // namespace tidegate::internal
