// One device's pool, for callers who know their allocations only by address. Thread-safe.

#ifndef TIDEGATE_EMBED_INTERNAL_RAW_POOL_H_
#define TIDEGATE_EMBED_INTERNAL_RAW_POOL_H_

#include <memory>
#include <mutex>
#include <optional>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tidegate/memory/pointer_table.h"
#include "tidegate/memory/pool.h"
#include "tidegate/memory/private_pool.h"

namespace tidegate::internal {

class RawPool {
 public:
  explicit RawPool(Pool pool) : pool_(std::move(pool)), table_(pool_) {}

  Pool& pool() { return pool_; }
  PointerTable& table() { return table_; }

  // With no stream, memory that no earlier work uses.
  absl::StatusOr<void*> Allocate(Bytes size, std::optional<Stream> stream);
  // Makes Free() give the allocation back to `owner`, which it keeps until then.
  absl::StatusOr<void*> KeepPrivate(const absl::StatusOr<Allocation>& allocation,
                                    std::shared_ptr<PrivatePool> owner);
  // The free covers `stream` too, if there is one. Unset if the address is not in the table.
  std::optional<absl::Status> Free(const void* address, std::optional<Stream> stream);

 private:
  Pool pool_;
  PointerTable table_;

  std::mutex mu_;
  // Guarded by mu_.
  absl::flat_hash_map<const void*, std::shared_ptr<PrivatePool>> private_owners_;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_EMBED_INTERNAL_RAW_POOL_H_
