#include "tidegate/offload/internal/scheduler/catalog.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "tidegate/base/internal/quote.h"
#include "tidegate/base/status.h"
#include "tidegate/offload/internal/host/home_access.h"
#include "tidegate/offload/internal/scheduler/write_back.h"

namespace tidegate::internal {

absl::StatusOr<StorageId> Catalog::AddStorage(NewStorage added) {
  const MutexLock lock(arbiter_.mu);
  TG_ASSIGN_OR_RETURN(StorageRecord* const storage,
                      model_->table.AddStorage(std::move(added.name), added.size, added.skew));
  storage->residency = &model_->residency;
  storage->read_only = added.mapped != nullptr && HomeAccess::FromFile(*added.mapped);
  storage->mapped = std::move(added.mapped);
  storage->borrows_memory = added.home.callers || storage->mapped != nullptr;
  if (added.home.exists()) {
    model_->transfers.SetHome(*storage, std::move(added.home));
    TransferEngine::NoteHomeWritten(*storage);
  }
  if (added.device.exists()) model_->residency.Adopt(*storage, std::move(added.device));
  return storage->id;
}

absl::StatusOr<StorageId> Catalog::AddPart(std::string name, StorageId whole, Bytes offset,
                                           Bytes size) {
  const MutexLock lock(arbiter_.mu);
  TG_ASSIGN_OR_RETURN(StorageRecord* const parent, model_->table.Find(whole));
  if (IsInGraph(*parent)) {
    return absl::FailedPreconditionError(
        absl::StrCat(Quote(parent->name), " cannot have parts while a graph uses it"));
  }
  model_->transfers.NoteGraphsGone(*parent);
  TG_ASSIGN_OR_RETURN(StorageRecord* const part,
                      model_->table.AddPart(std::move(name), whole, offset, size));
  part->residency = &model_->residency;
  if (part->whole->state != StorageState::kEmpty) part->state = StorageState::kAtHome;
  return part->id;
}

absl::Status Catalog::RemoveStorage(StorageId id) {
  // Declared before the lock, so that the home is freed outside it.
  std::shared_ptr<StorageRecord> storage;
  const MutexLock lock(arbiter_.mu);
  // Whoever can see its home must get its contents there, and be free of its transfers.
  for (bool settled = false; !settled;) {
    TG_ASSIGN_OR_RETURN(StorageRecord* const found, model_->table.Find(id));
    TG_RETURN_IF_ERROR(StorageTable::CheckRemovable(*found));
    storage = found->shared_from_this();
    const Home& home = storage->whole->home;
    TransferEngine::DiscardUnlessVisible(*storage);
    model_->transfers.Reap(*storage);
    settled =
        !(storage->is_part() || home.callers || storage->borrows_memory) ||
        (storage->state != StorageState::kDirty && storage->home_uses.write_back == nullptr &&
         sync_.IsComplete(storage->home_uses.writes) && sync_.IsComplete(storage->home_uses.reads));
    if (!settled) TG_RETURN_IF_ERROR(WriteBack(arbiter_.mu, model_->transfers, {storage}));
  }
  TG_RETURN_IF_ERROR(model_->residency.Drop(*storage));
  const Fence uses = TransferEngine::HomeUsesOf(*storage);
  storage->residency = nullptr;
  model_->table.Remove(*storage);
  if (sync_.IsComplete(uses)) return absl::OkStatus();
  model_->transfers.homes()->Retire(std::move(storage->home.owner), uses);
  return sync_.ReleaseWhenComplete(uses, [storage] {});
}

absl::StatusOr<UnitId> Catalog::AddUnit(Unit unit) {
  const MutexLock lock(arbiter_.mu);
  TG_ASSIGN_OR_RETURN(const UnitRecord* const record, model_->table.AddUnit(std::move(unit)));
  model_->replanner.NoteUnitAdded(*record);
  return record->id;
}

absl::Status Catalog::RemoveUnit(UnitId id) {
  const MutexLock lock(arbiter_.mu);
  TG_ASSIGN_OR_RETURN(UnitRecord* const unit, model_->table.Find(id));
  if (unit->leases > 0) {
    return absl::FailedPreconditionError(
        absl::StrCat("unit ", Quote(unit->name), " is leased. Close the lease first."));
  }
  if (unit->held) {
    TG_RETURN_IF_ERROR(CheckMovable(*unit));
    SetHeld({unit}, false);
  }
  model_->residency.UnprotectAll(*unit);
  model_->replanner.NoteUnitRemoved(id);
  model_->table.Remove(*unit);
  return absl::OkStatus();
}

absl::Status Catalog::SetOrder(std::vector<UnitUse> order, std::optional<size_t> passes) {
  const MutexLock lock(arbiter_.mu);
  for (const UnitUse& use : order) TG_RETURN_IF_ERROR(model_->table.Find(use.unit).status());
  model_->replanner.DeclareOrder(std::move(order), passes);
  return absl::OkStatus();
}

absl::Status Catalog::Hold(std::string_view unit_name) {
  const MutexLock lock(arbiter_.mu);
  TG_ASSIGN_OR_RETURN(std::vector<UnitRecord*> units, model_->table.Find(unit_name));
  std::erase_if(units, [](const UnitRecord* unit) { return unit->held; });
  SetHeld(units, true);
  const absl::Status fits = arbiter_.sharing.CheckFits(*model_);
  if (!fits.ok()) SetHeld(units, false);
  return WithContext(fits, absl::StrCat("cannot hold ", Quote(unit_name)));
}

absl::Status Catalog::RemoveHold(std::string_view unit_name) {
  const MutexLock lock(arbiter_.mu);
  TG_ASSIGN_OR_RETURN(const std::vector<UnitRecord*> units, model_->table.Find(unit_name));
  for (const UnitRecord* unit : units) TG_RETURN_IF_ERROR(CheckMovable(*unit));
  SetHeld(units, false);
  return absl::OkStatus();
}

bool Catalog::IsInGraph(const StorageRecord& storage) const {
  return std::ranges::any_of(storage.device.uses(), [this](Point point) {
    return sync_.StateOf(point) == PointState::kInGraph;
  });
}

absl::Status Catalog::CheckMovable(const UnitRecord& unit) const {
  for (const UnitRecord::Member& member : unit.members) {
    if (!IsInGraph(*member.storage)) continue;
    return absl::FailedPreconditionError(absl::StrCat("a graph has the addresses of unit ",
                                                      Quote(unit.name),
                                                      ". Destroy its GraphCapture first."));
  }
  return absl::OkStatus();
}

void Catalog::SetHeld(const std::vector<UnitRecord*>& units, bool held) {
  for (UnitRecord* unit : units) {
    StorageTable::SetHeld(*unit, held);
    for (const UnitRecord::Member& member : unit->members) {
      if (member.storage->holds == 0) model_->transfers.NoteGraphsGone(*member.storage);
      model_->residency.Requeue(*member.storage);
    }
  }
  model_->replanner.NoteNewConditions();
  if (model_->residency.dormant()) model_->Sleep();  // Counts what it holds again.
  arbiter_.sharing.NoteChange();
}

}  // namespace tidegate::internal
