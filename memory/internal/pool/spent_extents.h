// Unmaps spent extents, so that a request can have their addresses. Thread-safe.
//
// A request on the block's own stream waits for all of that stream's work so far, which plain reuse
// would follow too. It waits only briefly. If that is not enough, the pool grows as it would around
// any pending block. Other requests take only the extents whose work is complete already, and none
// that would need a Handover.

#ifndef TIDEGATE_MEMORY_INTERNAL_POOL_SPENT_EXTENTS_H_
#define TIDEGATE_MEMORY_INTERNAL_POOL_SPENT_EXTENTS_H_

#include <atomic>
#include <cstdint>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "tidegate/memory/internal/pool/locked_heap.h"
#include "tidegate/memory/internal/pool/mapper.h"
#include "tidegate/sync/sync_manager.h"

namespace tidegate::internal {

class SpentExtents {
 public:
  // All three must outlive it.
  SpentExtents(const SyncManager& sync, LockedHeap& locked, Mapper& mapper)
      : sync_(sync), locked_(locked), mapper_(mapper) {}

  // False only if there are none.
  bool may_exist() const { return locked_.spends() != none_at_.load(std::memory_order_relaxed); }
  // Unmaps what it may for a request of the lane, which is not private.
  absl::Status Return(const LaneId& lane, absl::Duration timeout) ABSL_LOCKS_EXCLUDED(mapper_.mu());

 private:
  // The work that stands between a request and the spent extents.
  struct Work {
    Fence to_await;
    Fence to_poll;
  };

  Work MarkWork(const LaneId& lane) ABSL_LOCKS_EXCLUDED(mapper_.mu());

  const SyncManager& sync_;
  LockedHeap& locked_;
  Mapper& mapper_;

  // The value of LockedHeap::spends() when there were last no spent extents.
  std::atomic<uint64_t> none_at_ = 0;
  // The newest mark that each stream's own requests have given its spent blocks.
  Fence marked_ ABSL_GUARDED_BY(mapper_.mu());
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_MEMORY_INTERNAL_POOL_SPENT_EXTENTS_H_
