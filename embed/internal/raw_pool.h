// One device's pool, for callers who know their allocations only by address. Thread-safe.

#ifndef TIDEGATE_EMBED_INTERNAL_RAW_POOL_H_
#define TIDEGATE_EMBED_INTERNAL_RAW_POOL_H_

#include <atomic>
#include <memory>
#include <optional>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tidegate/base/internal/mutex.h"
#include "tidegate/memory/pointer_table.h"
#include "tidegate/memory/pool.h"
#include "tidegate/memory/private_pool.h"

namespace tidegate::internal {

class RawPool {
 public:
  explicit RawPool(Pool pool) : pool_(std::move(pool)), table_(pool_) {}

  Pool& pool() { return pool_; }
  PointerTable& table() { return table_; }

  // With no stream, it returns memory that no earlier work uses.
  absl::StatusOr<void*> Allocate(Bytes size, std::optional<Stream> stream);
  // Registers an allocation from a private pool, so that Free() gives it back to `owner`. The owner
  // is kept alive until then.
  absl::StatusOr<void*> KeepPrivate(const absl::StatusOr<Allocation>& allocation,
                                    std::shared_ptr<PrivatePool> owner);
  // Frees after the work so far on `stream` too, if there is one. Returns nothing if the address is
  // not from this pool.
  std::optional<absl::Status> Free(const void* address, std::optional<Stream> stream);

 private:
  Pool pool_;
  PointerTable table_;

  // Whether `private_owners_` has an entry. It is read without the lock.
  std::atomic<bool> has_private_owners_ = false;
  Mutex mu_;
  absl::flat_hash_map<const void*, std::shared_ptr<PrivatePool>> private_owners_
      ABSL_GUARDED_BY(mu_);
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_EMBED_INTERNAL_RAW_POOL_H_
