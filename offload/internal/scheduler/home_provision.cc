#include "tidegate/offload/internal/scheduler/home_provision.h"

#include <algorithm>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "tidegate/base/status.h"
#include "tidegate/offload/internal/host/home_access.h"

namespace tidegate::internal {
namespace {

absl::Status CopyHome(TransferEngine& transfers, const Home& to, const Home& from, Bytes size) {
  std::vector<std::byte> buffer(std::min(size, 4_MiB).count());
  for (Bytes at; at < size; at += Bytes(buffer.size())) {
    const auto piece = std::span(buffer).first(std::min(buffer.size(), (size - at).count()));
    TG_RETURN_IF_ERROR(AwaitTransfer(
        transfers.sync(), transfers.StartCopy(IoWorker::Direction::kFromHome, from, at, piece)));
    TG_RETURN_IF_ERROR(AwaitTransfer(
        transfers.sync(), transfers.StartCopy(IoWorker::Direction::kToHome, to, at, piece)));
  }
  return absl::OkStatus();
}

// Freeing a home can wait for a disk too.
void FreeUnused(Mutex& mutex, Home home) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
  Unlocked(mutex, [&] { home = {}; });
}

// Null if the storage has been removed. The pointer is valid while the mutex is held.
StorageRecord* IfPresent(const std::weak_ptr<StorageRecord>& weak) {
  const std::shared_ptr<StorageRecord> storage = weak.lock();
  return storage != nullptr && !storage->removed() ? storage.get() : nullptr;
}

// A second home for the same storage could be the one for which a tier has no room.
void AwaitOtherMakers(Mutex& mutex, const std::shared_ptr<StorageRecord>& whole)
    ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
  while (whole->makers > 0) mutex.Wait(whole->home_made);
}

// The storage may be another model's, and may be removed along with that model meanwhile.
absl::Status HouseDirty(Mutex& mutex, const std::weak_ptr<StorageRecord>& weak)
    ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
  absl::StatusOr<Home> home = MakeHome(mutex, *IfPresent(weak)->whole);
  StorageRecord* const storage = IfPresent(weak);
  const bool still_needed = storage != nullptr && TransferEngine::IsHomeless(*storage);
  if (!still_needed) {
    if (home.ok()) FreeUnused(mutex, *std::move(home));
    return absl::OkStatus();
  }
  TG_RETURN_IF_ERROR(About(*storage, "write back", home.status()));
  TransferEngine& transfers = storage->residency->transfers();
  transfers.SetHome(*storage->whole, *std::move(home));
  return storage->has_writer() ? absl::OkStatus() : transfers.Store(*storage);
}

absl::Status CacheInMemory(Mutex& mutex, const std::weak_ptr<StorageRecord>& weak)
    ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
  StorageRecord* storage = IfPresent(weak);
  std::optional<Home> home =
      Unlocked(mutex, [homes = storage->residency->transfers().homes(), size = storage->size] {
        return homes->NewHomeInMemory(size);
      });
  if (!home) return absl::OkStatus();
  storage = IfPresent(weak);
  if (storage == nullptr || !storage->residency->IsCacheable(*storage)) {
    FreeUnused(mutex, *std::move(home));
    return absl::OkStatus();
  }
  TransferEngine& transfers = storage->residency->transfers();
  transfers.SetHome(*storage, *std::move(home));
  TransferEngine::NoteWrite(*storage);
  return transfers.Store(*storage);
}

}  // namespace

absl::StatusOr<Home> MakeHome(Mutex& mutex, StorageRecord& whole) {
  const TransferEngine& transfers = whole.residency->transfers();
  // A mapped home that a forked child can still see moves before it is written.
  whole.home_stale = whole.mapped != nullptr;
  const std::weak_ptr<StorageRecord> weak = whole.weak_from_this();
  ++whole.makers;
  absl::StatusOr<Home> home =
      Unlocked(mutex,
               [homes = transfers.homes(), size = whole.size, mapped = whole.mapped,
                writes = TransferEngine::HomeWritesOf(whole)]() -> absl::StatusOr<Home> {
                 if (mapped == nullptr) return homes->NewHome(size);
                 return homes->WritableHomeOf(mapped, writes);
               });
  if (const std::shared_ptr<StorageRecord> record = weak.lock()) {
    --record->makers;
    record->home_made.notify_all();
  }
  return home;
}

absl::Status ProvideHome(Mutex& mutex, StorageRecord& storage) {
  // The reference keeps the record readable if another thread removes the storage.
  const std::shared_ptr<StorageRecord> whole = storage.whole->shared_from_this();
  TransferEngine& transfers = whole->residency->transfers();
  const auto needs_home = [&] { return !whole->removed() && TransferEngine::NeedsHome(*whole); };
  const auto needs_old_contents = [&] {
    return whole->mapped == nullptr && whole->state != StorageState::kDirty &&
           whole->state != StorageState::kEmpty;
  };
  for (AwaitOtherMakers(mutex, whole); needs_home(); AwaitOtherMakers(mutex, whole)) {
    absl::StatusOr<Home> home = MakeHome(mutex, *whole);
    TG_RETURN_IF_ERROR(About(*whole, "write back", home.status()));
    absl::Status status;
    if (needs_home() && needs_old_contents()) {
      status = Unlocked(mutex, [&, old = whole->home, size = whole->size] {
        return CopyHome(transfers, *home, old, size);
      });
    }
    if (status.ok() && needs_home()) {
      transfers.SetHome(*whole, *std::move(home));
    } else {
      FreeUnused(mutex, *std::move(home));
      TG_RETURN_IF_ERROR(About(*whole, "make a writable copy of", status));
    }
  }
  return absl::OkStatus();
}

void CacheFromFile(Mutex& mutex, StorageRecord& storage) {
  const auto in_file = [&] {
    return !storage.removed() && storage.home.checkpoint != nullptr && !storage.home_stale;
  };
  if (!in_file() || !storage.residency->caches_files()) return;
  // The reference keeps the record readable if another thread removes the storage.
  const std::shared_ptr<StorageRecord> kept = storage.shared_from_this();
  TransferEngine& transfers = storage.residency->transfers();
  std::optional<Home> home = Unlocked(mutex, [&, file = storage.home, size = storage.size] {
    std::optional<Home> made = transfers.homes()->NewHomeInMemory(size);
    if (!made) return made;
    const auto read =
        transfers.StartCopy(IoWorker::Direction::kFromHome, file, {}, {made->memory, size.count()});
    if (!AwaitTransfer(transfers.sync(), read).ok()) made.reset();
    return made;
  });
  if (!home) return;
  if (in_file()) {
    transfers.SetHome(storage, *std::move(home));
  } else {
    FreeUnused(mutex, *std::move(home));
  }
}

absl::Status HouseTheHomeless(Mutex& mutex, SharedResidency& shared) {
  absl::Status first_error;
  for (const std::weak_ptr<StorageRecord>& weak : std::exchange(shared.homeless, {})) {
    if (const StorageRecord* const listed = IfPresent(weak))
      AwaitOtherMakers(mutex, listed->whole->shared_from_this());
    const StorageRecord* const storage = IfPresent(weak);
    if (storage == nullptr) continue;
    if (TransferEngine::IsHomeless(*storage)) {
      first_error.Update(HouseDirty(mutex, weak));
    } else if (storage->residency->IsCacheable(*storage)) {
      first_error.Update(CacheInMemory(mutex, weak));
    }
  }
  return first_error;
}

}  // namespace tidegate::internal
