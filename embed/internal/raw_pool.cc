#include "tidegate/embed/internal/raw_pool.h"

#include "tidegate/base/status.h"

namespace tidegate::internal {

absl::StatusOr<void*> RawPool::Allocate(Bytes size, std::optional<Stream> stream) {
  TG_ASSIGN_OR_RETURN(const Allocation allocation,
                      stream ? pool_.Allocate(size, *stream) : pool_.AllocateSync(size));
  table_.Add(allocation);
  return allocation.data();
}

absl::StatusOr<void*> RawPool::KeepPrivate(const absl::StatusOr<Allocation>& allocation,
                                           std::shared_ptr<PrivatePool> owner) {
  TG_RETURN_IF_ERROR(allocation.status());
  if (allocation->data() == nullptr) return nullptr;
  const MutexLock lock(mu_);
  private_owners_[allocation->data()] = std::move(owner);
  has_private_owners_ = true;
  table_.Add(*allocation);
  return allocation->data();
}

std::optional<absl::Status> RawPool::Free(const void* address, std::optional<Stream> stream) {
  // The entry is removed first, because another thread may be given the address as soon as it is
  // free.
  const std::optional<Allocation> allocation = table_.Remove(address);
  if (!allocation) return std::nullopt;
  if (stream) {
    if (absl::Status recorded = pool_.RecordStream(*allocation, *stream); !recorded.ok()) {
      table_.Add(*allocation);
      return recorded;
    }
  }
  if (!has_private_owners_) return pool_.Free(*allocation);
  MutexLock lock(mu_);
  const auto owner = private_owners_.extract(address);
  has_private_owners_ = !private_owners_.empty();
  lock.Unlock();
  return owner ? owner.mapped()->Free(*allocation) : pool_.Free(*allocation);
}

}  // namespace tidegate::internal
