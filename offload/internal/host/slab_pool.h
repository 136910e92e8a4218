// Cuts an offloader's own homes out of large allocations (slabs) from an arena.
//
// Whole slabs are charged to the quota, so the arena holds no more for the pool than the quota
// allows. An empty slab goes back to the system, except for one spare. Thread-safe.

#ifndef TIDEGATE_OFFLOAD_INTERNAL_HOST_SLAB_POOL_H_
#define TIDEGATE_OFFLOAD_INTERNAL_HOST_SLAB_POOL_H_

#include <cstddef>
#include <list>
#include <memory>
#include <optional>
#include <utility>

#include "tidegate/base/bytes.h"
#include "tidegate/base/internal/mutex.h"
#include "tidegate/memory/pinned_arena.h"
#include "tidegate/offload/internal/host/free_list.h"
#include "tidegate/offload/internal/host/quota.h"

namespace tidegate::internal {

class SlabPool : public std::enable_shared_from_this<SlabPool> {
 public:
  struct Block {
    std::byte* memory = nullptr;
    bool pinned = false;
    // Frees the block, and keeps the pool alive until then.
    std::shared_ptr<const void> owner;
  };

  // REQUIRES: a shared_ptr owns it.
  SlabPool(PinnedArena arena, std::shared_ptr<Quota> quota)
      : arena_(std::move(arena)), quota_(std::move(quota)) {}
  SlabPool(const SlabPool&) = delete;
  SlabPool& operator=(const SlabPool&) = delete;
  ~SlabPool();

  Bytes limit() const { return quota_->limit(); }
  // The bytes in live blocks.
  Bytes used() const;

  // Aligned to a page. Nothing if the quota, the arena's budget or the system has no room; it never
  // waits for room. REQUIRES: `size` is whole pages, and not zero.
  std::optional<Block> Allocate(Bytes size);

 private:
  struct Slab {
    Allocation memory;
    Quota::Charge charge;
    bool pinned = false;
    FreeList free;
    Bytes used;
  };

  std::optional<Slab> NewSlab(Bytes request);
  std::optional<Block> Cut(Slab& slab, Bytes size) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void Free(Slab& slab, Interval block) ABSL_LOCKS_EXCLUDED(mu_);
  void ReleaseEmptySlabs(bool keep_spare) ABSL_LOCKS_EXCLUDED(mu_);

  PinnedArena arena_;
  const std::shared_ptr<Quota> quota_;

  mutable Mutex mu_;
  std::list<Slab> slabs_ ABSL_GUARDED_BY(mu_);
  Bytes used_ ABSL_GUARDED_BY(mu_);
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_OFFLOAD_INTERNAL_HOST_SLAB_POOL_H_
