// Adds and removes one offloader's storages, units and holds. Offloader documents each call.
// Thread-safe.

#ifndef TIDEGATE_OFFLOAD_INTERNAL_SCHEDULER_CATALOG_H_
#define TIDEGATE_OFFLOAD_INTERNAL_SCHEDULER_CATALOG_H_

#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tidegate/offload/internal/scheduler/arbiter.h"
#include "tidegate/offload/internal/scheduler/model.h"

namespace tidegate::internal {

class Catalog {
 public:
  // A storage as it is added: with a home, with a device copy, or with neither.
  struct NewStorage {
    std::string name;
    Bytes size;
    Bytes skew;
    Home home;
    std::shared_ptr<MappedHome> mapped;
    DeviceCopy device;
  };

  Catalog(Arbiter& arbiter, Model& model)
      : arbiter_(arbiter), model_(&model), sync_(model.transfers.sync()) {}

  absl::StatusOr<StorageId> AddStorage(NewStorage added) ABSL_LOCKS_EXCLUDED(arbiter_.mu);
  absl::StatusOr<StorageId> AddPart(std::string name, StorageId whole, Bytes offset, Bytes size)
      ABSL_LOCKS_EXCLUDED(arbiter_.mu);
  absl::Status RemoveStorage(StorageId id) ABSL_LOCKS_EXCLUDED(arbiter_.mu);

  absl::StatusOr<UnitId> AddUnit(Unit unit) ABSL_LOCKS_EXCLUDED(arbiter_.mu);
  absl::Status RemoveUnit(UnitId id) ABSL_LOCKS_EXCLUDED(arbiter_.mu);
  absl::Status SetOrder(std::vector<UnitUse> order, std::optional<size_t> passes)
      ABSL_LOCKS_EXCLUDED(arbiter_.mu);

  absl::Status Hold(std::string_view unit_name) ABSL_LOCKS_EXCLUDED(arbiter_.mu);
  absl::Status RemoveHold(std::string_view unit_name) ABSL_LOCKS_EXCLUDED(arbiter_.mu);

 private:
  // Whether a graph that is still alive has its address.
  bool IsInGraph(const StorageRecord& storage) const;
  // Refuses if a graph that is still alive has the unit's addresses.
  absl::Status CheckMovable(const UnitRecord& unit) const;
  void SetHeld(const std::vector<UnitRecord*>& units, bool held)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(arbiter_.mu);

  Arbiter& arbiter_;
  Model* const model_ ABSL_PT_GUARDED_BY(arbiter_.mu);
  SyncManager& sync_;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_OFFLOAD_INTERNAL_SCHEDULER_CATALOG_H_
