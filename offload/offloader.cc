#include "tidegate/offload/offloader.h"

#include "absl/strings/str_cat.h"
#include "tidegate/base/internal/quote.h"
#include "tidegate/base/status.h"
#include "tidegate/offload/internal/host/home_access.h"
#include "tidegate/offload/internal/scheduler/scheduler.h"

namespace tidegate {
namespace {

using internal::Home;
using internal::Quote;
using internal::Scheduler;

absl::Status Refuse(const std::string& name, std::string_view why) {
  return absl::InvalidArgumentError(absl::StrCat("storage ", Quote(name), " ", why));
}

absl::Status CheckNotCaptured(SyncManager& sync, const Fence& uses, const std::string& name) {
  for (const Point point : uses) {
    if (sync.StateOf(point) == PointState::kInGraph)
      return Refuse(name, "cannot be adopted: a graph has its address");
  }
  return absl::OkStatus();
}

// Tells a checker for how long the caller's memory is in use here. Otherwise it would take the end
// of another borrow of those bytes, such as an upload's, for the end of the memory. The borrow ends
// with the pointer that is returned, which also keeps `owner` alive.
std::shared_ptr<const void> Borrow(Backend& backend, const void* memory, Bytes size,
                                   const std::string& label, std::shared_ptr<const void> owner) {
  if (!backend.wants_annotations() || memory == nullptr) return owner;
  backend.Annotate({Annotation::What::kBorrow, memory, size, std::nullopt, label});
  return {memory, [&backend, size, label, owner = std::move(owner)](const void* borrowed) {
            backend.Annotate({Annotation::What::kRelease, borrowed, size, std::nullopt, label});
          }};
}

}  // namespace

absl::StatusOr<Offloader> Offloader::Create(Runtime& runtime, const OffloadOptions& options) {
  TG_ASSIGN_OR_RETURN(std::shared_ptr<Scheduler> scheduler, Scheduler::Create(runtime, options));
  return Offloader(std::move(scheduler));
}

absl::StatusOr<StorageId> Offloader::AddStorage(std::string name, const FileRange& home,
                                                FilePlacement placement) {
  TG_RETURN_IF_ERROR(scheduler_->CheckProcess());
  TG_RETURN_IF_ERROR(WithContext(home.Check(), absl::StrCat("storage ", Quote(name))));
  return scheduler_->catalog().AddStorage(
      {.name = std::move(name),
       .size = home.length,
       .skew = scheduler_->host_accessible() ? SkewOf(home, placement) : Bytes(),
       .home = {.checkpoint = home.file, .offset = home.offset}});
}

absl::StatusOr<StorageId> Offloader::AddStorage(std::string name, const HostRange& home) {
  TG_RETURN_IF_ERROR(scheduler_->CheckProcess());
  if (home.data == nullptr && home.size > Bytes()) return Refuse(name, "is at a null address");
  // It is written only if the caller said that it may be.
  Home callers = {
      .memory = const_cast<std::byte*>(static_cast<const std::byte*>(home.data)),
      .pinned = home.pinned,
      .writable = home.writable,
      .callers = true,
      .owner = Borrow(scheduler_->sync().backend(), home.data, home.size, name, home.owner)};
  return scheduler_->catalog().AddStorage(
      {.name = std::move(name), .size = home.size, .home = std::move(callers)});
}

absl::StatusOr<StorageId> Offloader::AddStorage(std::string name,
                                                std::shared_ptr<MappedHome> home) {
  TG_RETURN_IF_ERROR(scheduler_->CheckProcess());
  if (home == nullptr || !internal::HomeAccess::Tracked(*home))
    return Refuse(name, "needs a home whose writes are tracked");
  TG_ASSIGN_OR_RETURN(Home for_transfers, scheduler_->homes().HomeOf(home));
  const Bytes size(home->bytes().size());
  home = internal::HomeAccess::Claim(home);
  if (home == nullptr)
    return Refuse(name, "cannot have a mapped home that is already another storage's");
  return scheduler_->catalog().AddStorage({.name = std::move(name),
                                           .size = size,
                                           .home = std::move(for_transfers),
                                           .mapped = std::move(home)});
}

absl::StatusOr<StorageId> Offloader::AddStorage(std::string name, Bytes size) {
  TG_RETURN_IF_ERROR(scheduler_->CheckProcess());
  return scheduler_->catalog().AddStorage({.name = std::move(name), .size = size});
}

absl::StatusOr<StorageId> Offloader::Adopt(std::string name, const Allocation& memory,
                                           const Stream& stream) {
  TG_RETURN_IF_ERROR(scheduler_->sync().Check(stream));
  absl::StatusOr<Fence> ready = scheduler_->pool().UsesOf(memory);
  if (!ready.ok()) return WithContext(ready.status(), absl::StrCat("cannot adopt ", Quote(name)));
  ready->Add({memory.birth(), scheduler_->sync().Mark(stream)});
  TG_RETURN_IF_ERROR(CheckNotCaptured(scheduler_->sync(), *ready, name));
  return scheduler_->catalog().AddStorage(
      {.name = std::move(name),
       .size = memory.size(),
       .device = {.data = memory.data(), .block = memory, .last_write = *std::move(ready)}});
}

absl::StatusOr<StorageId> Offloader::Adopt(std::string name, const DeviceRange& memory,
                                           const Stream& stream) {
  SyncManager& sync = scheduler_->sync();
  TG_RETURN_IF_ERROR(sync.Check(stream));
  if (memory.size == Bytes()) return AddStorage(std::move(name), Bytes());
  if (memory.data == nullptr) return Refuse(name, "is at a null address");
  const Point ready = sync.Mark(stream);
  TG_RETURN_IF_ERROR(CheckNotCaptured(sync, ready, name));
  internal::DeviceCopy copy = {
      .data = static_cast<std::byte*>(memory.data),
      .foreign = Borrow(sync.backend(), memory.data, memory.size, name, memory.owner),
      .last_write = ready};
  return scheduler_->catalog().AddStorage(
      {.name = std::move(name), .size = memory.size, .device = std::move(copy)});
}

absl::StatusOr<StorageId> Offloader::AddPart(std::string name, StorageId whole, Bytes offset,
                                             Bytes size) {
  TG_RETURN_IF_ERROR(scheduler_->CheckProcess());
  return scheduler_->catalog().AddPart(std::move(name), whole, offset, size);
}

absl::StatusOr<UnitId> Offloader::AddUnit(Unit unit) {
  TG_RETURN_IF_ERROR(scheduler_->CheckProcess());
  return scheduler_->catalog().AddUnit(std::move(unit));
}

absl::Status Offloader::RemoveStorage(StorageId storage) {
  TG_RETURN_IF_ERROR(scheduler_->CheckProcess());
  return scheduler_->catalog().RemoveStorage(storage);
}

absl::Status Offloader::RemoveUnit(UnitId unit) {
  TG_RETURN_IF_ERROR(scheduler_->CheckProcess());
  return scheduler_->catalog().RemoveUnit(unit);
}

absl::Status Offloader::SetOrder(std::vector<UnitUse> order, std::optional<size_t> passes) {
  TG_RETURN_IF_ERROR(scheduler_->CheckProcess());
  return scheduler_->catalog().SetOrder(std::move(order), passes);
}

absl::Status Offloader::Hold(std::string_view unit_name) {
  TG_RETURN_IF_ERROR(scheduler_->CheckProcess());
  return scheduler_->catalog().Hold(unit_name);
}

absl::Status Offloader::RemoveHold(std::string_view unit_name) {
  TG_RETURN_IF_ERROR(scheduler_->CheckProcess());
  return scheduler_->catalog().RemoveHold(unit_name);
}

absl::StatusOr<Plan> Offloader::plan() const {
  TG_RETURN_IF_ERROR(scheduler_->CheckProcess());
  return scheduler_->plan();
}

absl::Status Offloader::Prefetch(UnitId unit) {
  TG_RETURN_IF_ERROR(scheduler_->CheckProcess());
  return scheduler_->leases().Hint(unit);
}

absl::Status Offloader::Read(StorageId storage, std::span<std::byte> to) {
  TG_RETURN_IF_ERROR(scheduler_->CheckProcess());
  return scheduler_->host().Read(storage, to);
}

absl::Status Offloader::ReadRows(StorageId storage, Bytes row_size, std::span<const uint64_t> rows,
                                 std::span<std::byte> to) {
  TG_RETURN_IF_ERROR(scheduler_->CheckProcess());
  return scheduler_->host().ReadRows(storage, row_size, rows, to);
}

absl::Status Offloader::Write(StorageId storage, std::span<const std::byte> from) {
  TG_RETURN_IF_ERROR(scheduler_->CheckProcess());
  return scheduler_->host().Write(storage, from);
}

absl::Status Offloader::Discard(StorageId storage) {
  TG_RETURN_IF_ERROR(scheduler_->CheckProcess());
  return scheduler_->host().Discard(storage);
}

absl::Status Offloader::SendHome(StorageId storage) {
  TG_RETURN_IF_ERROR(scheduler_->CheckProcess());
  return scheduler_->host().SendHome(storage);
}

absl::Status Offloader::Flush(StorageId storage) {
  TG_RETURN_IF_ERROR(scheduler_->CheckProcess());
  return scheduler_->host().Flush(storage);
}

absl::Status Offloader::Reload(StorageId storage) {
  TG_RETURN_IF_ERROR(scheduler_->CheckProcess());
  return scheduler_->host().Reload(storage);
}

absl::StatusOr<size_t> Offloader::TakeWrites(std::optional<std::span<const StorageId>> storages) {
  TG_RETURN_IF_ERROR(scheduler_->CheckProcess());
  return scheduler_->host().TakeWrites(storages);
}

absl::Status Offloader::Flush() {
  TG_RETURN_IF_ERROR(scheduler_->CheckProcess());
  return scheduler_->host().FlushAll();
}

Budget Offloader::budget() const { return scheduler_->pool().budget(); }

absl::Status Offloader::Park() {
  TG_RETURN_IF_ERROR(scheduler_->CheckProcess());
  return scheduler_->host().Park();
}

absl::StatusOr<Verdict> Offloader::verdict(std::optional<Bytes> others) const {
  TG_RETURN_IF_ERROR(scheduler_->CheckProcess());
  return scheduler_->verdict(others);
}

absl::Status Offloader::CheckInvariants() const {
  TG_RETURN_IF_ERROR(scheduler_->CheckProcess());
  return scheduler_->CheckInvariants();
}

absl::StatusOr<Lease> Offloader::Acquire(UnitId unit, const Stream& stream, LeaseAccess access,
                                         std::source_location where) {
  return Open(unit, {stream, access, where});
}

absl::StatusOr<Lease> Offloader::AcquireOnHost(UnitId unit, LeaseAccess access,
                                               std::source_location where) {
  return Open(unit, {std::nullopt, access, where});
}

absl::StatusOr<Lease> Offloader::Open(UnitId unit, const internal::LeaseTerms& terms) {
  TG_RETURN_IF_ERROR(scheduler_->CheckProcess());
  Lease lease;
  lease.terms_ = terms;
  TG_RETURN_IF_ERROR(scheduler_->leases().Open(unit, lease.terms_));
  lease.scheduler_ = scheduler_;
  return lease;
}

absl::Status Offloader::EndPass() {
  TG_RETURN_IF_ERROR(scheduler_->CheckProcess());
  scheduler_->leases().EndPass();
  return absl::OkStatus();
}

OffloadStats Offloader::stats() const {
  return scheduler_->CheckProcess().ok() ? scheduler_->stats() : OffloadStats();
}

}  // namespace tidegate
