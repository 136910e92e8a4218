// Decides when free memory may leave its stream, in a pool whose blocks have undeclared users.
//
// PyTorch's and CuPy's allocators reuse a block only on its own stream. So a program may use it on
// another without saying so, provided that the first stream waits for the second before it next
// allocates. The block's fence then leaves that use out. Such a pool therefore hands nothing over
// while it can grow. In a shortage or a trim, a block goes to another lane or is unmapped only
// after the work that all streams had at some moment after its free. It is then "settled". Those
// are the lazy streams that have a lane in any pool of the budget.
//
// Until Enable() it withholds nothing. The other methods need the Mapper's lock.

#ifndef TIDEGATE_MEMORY_INTERNAL_POOL_HANDOVER_H_
#define TIDEGATE_MEMORY_INTERNAL_POOL_HANDOVER_H_

#include <atomic>

#include "absl/status/status.h"
#include "tidegate/memory/internal/pool/block.h"
#include "tidegate/memory/internal/pool/budget_state.h"
#include "tidegate/memory/internal/pool/lane.h"
#include "tidegate/memory/internal/pool/locked_heap.h"
#include "tidegate/sync/sync_manager.h"

namespace tidegate::internal {

class Handover {
 public:
  // All three must outlive it.
  Handover(SyncManager& sync, BudgetState& budget, LockedHeap& locked)
      : sync_(sync), budget_(budget), locked_(locked) {}

  void Enable() { enabled_ = true; }
  bool enabled() const { return enabled_.load(std::memory_order_relaxed); }

  // Whether giving a freed block to `lane` would be a handover. The host's lane stands for
  // unmapping too.
  bool IsNeeded(const Block& block, const LaneId& lane) const;
  bool IsSettled(const Block& block) const;

  // Polls, and settles what it can without waiting. Call it after polling for the freed blocks.
  absl::Status Settle() ABSL_LOCKS_EXCLUDED(locked_);
  // The work that keeps Settle() from going on.
  const Fence& unfinished() const { return marks_; }
  // Makes the stream wait for all the others, so that it can take blocks that are not settled.
  absl::Status OrderAfterAllStreams(const Stream& stream) ABSL_LOCKS_EXCLUDED(locked_);

 private:
  // Returns the `own` points of the blocks that are not settled.
  Fence Unsettled() ABSL_LOCKS_EXCLUDED(locked_);
  // Polls `marks_`, and settles `settling_` if none is left.
  absl::Status PollMarks();

  SyncManager& sync_;
  BudgetState& budget_;
  LockedHeap& locked_;
  std::atomic<bool> enabled_ = false;

  // A block is settled if `settled_` covers its own point. `settling_` will be added to that when
  // `marks_` is complete. New marks are taken only then, so that busy streams cannot put it off.
  Fence settled_;
  Fence settling_;
  Fence marks_;
};

// Whether the fence has the point, or a later one of its stream. The null point is in every fence.
bool Covers(const Fence& fence, Point point);

}  // namespace tidegate::internal

#endif  // TIDEGATE_MEMORY_INTERNAL_POOL_HANDOVER_H_
