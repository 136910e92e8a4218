#include "tidegate/offload/offloader.h"

#include "absl/strings/str_cat.h"
#include "tidegate/base/internal/quote.h"
#include "tidegate/base/status.h"
#include "tidegate/offload/internal/scheduler.h"

namespace tidegate {

using internal::Home;
using internal::Quote;
using internal::Scheduler;

absl::StatusOr<Offloader> Offloader::Create(Runtime& runtime, const OffloadOptions& options) {
  TG_ASSIGN_OR_RETURN(std::shared_ptr<Scheduler> scheduler, Scheduler::Create(runtime, options));
  return Offloader(std::move(scheduler));
}

absl::StatusOr<StorageId> Offloader::AddStorage(std::string name, const FileRange& home) {
  TG_RETURN_IF_ERROR(WithContext(home.Check(), absl::StrCat("storage ", Quote(name))));
  return scheduler_->Do(&Scheduler::AddStorage, std::move(name), home.length,
                        Home{.checkpoint = home.file, .offset = home.offset});
}

absl::StatusOr<StorageId> Offloader::AddStorage(std::string name, const HostRange& home) {
  if (home.data == nullptr && home.size > Bytes()) {
    return absl::InvalidArgumentError(
        absl::StrCat("storage ", Quote(name), " is at a null address"));
  }
  // It is written only if the caller said that it may be.
  auto* const memory = const_cast<std::byte*>(static_cast<const std::byte*>(home.data));
  return scheduler_->Do(&Scheduler::AddStorage, std::move(name), home.size,
                        Home{.memory = memory,
                             .pinned = home.pinned,
                             .writable = home.writable,
                             .callers = true,
                             .owner = home.owner});
}

absl::StatusOr<StorageId> Offloader::AddStorage(std::string name,
                                                std::shared_ptr<MappedHome> home) {
  return scheduler_->Do(&Scheduler::AddMappedStorage, std::move(name), std::move(home));
}

absl::StatusOr<StorageId> Offloader::AddStorage(std::string name, Bytes size) {
  return scheduler_->Do(&Scheduler::AddStorage, std::move(name), size, Home());
}

absl::StatusOr<UnitId> Offloader::AddUnit(Unit unit) {
  return scheduler_->Do(&Scheduler::AddUnit, std::move(unit));
}

absl::Status Offloader::SetOrder(std::vector<UnitUse> order, std::optional<size_t> passes) {
  return scheduler_->Do(&Scheduler::SetOrder, std::move(order), passes);
}

absl::Status Offloader::Hold(std::string_view unit_name) {
  return scheduler_->Do(&Scheduler::Hold, unit_name);
}

absl::StatusOr<Plan> Offloader::plan() const { return scheduler_->Do(&Scheduler::CheckedPlan); }

absl::StatusOr<Lease> Offloader::Acquire(UnitId unit, const Stream& stream, LeaseAccess access,
                                         std::source_location where) {
  return scheduler_->Do(&Scheduler::Acquire, internal::LeaseTerms{unit, stream, access, where});
}

absl::StatusOr<Lease> Offloader::AcquireOnHost(UnitId unit, LeaseAccess access,
                                               std::source_location where) {
  return scheduler_->Do(&Scheduler::Acquire,
                        internal::LeaseTerms{unit, std::nullopt, access, where});
}

absl::Status Offloader::Prefetch(UnitId unit) { return scheduler_->Do(&Scheduler::Prefetch, unit); }

absl::Status Offloader::EndPass() { return scheduler_->Do(&Scheduler::EndPass); }

absl::Status Offloader::Read(StorageId storage, std::span<std::byte> to) {
  return scheduler_->Do(&Scheduler::Read, storage, to);
}

absl::Status Offloader::Write(StorageId storage, std::span<const std::byte> from) {
  return scheduler_->Do(&Scheduler::Write, storage, from);
}

absl::Status Offloader::Discard(StorageId storage) {
  return scheduler_->Do(&Scheduler::Discard, storage);
}

absl::Status Offloader::Flush(StorageId storage) {
  return scheduler_->Do(&Scheduler::FlushOne, storage);
}

absl::Status Offloader::Reload(StorageId storage) {
  return scheduler_->Do(&Scheduler::Reload, storage);
}

absl::StatusOr<size_t> Offloader::TakeWrites(std::optional<std::span<const StorageId>> storages) {
  return scheduler_->Do(&Scheduler::TakeWrites, storages);
}

absl::Status Offloader::Flush() { return scheduler_->Do(&Scheduler::Flush); }

absl::Status Offloader::Park() { return scheduler_->Do(&Scheduler::Park); }

OffloadStats Offloader::stats() const {
  return scheduler_->Do(&Scheduler::Stats).value_or(OffloadStats());
}

absl::StatusOr<Verdict> Offloader::verdict(std::optional<Bytes> others) const {
  return scheduler_->Do(&Scheduler::Judge, others);
}

std::span<const std::byte> Lease::bytes(StorageId storage) const {
  if (scheduler_ == nullptr) return {};
  return scheduler_->Do(&Scheduler::Find, terms_, storage, false).value_or(std::span<std::byte>());
}

std::span<std::byte> Lease::mutable_bytes(StorageId storage) const {
  if (scheduler_ == nullptr) return {};
  return scheduler_->Do(&Scheduler::Find, terms_, storage, true).value_or(std::span<std::byte>());
}

void Lease::Close() {
  if (scheduler_ == nullptr) return;
  // It is refused only after a fork or during exit.
  std::exchange(scheduler_, nullptr)->Do(&Scheduler::Release, terms_).IgnoreError();
}

}  // namespace tidegate
