#include "tidegate/offload/lease.h"

#include "tidegate/offload/internal/scheduler/lease_table.h"
#include "tidegate/offload/internal/scheduler/scheduler.h"

namespace tidegate {

// An open lease keeps its unit and its storages' addresses from changing, so these take no lock.

std::span<const std::byte> Lease::bytes(StorageId storage) const {
  const bool open = scheduler_ != nullptr && scheduler_->CheckProcess().ok();
  const auto* const member = open ? terms_.unit->Find(storage) : nullptr;
  return member != nullptr ? member->storage->device_bytes() : std::span<std::byte>();
}

std::span<std::byte> Lease::mutable_bytes(StorageId storage) const {
  if (bytes(storage).empty()) return {};
  const internal::UnitRecord::Member& member = *terms_.unit->Find(storage);
  return Writes(terms_, member) ? member.storage->device_bytes() : std::span<std::byte>();
}

void Lease::Close() {
  const std::shared_ptr<internal::Scheduler> scheduler = std::move(scheduler_);
  if (scheduler != nullptr && scheduler->CheckProcess().ok()) scheduler->leases().Close(terms_);
}

}  // namespace tidegate
