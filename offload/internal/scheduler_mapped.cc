// Storages whose homes are mapped.

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "tidegate/base/internal/blocking.h"
#include "tidegate/base/internal/quote.h"
#include "tidegate/offload/internal/host/home_access.h"
#include "tidegate/offload/internal/plan/pass.h"
#include "tidegate/offload/internal/scheduler.h"

namespace tidegate::internal {

absl::StatusOr<StorageId> Scheduler::AddMappedStorage(std::string name,
                                                      std::shared_ptr<MappedHome> mapped) {
  if (mapped == nullptr || !HomeAccess::Tracked(*mapped)) {
    return absl::InvalidArgumentError(
        absl::StrCat("storage ", Quote(name), " needs a home whose writes are tracked"));
  }
  TG_ASSIGN_OR_RETURN(Home home, residence_.homes().HomeOf(mapped));
  TG_ASSIGN_OR_RETURN(const StorageId id,
                      AddStorage(std::move(name), Bytes(mapped->bytes().size()), std::move(home)));
  storages_[Index(id)].read_only = HomeAccess::FromFile(*mapped);
  storages_[Index(id)].mapped = std::move(mapped);
  return id;
}

absl::StatusOr<size_t> Scheduler::TakeWrites(std::optional<std::span<const StorageId>> ids) {
  if (CallbackScope::active()) {
    return absl::FailedPreconditionError("a callback or evictor may not wait for a storage");
  }
  size_t written = 0;
  for (size_t i = 0; i < (ids ? ids->size() : storages_.size()); ++i) {
    if (ids) TG_RETURN_IF_ERROR(CheckId((*ids)[i], request_));
    Storage& storage = storages_[ids ? Index((*ids)[i]) : i];
    if (storage.mapped == nullptr) continue;
    const absl::StatusOr<TouchedPages> touched = HomeAccess::Touched(*storage.mapped);
    const absl::Status status = touched.ok() ? Adopt(storage, *touched) : touched.status();
    if (!status.ok())
      return WithContext(status, absl::StrCat("cannot keep the changes to ", Quote(storage.name)));
    written += touched->written.empty() ? 0 : 1;
  }
  return written;
}

absl::Status Scheduler::Adopt(Storage& storage, const TouchedPages& touched) {
  MappedHome& mapped = *storage.mapped;
  if (touched.written.empty()) return HomeAccess::Commit(mapped, touched);

  // The pages that were not written get what the device has changed in them.
  if (storage.leases.empty()) TG_RETURN_IF_ERROR(residence_.Store(storage));
  TG_RETURN_IF_ERROR(residence_.AwaitStore(storage));
  TG_RETURN_IF_ERROR(sync_->HostWait(storage.loaded));
  // A file that is cached in memory stays so.
  const bool cached = storage.read_only && storage.home.memory != nullptr;
  if (cached) std::ranges::copy(mapped.bytes(), storage.home.memory);
  // The load must follow what has been submitted under leases that are still open.
  for (const OpenLease& open : storage.leases) {
    if (open.stream) storage.reads.Add(sync_->Mark(*open.stream));
  }
  storage.Forget();
  storage.at_home = true;
  fetched_to_ = wanted_from_;
  TG_RETURN_IF_ERROR(HomeAccess::Commit(mapped, touched));
  if (!cached) {
    TG_ASSIGN_OR_RETURN(Home home, residence_.homes().HomeOf(storage.mapped));
    if (home.memory == nullptr || home.memory != storage.home.memory)
      storage.home = std::move(home);
  }
  return absl::OkStatus();
}

}  // namespace tidegate::internal
