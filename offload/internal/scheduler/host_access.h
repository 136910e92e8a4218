// The host's own access to one offloader's storages: reading and writing them, and sending them
// home. Offloader documents each call. Thread-safe.

#ifndef TIDEGATE_OFFLOAD_INTERNAL_SCHEDULER_HOST_ACCESS_H_
#define TIDEGATE_OFFLOAD_INTERNAL_SCHEDULER_HOST_ACCESS_H_

#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tidegate/io/page_map.h"
#include "tidegate/offload/internal/scheduler/arbiter.h"
#include "tidegate/offload/internal/scheduler/model.h"

namespace tidegate::internal {

class HostAccess {
 public:
  HostAccess(Arbiter& arbiter, Model& model, Pool pool)
      : arbiter_(arbiter), model_(&model), sync_(model.transfers.sync()), pool_(std::move(pool)) {}

  absl::Status Read(StorageId id, std::span<std::byte> to) ABSL_LOCKS_EXCLUDED(arbiter_.mu);
  absl::Status ReadRows(StorageId id, Bytes row_size, std::span<const uint64_t> rows,
                        std::span<std::byte> to) ABSL_LOCKS_EXCLUDED(arbiter_.mu);
  absl::Status Write(StorageId id, std::span<const std::byte> from)
      ABSL_LOCKS_EXCLUDED(arbiter_.mu);
  absl::Status Discard(StorageId id) ABSL_LOCKS_EXCLUDED(arbiter_.mu);
  absl::Status SendHome(StorageId id) ABSL_LOCKS_EXCLUDED(arbiter_.mu);
  absl::Status Flush(StorageId id) ABSL_LOCKS_EXCLUDED(arbiter_.mu);
  absl::Status Reload(StorageId id) ABSL_LOCKS_EXCLUDED(arbiter_.mu);
  absl::StatusOr<size_t> TakeWrites(std::optional<std::span<const StorageId>> ids)
      ABSL_LOCKS_EXCLUDED(arbiter_.mu);
  absl::Status FlushAll() ABSL_LOCKS_EXCLUDED(arbiter_.mu);
  absl::Status Park() ABSL_LOCKS_EXCLUDED(arbiter_.mu);

 private:
  // The storage, unless it or an alias is leased. With `size`, it must have that many bytes.
  absl::StatusOr<StorageRecord*> FindUnleased(StorageId id,
                                              std::optional<size_t> size = std::nullopt)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(arbiter_.mu);
  // The same, once the write-backs of its aliases have begun.
  absl::StatusOr<StorageRecord*> FindCoherent(StorageId id, size_t size, bool to_write)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(arbiter_.mu);
  // Like FindCoherent() to read, but only a lease that writes is in the way.
  absl::StatusOr<StorageRecord*> FindReadable(StorageId id)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(arbiter_.mu);
  absl::Status Await(const TransferEngine::Started& transfer)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(arbiter_.mu);
  absl::Status KeepWrites(StorageRecord& storage, const TouchedPages& touched)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(arbiter_.mu);

  Arbiter& arbiter_;
  Model* const model_ ABSL_PT_GUARDED_BY(arbiter_.mu);
  SyncManager& sync_;
  Pool pool_;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_OFFLOAD_INTERNAL_SCHEDULER_HOST_ACCESS_H_
