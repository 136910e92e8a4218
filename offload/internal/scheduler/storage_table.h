// One model's storages and units, by id. Thread-compatible.

#ifndef TIDEGATE_OFFLOAD_INTERNAL_SCHEDULER_STORAGE_TABLE_H_
#define TIDEGATE_OFFLOAD_INTERNAL_SCHEDULER_STORAGE_TABLE_H_

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tidegate/offload/internal/scheduler/id_table.h"
#include "tidegate/offload/internal/scheduler/storage.h"
#include "tidegate/offload/plan.h"

namespace tidegate::internal {

struct UnitRecord {
  struct Member {
    StorageRecord* storage = nullptr;
    bool written = false;
  };

  // Null unless the storage is a member.
  const Member* Find(StorageId storage) const;
  Bytes footprint() const;

  UnitId id{};
  uint64_t serial = 0;
  std::string name;
  bool computes = true;
  bool on_demand = false;
  // Its storages that are not empty, each once, by id.
  absl::InlinedVector<Member, 2> members;
  bool held = false;

  // Leases on it that are open, or on their way to that.
  uint32_t leases = 0;
  // How many of each member's protections and hints are this unit's.
  uint32_t protections = 0;
  uint32_t hints = 0;
  // The model's pass in which it was last leased.
  std::optional<uint64_t> last_pass;
};

class StorageTable {
 public:
  explicit StorageTable(Bytes granule) : granule_(granule) {}

  // The storage starts empty, with no home.
  absl::StatusOr<StorageRecord*> AddStorage(std::string name, Bytes size, Bytes skew = {});
  absl::StatusOr<StorageRecord*> AddPart(std::string name, StorageId whole, Bytes offset,
                                         Bytes size);
  absl::StatusOr<UnitRecord*> AddUnit(Unit unit);

  // Refuses a storage that a unit lists, or that has parts.
  static absl::Status CheckRemovable(const StorageRecord& storage);
  // REQUIRES: CheckRemovable(), and it has no device copy.
  std::shared_ptr<StorageRecord> Remove(StorageRecord& storage);
  // REQUIRES: it is not leased, protected or held.
  void Remove(UnitRecord& unit);

  static void SetHeld(UnitRecord& unit, bool held);

  // Null if there is none with that id.
  UnitRecord* FindOrNull(UnitId id) const { return units_.Find(id); }
  absl::StatusOr<StorageRecord*> Find(StorageId id) const;
  absl::StatusOr<UnitRecord*> Find(UnitId id) const;
  // Every unit with that name. kNotFound if there is none.
  absl::StatusOr<std::vector<UnitRecord*>> Find(std::string_view unit_name) const;

  // In the order in which they were added.
  std::vector<StorageRecord*> Storages() const { return storages_.All(); }
  std::vector<UnitRecord*> Units() const { return units_.All(); }

  // Whether each storage's counts agree with the units that list it.
  absl::Status CheckInvariants() const;

 private:
  const Bytes granule_;
  IdTable<StorageId, std::shared_ptr<StorageRecord>> storages_;
  // All parts, by their whole's serial and their offset, so that overlaps are found quickly.
  std::multimap<std::pair<uint64_t, Bytes>, StorageRecord*> parts_;
  IdTable<UnitId, std::unique_ptr<UnitRecord>> units_;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_OFFLOAD_INTERNAL_SCHEDULER_STORAGE_TABLE_H_
