// The scheduler's life, the model that it is given, and the contents of storages.

#include "tidegate/offload/internal/scheduler.h"

#include <algorithm>
#include <map>
#include <thread>

#include "absl/strings/str_cat.h"
#include "tidegate/base/internal/blocking.h"
#include "tidegate/base/internal/leak.h"
#include "tidegate/base/internal/quote.h"
#include "tidegate/offload/internal/plan/pass.h"
#include "tidegate/offload/internal/plan/stall_analysis.h"

namespace tidegate::internal {
namespace {

// Tells a checker for how long the caller's memory is a home. Otherwise it would take the end of
// another loan of those bytes, such as an upload's, for the end of the memory.
void DeclareLoan(Backend& backend, Bytes size, std::string label, Home& home) {
  if (!backend.wants_annotations()) return;
  backend.Annotate({Annotation::What::kBorrow, home.memory, size, std::nullopt, label});
  auto end = [&backend, size, label = std::move(label),
              owner = std::move(home.owner)](const void* memory) {
    backend.Annotate({Annotation::What::kRelease, memory, size, std::nullopt, label});
  };
  home.owner = std::shared_ptr<const void>(home.memory, std::move(end));
}

DeviceInfo WithGranule(DeviceInfo info, Bytes granule) {
  info.granule = granule;
  return info;
}

}  // namespace

absl::StatusOr<std::shared_ptr<Scheduler>> Scheduler::Create(Runtime& runtime,
                                                             const OffloadOptions& options) {
  Pool pool = runtime.pool();
  TG_ASSIGN_OR_RETURN(std::shared_ptr<HomeAllocator> homes,
                      HomeAllocator::Create(runtime, options));
  if (options.budget) {
    const Budget budget(*options.budget, *runtime.sync().options().clock);
    TG_ASSIGN_OR_RETURN(
        pool, Pool::Create(runtime.shared_sync(), budget, runtime.device(), options.pool));
  }
  TG_ASSIGN_OR_RETURN(const Stream in, runtime.NewStream("load"));
  const absl::StatusOr<Stream> out = runtime.NewStream("write back");
  if (!out.ok()) {
    runtime.sync().Retire(in).IgnoreError();
    return out.status();
  }
  std::shared_ptr<Scheduler> scheduler(
      std::make_unique<Scheduler>(runtime, std::move(pool), std::move(homes), options, in, *out)
          .release(),
      [](Scheduler* last) { Destroy(std::unique_ptr<Scheduler>(last)); });
  scheduler->evictor_ =
      scheduler->budget_.AddEvictor(std::bind_front(&Scheduler::EvictForOthers, scheduler.get()));
  return scheduler;
}

Scheduler::Scheduler(Runtime& runtime, Pool pool, std::shared_ptr<HomeAllocator> homes,
                     const OffloadOptions& options, const Stream& in, const Stream& out)
    : sync_(runtime.shared_sync()),
      pool_(std::move(pool)),
      budget_(pool_.budget()),
      device_(WithGranule(runtime.device_info(), pool_.granule())),
      reserved_(options.reserved),
      request_{.granule = device_.granule},
      meter_(*sync_),
      residence_(runtime, pool_, std::move(homes), options, in, out) {}

void Scheduler::Destroy(std::unique_ptr<Scheduler> scheduler) {
  if (!scheduler->process_.valid()) {
    Leak(std::move(scheduler));
    return;
  }
  // A callback's captures may hold the last lease, and a callback may not wait.
  if (CallbackScope::active()) {
    std::thread(Destroy, std::move(scheduler)).detach();
    return;
  }
  const absl::Status closed = scheduler->Close();
  if (closed.ok()) return;
  scheduler->sync_->options().warn(
      absl::StrCat("an offloader's memory is leaked: ", closed.message()));
  Leak(std::move(scheduler));
}

absl::Status Scheduler::Close() {
  budget_.RemoveEvictor(evictor_);
  const auto warn_unless_ok = [this](const absl::Status& status) {
    if (!status.ok()) sync_->options().warn(status.message());
  };
  Fence on_homes;
  for (Storage& storage : storages_) {
    if (storage.home.callers && storage.home.writable) warn_unless_ok(residence_.Store(storage));
    storage.on_device = false;
    TG_RETURN_IF_ERROR(residence_.Drop(storage));
    on_homes.Add({storage.stored, storage.loaded});
  }
  TG_RETURN_IF_ERROR(sync_->HostWait(on_homes, sync_->options().shutdown_timeout));
  for (Storage& storage : storages_) {
    if (storage.home.callers) warn_unless_ok(residence_.AwaitStore(storage));
  }
  return absl::OkStatus();
}

absl::StatusOr<StorageId> Scheduler::AddStorage(std::string name, Bytes size, Home home) {
  if (size > 1024 * 1024_GiB) {
    return absl::InvalidArgumentError(
        absl::StrCat("storage ", Quote(name), " is over the limit of 1 PiB"));
  }
  Storage& storage = storages_.emplace_back();
  storage.id = static_cast<StorageId>(request_.storages.size());
  storage.name = std::move(name);
  storage.size = size;
  storage.footprint = Footprint(size, device_.granule);
  storage.at_home = home.exists();
  if (home.callers && home.memory != nullptr)
    DeclareLoan(sync_->backend(), size, storage.name, home);
  storage.home = std::move(home);
  storage.node = busy_.insert(busy_.end(), &storage);
  request_.storages.push_back(size);
  return storage.id;
}

absl::StatusOr<UnitId> Scheduler::AddUnit(Unit unit) {
  std::map<StorageId, bool> written;
  for (const StorageId id : unit.reads) written[id] = false;
  for (const StorageId id : unit.writes) written[id] = true;
  Members members;
  for (const auto& [id, is_written] : written) {
    TG_RETURN_IF_ERROR(WithContext(CheckId(id, request_), absl::StrCat("unit ", Quote(unit.name))));
    if (Storage& storage = storages_[Index(id)]; storage.size > Bytes())
      members.push_back({&storage, is_written});
  }
  units_.push_back(std::move(members));
  request_.units.push_back(std::move(unit));
  order_changed_ = order_changed_ || request_.order.empty();
  return static_cast<UnitId>(units_.size() - 1);
}

absl::Status Scheduler::SetOrder(std::vector<UnitUse> order, std::optional<size_t> passes) {
  for (const UnitUse& use : order) TG_RETURN_IF_ERROR(CheckId(use.unit, request_));
  order_declared_ = !order.empty();
  request_.order = std::move(order);
  passes_ = passes;
  order_changed_ = true;
  return absl::OkStatus();
}

absl::Status Scheduler::Hold(std::string_view unit_name) {
  const size_t before = request_.held.size();
  for (uint32_t unit = 0; unit < units_.size(); ++unit) {
    if (request_.units[unit].name == unit_name) request_.held.push_back(UnitId{unit});
  }
  if (request_.held.size() == before) {
    return absl::NotFoundError(absl::StrCat("there is no unit named ", Quote(unit_name)));
  }
  if (const absl::StatusOr<Plan> plan = CheckedPlan(); !plan.ok()) {
    request_.held.resize(before);
    return WithContext(plan.status(), absl::StrCat("cannot hold ", Quote(unit_name)));
  }
  for (const UnitId unit : std::span(request_.held).subspan(before)) {
    for (const Member& member : units_[Index(unit)]) member.storage->held = true;
  }
  needs_layout_ = true;
  return absl::OkStatus();
}

absl::StatusOr<Plan> Scheduler::CheckedPlan() {
  TG_ASSIGN_OR_RETURN(Plan plan, PlanWithin(budget_.limit(), planned_others_));
  if (request_.budget < plan.smallest_budget) return TooSmall(plan, plan.largest_unit);
  return plan;
}

absl::Status Scheduler::TooSmall(const Plan& plan, UnitId unit) const {
  Bytes needed;
  for (const Member& member : units_[Index(unit)]) needed += member.storage->footprint;
  const Bytes smallest = std::max(plan.smallest_budget, RoundUp(needed, device_.granule)) +
                         RoundUp(reserved_, device_.granule);
  const Bytes limit = budget_.limit();
  return absl::ResourceExhaustedError(absl::StrCat(
      limit <= device_.memory ? absl::StrCat("budget ", limit)
                              : absl::StrCat(device_.name, ", which has ", device_.memory, ","),
      " is too small: unit ", Quote(request_.units[Index(unit)].name), " needs ", needed,
      ". The smallest budget that works is ", smallest, " (", smallest.count(),
      " bytes). Raise the budget, or split the unit."));
}

absl::Status Scheduler::Storage::CheckWritable() const {
  if (!read_only) return absl::OkStatus();
  return absl::FailedPreconditionError(
      absl::StrCat(Quote(name), " is mapped from a file, and can be changed only at that address"));
}

absl::StatusOr<Scheduler::Storage*> Scheduler::FindUnleased(StorageId id,
                                                            std::optional<size_t> size) {
  TG_RETURN_IF_ERROR(CheckId(id, request_));
  Storage& storage = storages_[Index(id)];
  if (size && *size != storage.size.count()) {
    return absl::InvalidArgumentError(
        absl::StrCat(Quote(storage.name), " has ", storage.size.count(), " bytes, not ", *size));
  }
  if (!storage.leases.empty()) {
    return absl::FailedPreconditionError(
        absl::StrCat(Quote(storage.name), " is leased. Close the lease first."));
  }
  if (CallbackScope::active()) {
    return absl::FailedPreconditionError("a callback or evictor may not wait for a storage");
  }
  return &storage;
}

absl::Status Scheduler::Read(StorageId id, std::span<std::byte> to) {
  TG_ASSIGN_OR_RETURN(Storage* const storage, FindUnleased(id, to.size()));
  if (to.empty()) return absl::OkStatus();
  TG_RETURN_IF_ERROR(storage->CheckContents());
  return residence_.Read(*storage, to);
}

absl::Status Scheduler::Write(StorageId id, std::span<const std::byte> from) {
  TG_ASSIGN_OR_RETURN(Storage* const storage, FindUnleased(id, from.size()));
  TG_RETURN_IF_ERROR(storage->CheckWritable());
  return from.empty() ? absl::OkStatus() : residence_.Write(*storage, from);
}

absl::Status Scheduler::Discard(StorageId id) {
  TG_RETURN_IF_ERROR(CheckId(id, request_));
  Storage& storage = storages_[Index(id)];
  storage.Forget();
  return storage.idle() ? Drop(storage) : absl::OkStatus();
}

absl::Status Scheduler::FlushOne(StorageId id) {
  TG_ASSIGN_OR_RETURN(Storage* const storage, FindUnleased(id, std::nullopt));
  TG_RETURN_IF_ERROR(residence_.Store(*storage));
  // The work at home waits for this, but compute is idle only if the device has none left.
  const bool idle = meter_.in_pass() && !sync_->IsComplete(storage->stored) &&
                    sync_->Query(last_work_).value_or(false);
  const StallTimer::Wait wait = idle ? meter_.BeginWait(std::nullopt) : nullptr;
  TG_RETURN_IF_ERROR(residence_.AwaitStore(*storage));
  if (idle) meter_.EndWait(std::nullopt, wait);
  return sync_->HostWait(storage->loaded);
}

absl::Status Scheduler::Reload(StorageId id) {
  TG_ASSIGN_OR_RETURN(Storage* const storage, FindUnleased(id, std::nullopt));
  if (!storage->home.callers) {
    return absl::FailedPreconditionError(
        absl::StrCat("the home of ", Quote(storage->name), " is not the caller's memory"));
  }
  storage->Forget();
  storage->at_home = true;
  fetched_to_ = wanted_from_;
  return absl::OkStatus();
}

absl::Status Scheduler::Flush() {
  absl::Status status;
  for (Storage& storage : storages_) {
    // What is only being read can go home all the same.
    const bool changing = std::ranges::any_of(storage.leases, &OpenLease::writes);
    status.Update(changing ? FindUnleased(storage.id, std::nullopt).status()
                           : residence_.Store(storage));
  }
  for (Storage& storage : storages_) status.Update(residence_.AwaitStore(storage));
  return status;
}

absl::Status Scheduler::Park() {
  for (const Storage& storage : storages_)
    TG_RETURN_IF_ERROR(FindUnleased(storage.id, std::nullopt).status());
  TG_RETURN_IF_ERROR(Flush());
  needs_layout_ = true;
  Fence uses;
  for (Storage& storage : storages_) {
    uses.Add(storage.uses());
    TG_RETURN_IF_ERROR(Drop(storage));
    uses.Add(storage.stored);
  }
  TG_RETURN_IF_ERROR(sync_->HostWait(uses));
  TG_RETURN_IF_ERROR(residence_.AwaitLoadStream());
  return pool_.Trim().status();
}

absl::StatusOr<OffloadStats> Scheduler::Stats() {
  OffloadStats stats = residence_.stats();
  stats.misses = misses_;
  const MemoryStats memory = pool_.stats();
  stats.reserved = memory.reserved;
  stats.peak_reserved = memory.peak_reserved;
  return stats;
}

absl::StatusOr<Verdict> Scheduler::Judge(std::optional<Bytes> others) {
  const StallTimer::Totals totals = meter_.totals();
  return MakeVerdict(
      request_, totals.first, totals.steady,
      others.value_or(RoundUp(std::max(reserved_, planned_others_), device_.granule)),
      device_.memory);
}

}  // namespace tidegate::internal
