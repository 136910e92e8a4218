#include "tidegate/offload/internal/scheduler/host_access.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "tidegate/base/internal/blocking.h"
#include "tidegate/base/internal/quote.h"
#include "tidegate/base/status.h"
#include "tidegate/offload/internal/host/home_access.h"
#include "tidegate/offload/internal/scheduler/home_provision.h"
#include "tidegate/offload/internal/scheduler/lease_table.h"
#include "tidegate/offload/internal/scheduler/write_back.h"

// Homes, and references to records, are declared before a function's lock. If they turn out to be
// the last, the home is then freed outside it.

namespace tidegate::internal {
namespace {

absl::Status CheckMayWait() {
  if (!CallbackScope::active()) return absl::OkStatus();
  return absl::FailedPreconditionError("a callback or evictor may not wait for a storage");
}

// Whether any of the written pages has bytes of the storage, or of this part of it.
bool WasWritten(const StorageRecord& storage, const TouchedPages& touched) {
  const auto bytes =
      storage.whole->mapped->bytes().subspan(storage.offset.count(), storage.size.count());
  return std::ranges::any_of(touched.written, [&](std::span<std::byte> pages) {
    return pages.data() < bytes.data() + bytes.size() && bytes.data() < pages.data() + pages.size();
  });
}

absl::Status CheckRows(const StorageRecord& storage, Bytes row_size, std::span<const uint64_t> rows,
                       size_t room) {
  if (row_size == Bytes() || room % row_size.count() != 0 ||
      room / row_size.count() != rows.size()) {
    return absl::InvalidArgumentError(absl::StrCat("cannot read ", rows.size(), " rows of ",
                                                   row_size.count(), " bytes into ", room,
                                                   " bytes"));
  }
  const uint64_t count = storage.size / row_size;
  const auto beyond = std::ranges::find_if(rows, [=](uint64_t row) { return row >= count; });
  if (beyond == rows.end()) return absl::OkStatus();
  return absl::OutOfRangeError(
      absl::StrCat(Quote(storage.name), " has ", count, " rows, and no row ", *beyond));
}

StorageRefs WithAliases(StorageRecord& storage) {
  StorageRefs all = RefsTo(storage.aliases);
  all.push_back(storage.shared_from_this());
  return all;
}

}  // namespace

absl::StatusOr<StorageRecord*> HostAccess::FindUnleased(StorageId id, std::optional<size_t> size) {
  TG_ASSIGN_OR_RETURN(StorageRecord* const storage, model_->table.Find(id));
  if (size && *size != storage->size.count()) {
    return absl::InvalidArgumentError(
        absl::StrCat(Quote(storage->name), " has ", storage->size.count(), " bytes, not ", *size));
  }
  TG_RETURN_IF_ERROR(CheckUnleased(*storage));
  TG_RETURN_IF_ERROR(CheckMayWait());
  return storage;
}

absl::StatusOr<StorageRecord*> HostAccess::FindCoherent(StorageId id, size_t size, bool to_write) {
  while (true) {
    TG_ASSIGN_OR_RETURN(StorageRecord* const storage, FindUnleased(id, size));
    if (to_write) TG_RETURN_IF_ERROR(storage->CheckWritable());
    if (!model_->residency.BlockedOnHome(*storage, to_write)) {
      for (StorageRecord* alias : storage->aliases)
        TG_RETURN_IF_ERROR(model_->transfers.Store(*alias));
      return storage;
    }
    TG_RETURN_IF_ERROR(ProvideHome(arbiter_.mu, *storage));
  }
}

absl::StatusOr<StorageRecord*> HostAccess::FindReadable(StorageId id) {
  while (true) {
    TG_ASSIGN_OR_RETURN(StorageRecord* const storage, model_->table.Find(id));
    if (storage->has_writer() || std::ranges::any_of(storage->aliases, &StorageRecord::has_writer))
      return CheckUnleased(*storage);
    TG_RETURN_IF_ERROR(storage->CheckReadable());
    if (!model_->residency.BlockedOnHome(*storage, /*to_write=*/false)) {
      for (StorageRecord* alias : storage->aliases)
        TG_RETURN_IF_ERROR(model_->transfers.Store(*alias));
      return storage;
    }
    TG_RETURN_IF_ERROR(ProvideHome(arbiter_.mu, *storage));
  }
}

absl::Status HostAccess::Await(const TransferEngine::Started& transfer) {
  return Unlocked(arbiter_.mu, [&] { return AwaitTransfer(sync_, transfer); });
}

absl::Status HostAccess::Read(StorageId id, std::span<std::byte> to) {
  std::shared_ptr<StorageRecord> storage;
  const MutexLock lock(arbiter_.mu);
  TG_ASSIGN_OR_RETURN(StorageRecord* const found, FindCoherent(id, to.size(), /*to_write=*/false));
  if (to.empty()) return absl::OkStatus();
  TG_RETURN_IF_ERROR(found->CheckReadable());
  storage = found->shared_from_this();
  return About(*storage, "read", Await(model_->transfers.StartRead(*storage, to)));
}

absl::Status HostAccess::ReadRows(StorageId id, Bytes row_size, std::span<const uint64_t> rows,
                                  std::span<std::byte> to) {
  TG_RETURN_IF_ERROR(CheckMayWait());
  std::shared_ptr<StorageRecord> storage;
  const MutexLock lock(arbiter_.mu);
  TG_ASSIGN_OR_RETURN(StorageRecord* const named, model_->table.Find(id));
  TG_RETURN_IF_ERROR(CheckRows(*named, row_size, rows, to.size()));
  if (rows.empty()) return absl::OkStatus();
  storage = named->shared_from_this();
  CacheFromFile(arbiter_.mu, *storage->whole);
  TG_RETURN_IF_ERROR(FindReadable(id).status());

  // Each run of consecutive rows is one transfer.
  std::vector<TransferEngine::Started> reads;
  for (size_t first = 0, end = 1; first < rows.size(); first = end++) {
    while (end < rows.size() && rows[end] == rows[end - 1] + 1) ++end;
    reads.push_back(model_->transfers.StartReadAt(
        *storage, row_size * rows[first],
        to.subspan(first * row_size.count(), (end - first) * row_size.count())));
  }
  // All of them write to the caller's memory, so all must end, even after an error. The last is
  // waited for first, which spares a wake-up for each of the others.
  const absl::Status status = Unlocked(arbiter_.mu, [&] {
    absl::Status first_error;
    for (; !reads.empty(); reads.pop_back()) first_error.Update(AwaitTransfer(sync_, reads.back()));
    return first_error;
  });
  return About(*storage, "read", status);
}

absl::Status HostAccess::Write(StorageId id, std::span<const std::byte> from) {
  std::optional<Home> home;
  std::shared_ptr<StorageRecord> storage;
  const MutexLock lock(arbiter_.mu);
  while (true) {
    TG_ASSIGN_OR_RETURN(StorageRecord* const found,
                        FindCoherent(id, from.size(), /*to_write=*/true));
    if (from.empty()) return absl::OkStatus();
    storage = found->shared_from_this();
    if (storage->device.exists() || !TransferEngine::NeedsHome(*storage)) break;
    if (home) {
      model_->transfers.SetHome(*storage, *std::exchange(home, std::nullopt));
      break;
    }
    absl::StatusOr<Home> made = MakeHome(arbiter_.mu, *storage);
    TG_RETURN_IF_ERROR(About(*storage, "write", made.status()));
    home = *std::move(made);
  }
  const bool to_device = storage->device.exists();
  const absl::Status status = Await(model_->transfers.StartWrite(*storage, from));
  model_->residency.NoteStale();
  // A write that failed half way leaves no contents rather than a mixture. At home, the transfer
  // itself sees to that: it fails every later load of those bytes, through any alias.
  if (!status.ok() && to_device && !storage->removed()) TransferEngine::Discard(*storage);
  return About(*storage, "write", status);
}

absl::Status HostAccess::Discard(StorageId id) {
  const MutexLock lock(arbiter_.mu);
  TG_ASSIGN_OR_RETURN(StorageRecord* const storage, model_->table.Find(id));
  TransferEngine::Discard(*storage);
  // Memory that the plan or a coming step has a use for stays with the storage.
  const bool idle = storage->leases.empty() && storage->holds == 0 && !storage->resident &&
                    storage->protections == 0;
  return idle ? model_->residency.Drop(*storage) : absl::OkStatus();
}

absl::Status HostAccess::SendHome(StorageId id) {
  const MutexLock lock(arbiter_.mu);
  while (true) {
    TG_ASSIGN_OR_RETURN(StorageRecord* const storage, FindUnleased(id));
    if (storage->holds > 0) {
      return absl::FailedPreconditionError(
          absl::StrCat(Quote(storage->name), " is held on the device. Remove the hold first."));
    }
    model_->transfers.Reap(*storage);
    if (!TransferEngine::IsHomeless(*storage)) return model_->residency.Drop(*storage);
    TG_RETURN_IF_ERROR(ProvideHome(arbiter_.mu, *storage));
  }
}

absl::Status HostAccess::Flush(StorageId id) {
  StorageRefs family;
  const MutexLock lock(arbiter_.mu);
  TG_ASSIGN_OR_RETURN(StorageRecord* const storage, FindUnleased(id));
  // The work at home waits for this, but compute stalls only if the device has none left.
  const bool unfinished =
      storage->state == StorageState::kDirty || !sync_.IsComplete(storage->home_uses.writes);
  const bool stalls =
      model_->timer.in_pass() && unfinished && sync_.Query(model_->last_work).value_or(false);
  const StallTimer::Wait stall =
      stalls ? model_->timer.BeginWait(std::nullopt) : StallTimer::Wait();
  family = WithAliases(*storage);
  absl::Status status = WriteBack(arbiter_.mu, model_->transfers, family);
  if (stalls) model_->timer.EndWait(std::nullopt, stall);
  return status;
}

absl::Status HostAccess::Reload(StorageId id) {
  const MutexLock lock(arbiter_.mu);
  TG_ASSIGN_OR_RETURN(StorageRecord* const storage, FindUnleased(id));
  if (!storage->whole->home.callers) {
    return absl::FailedPreconditionError(
        absl::StrCat("the home of ", Quote(storage->name), " is not the caller's memory"));
  }
  TransferEngine::NoteHomeWritten(*storage);
  model_->residency.NoteStale();
  return absl::OkStatus();
}

absl::Status HostAccess::FlushAll() {
  StorageRefs storages;
  const MutexLock lock(arbiter_.mu);
  storages = RefsTo(model_->table.Storages());
  return WriteBack(arbiter_.mu, model_->transfers, storages);
}

absl::Status HostAccess::Park() {
  TG_RETURN_IF_ERROR(CheckMayWait());
  StorageRefs storages;
  MutexLock lock(arbiter_.mu);
  // Other threads may add or change storages while a write-back has released the mutex.
  for (bool flushed = false;; flushed = true) {
    bool homeless = false;
    for (const StorageRecord* storage : model_->table.Storages()) {
      if (!storage->leases.empty()) return CheckUnleased(*storage);
      homeless = homeless || TransferEngine::IsHomeless(*storage);
    }
    if (flushed && !homeless) break;
    storages = RefsTo(model_->table.Storages());
    TG_RETURN_IF_ERROR(WriteBack(arbiter_.mu, model_->transfers, storages));
  }
  Fence uses;
  for (StorageRecord* storage : model_->table.Storages()) {
    uses.Add(storage->device.uses());
    TG_RETURN_IF_ERROR(model_->residency.Drop(*storage));
    uses.Add(storage->home_uses.writes);
  }
  uses.Add(sync_.Mark(model_->transfers.load_stream()));
  model_->Sleep();
  model_->external.Reset({});
  model_->replanner.NoteNewConditions(/*reloads=*/true);
  arbiter_.sharing.NoteChange();
  lock.Unlock();
  TG_RETURN_IF_ERROR(sync_.HostWait(uses));
  return pool_.Trim().status();
}

absl::StatusOr<size_t> HostAccess::TakeWrites(std::optional<std::span<const StorageId>> ids) {
  TG_RETURN_IF_ERROR(CheckMayWait());
  StorageRefs storages;
  const MutexLock lock(arbiter_.mu);
  if (!ids) storages = RefsTo(model_->table.Storages());
  for (const StorageId id : ids.value_or(std::span<const StorageId>())) {
    TG_ASSIGN_OR_RETURN(const StorageRecord* const storage, model_->table.Find(id));
    storages.push_back(storage->whole->shared_from_this());
  }
  size_t written = 0;
  for (const std::shared_ptr<StorageRecord>& storage : storages) {
    if (storage->mapped == nullptr || storage->removed()) continue;
    MappedHome& mapped = *storage->mapped;
    const absl::StatusOr<TouchedPages> touched = Unlocked(arbiter_.mu, [&] {
      absl::StatusOr<TouchedPages> found = HomeAccess::Touched(mapped);
      if (!found.ok() || !found->written.empty()) return found;
      // The pages were only read, so this just takes them out of the process's memory.
      const absl::Status dropped = HomeAccess::Commit(mapped, *found);
      return dropped.ok() ? std::move(found) : dropped;
    });
    if (touched.ok() && touched->written.empty()) continue;
    TG_RETURN_IF_ERROR(About(*storage, "keep the changes to",
                             touched.ok() ? KeepWrites(*storage, *touched) : touched.status()));
    ++written;
  }
  return written;
}

absl::Status HostAccess::KeepWrites(StorageRecord& storage, const TouchedPages& touched) {
  // The pages that were not written get what the device has changed in them.
  StorageRefs family = WithAliases(storage);
  std::erase_if(family,
                [](const std::shared_ptr<StorageRecord>& member) { return member->has_writer(); });
  TG_RETURN_IF_ERROR(WriteBack(arbiter_.mu, model_->transfers, family));

  // A file that is cached in memory stays so.
  const bool cached = storage.read_only && storage.home.memory != nullptr && !storage.home.callers;
  storage.home_stale = !cached;
  absl::Status committed;
  const auto commit = [&, homes = model_->transfers.homes(), home = storage.home,
                       uses = TransferEngine::HomeUsesOf(storage)]() -> absl::StatusOr<Home> {
    committed = sync_.HostWait(uses);
    if (committed.ok() && cached) std::ranges::copy(storage.mapped->bytes(), home.memory);
    if (committed.ok()) committed = HomeAccess::Commit(*storage.mapped, touched);
    return cached ? home : homes->HomeOf(storage.mapped);
  };
  absl::StatusOr<Home> home = Unlocked(arbiter_.mu, commit);
  if (storage.removed()) return committed;
  if (!home.ok()) {
    // The contents may have moved, and the old home would give stale ones.
    TransferEngine::Discard(storage);
    return home.status();
  }

  // The next load must follow what has been submitted under leases that are still open.
  for (const std::shared_ptr<StorageRecord>& member : WithAliases(storage)) {
    for (const LeaseUse& open : member->leases) {
      if (open.stream) member->device.reads.Add(sync_.Mark(*open.stream));
    }
  }
  // Even a commit that failed may have changed some of the home.
  model_->transfers.SetHome(storage, *std::move(home));
  for (const std::shared_ptr<StorageRecord>& member : WithAliases(storage)) {
    if (WasWritten(*member, touched) || member->state == StorageState::kEmpty)
      TransferEngine::Invalidate(*member);
  }

  model_->residency.NoteStale();
  return committed;
}

}  // namespace tidegate::internal
