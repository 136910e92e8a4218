// Unmaps spent extents, so that a request can have their addresses. Thread-safe.
//
// Under PyTorch's allocator only a block's own stream reuses it, so a program gets away with
// ordering another stream's use only after the free. Unmapping would turn that use into a fault, so
// it follows more work than the block's fence names:
//
//   For a request on the block's stream   all that this stream had at its first request since the
//                                         free, as plain reuse would
//   For any other request                 all that the pool's lazy streams had at some moment after
//                                         the latest such free
//
// A request waits for its own stream, once for each block, and for others no more than a moment. If
// that is not enough, the pool grows as it would around any pending block. A trim or a shortage
// goes by the fence alone, as it does for all free memory.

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
  bool may_exist() const { return locked_.spends() != settled_.load(std::memory_order_relaxed); }
  // Unmaps what it may for a request on `stream`, which is unset for the host.
  absl::Status Return(const Stream& stream, absl::Duration timeout)
      ABSL_LOCKS_EXCLUDED(mapper_.mu());

 private:
  // The work that stands between a request and the spent extents.
  struct Work {
    // These two are new since the last request.
    Fence own;
    Fence others;
    Fence all;
  };

  Work MarkWork(const Stream& stream) ABSL_LOCKS_EXCLUDED(mapper_.mu());
  bool WasAwaited(const Block& block) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mapper_.mu());

  const SyncManager& sync_;
  LockedHeap& locked_;
  Mapper& mapper_;

  // The value of LockedHeap::spends() when there were last no spent extents.
  std::atomic<uint64_t> settled_ = 0;
  // The newest point of each stream that a request of its own has waited for.
  Fence awaited_ ABSL_GUARDED_BY(mapper_.mu());
  // A mark of each of the pool's streams, and the value of LockedHeap::spends() when they were
  // taken.
  Fence all_streams_ ABSL_GUARDED_BY(mapper_.mu());
  uint64_t all_streams_at_ ABSL_GUARDED_BY(mapper_.mu()) = 0;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_MEMORY_INTERNAL_POOL_SPENT_EXTENTS_H_
