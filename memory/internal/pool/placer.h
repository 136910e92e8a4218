// An allocator's slow path: finds a place for a request that no free block of its lane can serve,
// and gives memory back to the system.
//
// It tries the cheapest way first: poll for pending blocks, grow within the budget, merge blocks
// across lanes and make the stream wait, and unmap holes elsewhere. After that the budget takes
// over, to wait or evict. It owns the Backing, and is the only part that maps or unmaps.
//
// Thread-safe. One thread at a time changes the layout, and holds `mu_` across its driver calls.
// It takes the heap's spin locks only for the bookkeeping in between, so the fast paths go on.

#ifndef TIDEGATE_MEMORY_INTERNAL_POOL_PLACER_H_
#define TIDEGATE_MEMORY_INTERNAL_POOL_PLACER_H_

#include <atomic>
#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tidegate/base/internal/mutex.h"
#include "tidegate/memory/allocation.h"
#include "tidegate/memory/internal/pool/backing.h"
#include "tidegate/memory/internal/pool/budget_state.h"
#include "tidegate/memory/internal/pool/locked_heap.h"
#include "tidegate/memory/internal/pool/pauser.h"
#include "tidegate/memory/internal/pool/placement_search.h"
#include "tidegate/sync/sync_manager.h"

namespace tidegate::internal {

class Placer final : public BudgetClient {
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

  // `locked` must outlive it.
  Placer(std::shared_ptr<SyncManager> sync, std::shared_ptr<BudgetState> budget,
         std::unique_ptr<Backing> backing, LockedHeap& locked);
  Placer(const Placer&) = delete;
  Placer& operator=(const Placer&) = delete;
  // It does not block: the memory goes back when the work on it is complete.
  ~Placer() override;

  // Meets the request, waiting for the budget if the request's options allow.
  absl::Status Serve(Request request) ABSL_LOCKS_EXCLUDED(mu_);

  // These are as in Pool.
  absl::StatusOr<Bytes> Trim() ABSL_LOCKS_EXCLUDED(mu_);
  absl::StatusOr<std::span<std::byte>> Range() ABSL_LOCKS_EXCLUDED(mu_);
  std::vector<BlockInfo> Blocks() ABSL_LOCKS_EXCLUDED(mu_);
  absl::Status CheckInvariants() ABSL_LOCKS_EXCLUDED(mu_);

  absl::StatusOr<Bytes> Shrink(Bytes wanted) override ABSL_LOCKS_EXCLUDED(mu_);
  Bytes Releasable() override ABSL_LOCKS_EXCLUDED(mu_);
  void AddUsage(Usage& usage) override;

  const Backing& backing() const { return const_backing_; }
  Pauser& pauser() { return pauser_; }

  // --- For the Pauser. A frozen placer refuses requests and leaves the layout alone, and the
  // heap's blocks need not be mapped.

  // kUnimplemented if the memory comes in segments.
  absl::Status Freeze() ABSL_LOCKS_EXCLUDED(mu_);
  // REQUIRES: all of the heap's blocks are mapped.
  void Thaw() ABSL_LOCKS_EXCLUDED(mu_);
  bool frozen() const { return frozen_.load(std::memory_order_relaxed); }
  absl::Status CheckNotFrozen() const;
  // These take a whole run of neighbouring blocks. The first credits the budget, and the second
  // REQUIRES that the caller has charged it.
  absl::Status UnmapFrozen(std::span<std::byte> run) ABSL_LOCKS_EXCLUDED(mu_);
  absl::Status MapFrozen(std::span<std::byte> run, const Ranges& blocks) ABSL_LOCKS_EXCLUDED(mu_);
  // Turns into holes what Trim() would unmap, and returns how much more it could once all pending
  // work is complete. REQUIRES: nothing is mapped.
  absl::StatusOr<Bytes> ShedFrozen() ABSL_LOCKS_EXCLUDED(mu_);

 private:
  // Reserves the address range, if that has not been done yet.
  absl::Status ReserveOnce() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // Does all that needs no wait. Returns nothing if the request was met.
  absl::StatusOr<std::optional<Shortfall>> Attempt(Request& request)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  // Each of these three steps returns whether it met the request.

  // Looks in the lane's free index, after polling for pending blocks if that is worthwhile. It
  // locks only the request's shard.
  absl::StatusOr<bool> TryIndex(Request& request);
  // Merges neighbouring blocks and maps holes. If `cheaply`, it takes only blocks that need no
  // wait. `best` gets the place that came closest.
  absl::StatusOr<bool> TryPlace(Request& request, bool cheaply, std::optional<Placement>& best)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // Allocates a new segment, for a backing that cannot map.
  absl::StatusOr<bool> TrySegment(Request& request) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  // Unmaps the spent extents, so that a request can have their addresses. It waits for their work,
  // but only once and briefly. If that is not enough, the pool grows as it would around any pending
  // block.
  absl::Status ReturnSpent(const Request& request) ABSL_LOCKS_EXCLUDED(mu_);
  // Whether to search across lanes before growing. Blocks of different lanes do not merge, so when
  // much is free, it may be in pieces that would fit `size` together.
  bool IsScattered(Bytes size) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_, locked_);
  // Maps the claim's holes, and makes the request's stream wait for the claim's fence. Returns
  // false if there is no room after all.
  absl::StatusOr<bool> Prepare(Claim& claim, Request& request, Bytes to_map)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // Counts `size` bytes that the backing was asked for with the result `status`. Returns false if
  // the system has no room.
  absl::StatusOr<bool> NoteGrowth(Request& request, Bytes size, const absl::Status& status)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // Gives up to about `wanted` free bytes outside `keep` back to the system, and returns how many.
  absl::StatusOr<Bytes> Release(Bytes wanted, const BlockRange& keep)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  // The same for the ranges that `find` returns.
  absl::StatusOr<Bytes> Release(
      absl::FunctionRef<std::vector<BlockRange>(const PlacementSearch&)> find)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  // Asks the driver about each point, so that what has finished becomes known as complete.
  absl::Status Poll(const Fence& fence) ABSL_LOCKS_EXCLUDED(locked_);
  // Finds out whether another stream is done with a block that would do for the request.
  absl::Status PollCandidates(const Request& request) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  absl::Status PollEverything() ABSL_LOCKS_EXCLUDED(locked_);
  // Returns a fence that covers all freed blocks, leaving out the free index of `except`.
  Fence FreedFence(const Lane* except = nullptr) ABSL_LOCKS_EXCLUDED(locked_);
  // Whether no freed block waits for work that can still complete.
  bool IsIdle() ABSL_LOCKS_EXCLUDED(locked_);
  Shortfall Measure(const Request& request, Bytes to_map) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // How much more can be mapped, within both the budget and the request's ceiling.
  Bytes Headroom(const Request& request) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  bool in_segments() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) { return !range_ || range_->empty(); }
  const Backing::Traits& traits() const { return const_backing_.traits(); }
  PlacementSearch search() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(locked_) {
    return {locked_.heap(), *sync_, const_backing_};
  }

  const std::shared_ptr<SyncManager> sync_;
  const std::shared_ptr<BudgetState> budget_;
  LockedHeap& locked_;
  // The same object as `backing_`. Its const methods need no lock.
  const Backing& const_backing_;

  // Taken before the heap's lock.
  Mutex mu_;
  std::unique_ptr<Backing> backing_ ABSL_GUARDED_BY(mu_);
  // The addresses to map into. Unset until the first request, and empty for segments.
  std::optional<std::span<std::byte>> range_ ABSL_GUARDED_BY(mu_);
  // The bytes that have been taken from the backing and not given back.
  Bytes reserved_ ABSL_GUARDED_BY(mu_);
  // The pool's size when a search across lanes last failed. That search visits every free block,
  // so the pool grows by 1/16 before it searches again.
  Bytes reserved_at_failed_search_ ABSL_GUARDED_BY(mu_);
  // Whether an extent has been spent since the last Trim(). Large blocks then come and go, and
  // would each be mapped twice, so they get no extents.
  bool reuses_large_blocks_ ABSL_GUARDED_BY(mu_) = false;
  // It is read without the lock, but changes only under it.
  std::atomic<bool> frozen_ = false;
  // The bytes of the heap's blocks that a pause has unmapped.
  Bytes absent_ ABSL_GUARDED_BY(mu_);

  Pauser pauser_;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_MEMORY_INTERNAL_POOL_PLACER_H_
