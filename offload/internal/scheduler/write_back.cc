#include "tidegate/offload/internal/scheduler/write_back.h"

#include <utility>

#include "tidegate/base/status.h"
#include "tidegate/offload/internal/scheduler/home_provision.h"
#include "tidegate/offload/internal/scheduler/lease_table.h"

namespace tidegate::internal {

StorageRefs RefsTo(std::span<StorageRecord* const> storages) {
  StorageRefs shared;
  shared.reserve(storages.size());
  for (StorageRecord* storage : storages) shared.push_back(storage->shared_from_this());
  return shared;
}

absl::Status WriteBack(Mutex& mutex, TransferEngine& transfers, const StorageRefs& storages,
                       absl::Duration timeout) {
  absl::Status status;
  Fence uses;
  std::vector<std::pair<StorageRecord*, std::shared_ptr<const Transfer>>> write_backs;
  for (const std::shared_ptr<StorageRecord>& storage : storages) {
    if (storage->removed()) continue;
    transfers.Reap(*storage);
    absl::Status started;
    if (storage->state == StorageState::kDirty) started = ProvideHome(mutex, *storage);
    if (storage->removed()) continue;
    // What a lease only reads can go home all the same.
    if (storage->has_writer()) started = CheckUnleased(*storage);
    status.Update(started.ok() ? transfers.Store(*storage) : started);
    uses.Add(storage->home_uses.writes);
    uses.Add(storage->home_uses.reads);
    if (storage->home_uses.write_back != nullptr)
      write_backs.emplace_back(storage.get(), storage->home_uses.write_back);
  }
  TG_RETURN_IF_ERROR(Unlocked(mutex, [&] { return transfers.sync().HostWait(uses, timeout); }));
  for (const auto& [storage, write_back] : write_backs) {
    status.Update(About(*storage, "write back", write_back->status));
    if (!storage->removed()) transfers.Reap(*storage);
  }
  return status;
}

}  // namespace tidegate::internal
