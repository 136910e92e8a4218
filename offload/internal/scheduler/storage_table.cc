#include "tidegate/offload/internal/scheduler/storage_table.h"

#include <algorithm>
#include <map>
#include <utility>

#include "absl/strings/str_cat.h"
#include "tidegate/base/internal/quote.h"
#include "tidegate/base/status.h"

namespace tidegate::internal {
namespace {

// Gives the record the next free id, and puts it in the map.
template <typename Id, typename Pointer>
auto* Insert(absl::flat_hash_map<Id, Pointer>& records, uint64_t& added, Pointer record) {
  while (records.contains(static_cast<Id>(added))) ++added;
  record->serial = added++;
  record->id = static_cast<Id>(record->serial);
  const Id id = record->id;
  return records.emplace(id, std::move(record)).first->second.get();
}

template <typename Record, typename Map>
std::vector<Record*> InOrder(const Map& records) {
  std::vector<Record*> all;
  all.reserve(records.size());
  for (const auto& [id, record] : records) all.push_back(record.get());
  std::ranges::sort(all, {}, &Record::serial);
  return all;
}

absl::Status NoSuch(std::string_view kind, uint32_t id, uint64_t added) {
  return absl::InvalidArgumentError(
      absl::StrCat("there is no ", kind, " ", id, id < added ? ": it was removed" : ""));
}

}  // namespace

const UnitRecord::Member* UnitRecord::Find(StorageId storage) const {
  const auto member =
      std::ranges::lower_bound(members, storage, {}, [](const Member& m) { return m.storage->id; });
  return member != members.end() && member->storage->id == storage ? &*member : nullptr;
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
  return Insert(storages_, storages_added_, std::move(storage));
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
  for (StorageRecord* other : whole->aliases) {
    if (std::max(other->offset, part->offset) <
        std::min(other->offset + other->size, part->offset + size))
      part->aliases.push_back(other);
  }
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
  return Insert(units_, units_added_, std::move(record));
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
  for (StorageRecord* alias : storage.aliases) std::erase(alias->aliases, &storage);
  return std::move(storages_.extract(storage.id).mapped());
}

void StorageTable::Remove(UnitRecord& unit) {
  for (const UnitRecord::Member& member : unit.members) --member.storage->units;
  units_.erase(UnitId{unit.id});
}

void StorageTable::SetHeld(UnitRecord& unit, bool held) {
  if (std::exchange(unit.held, held) == held) return;
  for (const UnitRecord::Member& member : unit.members) member.storage->holds += held ? 1 : -1;
}

UnitRecord* StorageTable::FindOrNull(UnitId id) const {
  const auto found = units_.find(id);
  return found != units_.end() ? found->second.get() : nullptr;
}

absl::StatusOr<StorageRecord*> StorageTable::Find(StorageId id) const {
  const auto found = storages_.find(id);
  if (found != storages_.end()) return found->second.get();
  return NoSuch("storage", static_cast<uint32_t>(id), storages_added_);
}

absl::StatusOr<UnitRecord*> StorageTable::Find(UnitId id) const {
  if (UnitRecord* const unit = FindOrNull(id)) return unit;
  return NoSuch("unit", static_cast<uint32_t>(id), units_added_);
}

absl::StatusOr<std::vector<UnitRecord*>> StorageTable::Find(std::string_view unit_name) const {
  std::vector<UnitRecord*> named;
  for (const auto& [id, unit] : units_) {
    if (unit->name == unit_name) named.push_back(unit.get());
  }
  if (!named.empty()) return named;
  return absl::NotFoundError(absl::StrCat("there is no unit named ", Quote(unit_name)));
}

std::vector<StorageRecord*> StorageTable::Storages() const {
  return InOrder<StorageRecord>(storages_);
}

std::vector<UnitRecord*> StorageTable::Units() const { return InOrder<UnitRecord>(units_); }

absl::Status StorageTable::CheckInvariants() const {
  struct Counts {
    uint32_t units = 0;
    uint32_t holds = 0;
    uint32_t protections = 0;
    uint32_t leases = 0;
  };
  absl::flat_hash_map<const StorageRecord*, Counts> expected;
  for (const auto& [id, unit] : units_) {
    for (const UnitRecord::Member& member : unit->members) {
      Counts& counts = expected[member.storage];
      ++counts.units;
      counts.holds += unit->held ? 1 : 0;
      counts.protections += unit->protections;
      counts.leases += unit->leases;
    }
  }
  for (const auto& [id, storage] : storages_) {
    const Counts& counts = expected[storage.get()];
    // A lease that waits its turn counts on its unit only.
    if (storage->units != counts.units || storage->holds != counts.holds ||
        storage->protections != counts.protections || storage->leases.size() > counts.leases)
      return absl::InternalError(
          absl::StrCat("the counts of ", Quote(storage->name), " disagree with its units"));
  }
  return absl::OkStatus();
}

}  // namespace tidegate::internal
