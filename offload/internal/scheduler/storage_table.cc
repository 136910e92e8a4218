#include "tidegate/offload/internal/scheduler/storage_table.h"

#include <algorithm>
#include <map>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "tidegate/base/internal/quote.h"
#include "tidegate/base/status.h"

namespace tidegate::internal {
namespace {

absl::Status NoSuch(std::string_view kind, uint32_t id, bool issued) {
  return absl::InvalidArgumentError(
      absl::StrCat("there is no ", kind, " ", id, issued ? ": it was removed" : ""));
}

}  // namespace

const UnitRecord::Member* UnitRecord::Find(StorageId storage) const {
  const auto* const member =
      std::ranges::lower_bound(members, storage, {}, [](const Member& m) { return m.storage->id; });
  return member != members.end() && member->storage->id == storage ? member : nullptr;
}

Bytes UnitRecord::footprint() const {
  Bytes total;
  for (const Member& member : members) total += member.storage->footprint;
  return total;
}

absl::StatusOr<StorageRecord*> StorageTable::AddStorage(std::string name, Bytes size, Bytes skew) {
  if (size > 1024 * 1024_GiB) {
    return absl::InvalidArgumentError(
        absl::StrCat("storage ", Quote(name), " is over the limit of 1 PiB"));
  }
  auto storage = std::make_shared<StorageRecord>();
  storage->name = std::move(name);
  storage->size = size;
  storage->skew = skew;
  storage->footprint = Footprint(storage->skew + size, granule_);
  return storages_.Add(std::move(storage));
}

absl::StatusOr<StorageRecord*> StorageTable::AddPart(std::string name, StorageId whole_id,
                                                     Bytes offset, Bytes size) {
  TG_ASSIGN_OR_RETURN(const StorageRecord* const parent, Find(whole_id));
  if (offset > parent->size || size > parent->size - offset) {
    return absl::InvalidArgumentError(
        absl::StrCat("part ", Quote(name), " cannot take ", size.count(), " bytes from byte ",
                     offset.count(), ": ", Quote(parent->name), " has ", parent->size.count()));
  }
  TG_ASSIGN_OR_RETURN(StorageRecord* const part, AddStorage(std::move(name), size));
  StorageRecord* const whole = part->whole = parent->whole;
  part->offset = parent->offset + offset;
  const auto last = parts_.lower_bound({whole->serial, part->offset + size});
  for (auto near = parts_.lower_bound({whole->serial, Excess(part->offset, whole->longest_part)});
       near != last; ++near) {
    StorageRecord* const other = near->second;
    if (std::max(other->offset, part->offset) <
        std::min(other->offset + other->size, part->offset + size))
      part->aliases.push_back(other);
  }
  parts_.emplace(std::pair(whole->serial, part->offset), part);
  whole->longest_part = std::max(whole->longest_part, size);
  part->index_in_whole = whole->aliases.size();
  part->aliases.push_back(whole);
  for (StorageRecord* alias : part->aliases) alias->aliases.push_back(part);
  return part;
}

absl::StatusOr<UnitRecord*> StorageTable::AddUnit(Unit unit) {
  std::map<StorageId, bool> written;
  for (const StorageId id : unit.reads) written[id] = false;
  for (const StorageId id : unit.writes) written[id] = true;
  auto record = std::make_unique<UnitRecord>();
  for (const auto& [id, is_written] : written) {
    const absl::StatusOr<StorageRecord*> storage = Find(id);
    if (!storage.ok()) return WithContext(storage.status(), "unit " + Quote(unit.name));
    if ((*storage)->size > Bytes()) record->members.push_back({*storage, is_written});
  }
  for (const UnitRecord::Member& member : record->members) ++member.storage->units;
  record->name = std::move(unit.name);
  record->computes = unit.computes;
  record->on_demand = unit.on_demand;
  return units_.Add(std::move(record));
}

absl::Status StorageTable::CheckRemovable(const StorageRecord& storage) {
  const bool has_parts = !storage.is_part() && !storage.aliases.empty();
  if (storage.units == 0 && !has_parts) return absl::OkStatus();
  return absl::FailedPreconditionError(
      absl::StrCat("cannot remove ", Quote(storage.name),
                   has_parts ? " while it has parts, such as " +
                                   Quote(storage.aliases.front()->name) + ". Remove those first."
                             : " while a unit lists it. Remove the unit first."));
}

std::shared_ptr<StorageRecord> StorageTable::Remove(StorageRecord& storage) {
  if (storage.is_part()) {
    for (StorageRecord* alias : storage.aliases) {
      if (alias->is_part()) std::erase(alias->aliases, &storage);
    }
    std::vector<StorageRecord*>& parts = storage.whole->aliases;
    parts.back()->index_in_whole = storage.index_in_whole;
    parts[storage.index_in_whole] = parts.back();
    parts.pop_back();
    auto entry = parts_.lower_bound({storage.whole->serial, storage.offset});
    while (entry->second != &storage) ++entry;
    parts_.erase(entry);
  }
  return storages_.Remove(storage.id);
}

void StorageTable::Remove(UnitRecord& unit) {
  for (const UnitRecord::Member& member : unit.members) --member.storage->units;
  units_.Remove(unit.id);
}

void StorageTable::SetHeld(UnitRecord& unit, bool held) {
  if (std::exchange(unit.held, held) == held) return;
  for (const UnitRecord::Member& member : unit.members) member.storage->holds += held ? 1 : -1;
}

absl::StatusOr<StorageRecord*> StorageTable::Find(StorageId id) const {
  if (StorageRecord* const storage = storages_.Find(id)) return storage;
  return NoSuch("storage", static_cast<uint32_t>(id), storages_.WasIssued(id));
}

absl::StatusOr<UnitRecord*> StorageTable::Find(UnitId id) const {
  if (UnitRecord* const unit = FindOrNull(id)) return unit;
  return NoSuch("unit", static_cast<uint32_t>(id), units_.WasIssued(id));
}

absl::StatusOr<std::vector<UnitRecord*>> StorageTable::Find(std::string_view unit_name) const {
  std::vector<UnitRecord*> named;
  for (UnitRecord* unit : Units()) {
    if (unit->name == unit_name) named.push_back(unit);
  }
  if (!named.empty()) return named;
  return absl::NotFoundError(absl::StrCat("there is no unit named ", Quote(unit_name)));
}

absl::Status StorageTable::CheckInvariants() const {
  struct Counts {
    uint32_t units = 0;
    uint32_t holds = 0;
    uint32_t protections = 0;
    uint32_t leases = 0;
  };
  absl::flat_hash_map<const StorageRecord*, Counts> expected;
  for (const UnitRecord* unit : Units()) {
    for (const UnitRecord::Member& member : unit->members) {
      Counts& counts = expected[member.storage];
      ++counts.units;
      counts.holds += unit->held ? 1 : 0;
      counts.protections += unit->protections;
      counts.leases += unit->leases;
    }
  }
  for (const StorageRecord* storage : Storages()) {
    const Counts& counts = expected[storage];
    // A lease that waits its turn counts on its unit only.
    if (storage->units != counts.units || storage->holds != counts.holds ||
        storage->protections != counts.protections || storage->leases.size() > counts.leases)
      return absl::InternalError(
          absl::StrCat("the counts of ", Quote(storage->name), " disagree with its units"));
  }
  return absl::OkStatus();
}

}  // namespace tidegate::internal
