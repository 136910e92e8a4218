// An allocator's slow path: finds a place for a request that the fast path could not serve.
//
// It tries the cheapest way first: poll for pending blocks, grow within the budget, merge blocks
// across lanes and make the stream wait, and unmap holes elsewhere. After that the budget takes
// over, to wait or evict. Thread-safe.

#ifndef TIDEGATE_MEMORY_INTERNAL_POOL_PLACER_H_
#define TIDEGATE_MEMORY_INTERNAL_POOL_PLACER_H_

#include <cstdint>
#include <optional>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tidegate/memory/allocation.h"
#include "tidegate/memory/internal/pool/budget_state.h"
#include "tidegate/memory/internal/pool/locked_heap.h"
#include "tidegate/memory/internal/pool/mapper.h"
#include "tidegate/memory/internal/pool/placement_search.h"
#include "tidegate/memory/internal/pool/spent_extents.h"
#include "tidegate/sync/sync_manager.h"

namespace tidegate::internal {

class Placer {
 public:
  struct Request {
    // The size, rounded up to the alignment.
    Bytes size;
    const AllocateOptions& options;
    LaneId lane;
    // The result. The caller sets its size, and Serve() sets the rest.
    Allocation& allocation;
    // If true, the request adds a free segment of its own and allocates nothing.
    bool new_segment = false;

    // Serve() sets the rest.

    Shard* shard = nullptr;
    // The most that can be mapped: the device's memory, or less once the device has refused.
    Bytes ceiling;
    // Whether the shard has just been polled for this request.
    bool polled = false;
  };

  // All four must outlive it.
  Placer(SyncManager& sync, BudgetState& budget, LockedHeap& locked, Mapper& mapper)
      : sync_(sync),
        budget_(budget),
        locked_(locked),
        mapper_(mapper),
        spent_(sync, locked, mapper) {}
  Placer(const Placer&) = delete;
  Placer& operator=(const Placer&) = delete;

  // Meets the request, waiting for the budget if the request's options allow.
  absl::Status Serve(Request request) ABSL_LOCKS_EXCLUDED(mapper_.mu());

 private:
  // Does all that needs no wait. Returns nothing if the request was met.
  absl::StatusOr<std::optional<Shortfall>> Attempt(Request& request)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mapper_.mu());

  // Each of these three steps returns whether it met the request.

  // Looks in the lane's free index, after polling for pending blocks if that is worthwhile. It
  // locks only the request's shard.
  absl::StatusOr<bool> TryIndex(Request& request);
  // Merges neighbouring blocks and maps holes. If `cheaply`, it takes only blocks that need no
  // wait. `best` gets the place that came closest.
  absl::StatusOr<bool> TryPlace(Request& request, bool cheaply, std::optional<Placement>& best)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mapper_.mu());
  // Allocates a new segment, for a backing that cannot map.
  absl::StatusOr<bool> TrySegment(Request& request) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mapper_.mu());

  // Whether to search across lanes before growing. Blocks of different lanes do not merge, so when
  // much is free, it may be in pieces that would fit `size` together.
  bool IsScattered(Bytes size) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mapper_.mu(), locked_);
  // Maps the claim's holes, and makes the request's stream wait for the claim's fence. Returns
  // false if there is no room after all.
  absl::StatusOr<bool> Prepare(Claim& claim, Request& request, const Placement& place)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mapper_.mu());
  // Handles the error with which `size` more bytes were refused. Returns false if the system has no
  // room.
  absl::StatusOr<bool> Refused(Request& request, Bytes size, const absl::Status& error)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mapper_.mu());

  // Finds out whether another stream is done with a block that would do for the request.
  absl::Status PollCandidates(const Request& request) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mapper_.mu());
  // Whether no freed block waits for work that can still complete.
  bool IsIdle() ABSL_LOCKS_EXCLUDED(locked_);
  Shortfall Measure(const Request& request, Bytes to_map)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mapper_.mu());
  // How much more can be mapped, within both the budget and the request's ceiling.
  Bytes Headroom(const Request& request) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mapper_.mu());

  const Backing::Traits& traits() const { return mapper_.backing().traits(); }

  SyncManager& sync_;
  BudgetState& budget_;
  LockedHeap& locked_;
  Mapper& mapper_;
  SpentExtents spent_;

  // The pool when a search across lanes last failed. That search visits every free block, so the
  // pool grows by 1/16 or gives memory back before it searches again.
  struct FailedSearch {
    Bytes reserved;
    uint64_t releases = 0;
  };
  FailedSearch failed_search_ ABSL_GUARDED_BY(mapper_.mu());
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_MEMORY_INTERNAL_POOL_PLACER_H_
