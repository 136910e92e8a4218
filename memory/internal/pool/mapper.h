// The memory that an allocator has from the system. It owns the Backing, and is the only part that
// maps or unmaps. It gives memory back for the Placer, the budget, a trim or a pause.
//
// Thread-safe. One thread at a time changes the layout, and holds mu() across its driver calls. It
// takes the heap's spin locks only for the bookkeeping in between, so the fast paths go on.

#ifndef TIDEGATE_MEMORY_INTERNAL_POOL_MAPPER_H_
#define TIDEGATE_MEMORY_INTERNAL_POOL_MAPPER_H_

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "tidegate/base/internal/mutex.h"
#include "tidegate/memory/allocation.h"
#include "tidegate/memory/internal/pool/backing.h"
#include "tidegate/memory/internal/pool/budget_state.h"
#include "tidegate/memory/internal/pool/handover.h"
#include "tidegate/memory/internal/pool/locked_heap.h"
#include "tidegate/memory/internal/pool/pauser.h"
#include "tidegate/memory/internal/pool/placement_search.h"
#include "tidegate/sync/sync_manager.h"

namespace tidegate::internal {

class Mapper final : public BudgetClient {
 public:
  // `locked` must outlive it.
  Mapper(std::shared_ptr<SyncManager> sync, std::shared_ptr<BudgetState> budget,
         std::unique_ptr<Backing> backing, LockedHeap& locked);
  Mapper(const Mapper&) = delete;
  Mapper& operator=(const Mapper&) = delete;
  // It does not block: the memory goes back when the work on it is complete.
  ~Mapper() override;

  // These are as in Pool.
  absl::StatusOr<Bytes> Trim() ABSL_LOCKS_EXCLUDED(mu_);
  absl::StatusOr<std::span<std::byte>> Range() ABSL_LOCKS_EXCLUDED(mu_);
  std::vector<BlockInfo> Blocks() ABSL_LOCKS_EXCLUDED(mu_);
  absl::Status CheckInvariants() ABSL_LOCKS_EXCLUDED(mu_);

  absl::StatusOr<Bytes> Shrink(Bytes wanted) override ABSL_LOCKS_EXCLUDED(mu_);
  Bytes Releasable() override ABSL_LOCKS_EXCLUDED(mu_);
  void AddUsage(Usage& usage) override;
  Fence MarkStreams(const SyncManager& sync) override ABSL_LOCKS_EXCLUDED(locked_);

  const Backing& backing() const { return const_backing_; }
  Pauser& pauser() { return pauser_; }
  Handover& handover() { return handover_; }

  // --- For the Placer

  // Is taken before the heap's locks.
  Mutex& mu() const ABSL_LOCK_RETURNED(mu_) { return mu_; }
  // Reserves the address range, if that has not been done yet.
  absl::Status ReserveOnce() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  bool in_segments() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) { return !range_ || range_->empty(); }
  Bytes reserved() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) { return reserved_; }
  // How often memory has been given back.
  uint64_t releases() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) { return releases_; }

  // These two REQUIRE that the caller has charged the budget. `block`, which may reach beyond the
  // hole or be empty, gets extents if they are likely to pay.
  absl::Status Map(std::span<std::byte> hole, std::span<std::byte> block)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  absl::StatusOr<std::byte*> AllocateSegment(Bytes size) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // Gives up to about `wanted` free bytes outside `keep` back to the system, and returns how many.
  absl::StatusOr<Bytes> Release(Bytes wanted, const BlockRange& keep)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // Gives back the ranges that `find` returns.
  absl::StatusOr<Bytes> Release(
      absl::FunctionRef<std::vector<BlockRange>(const PlacementSearch&)> find)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // Large blocks come and go, and would each be mapped twice. So until the next Trim() they get no
  // extents.
  void StopMappingExtents() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) { maps_extents_ = false; }

  // Asks the driver about each point, so that what has finished becomes known as complete.
  absl::Status Poll(const Fence& fence) ABSL_LOCKS_EXCLUDED(locked_);
  // Polls, and waits up to `timeout` for the work that is queued on streams. Work that is still
  // unfinished then is no error.
  absl::Status Await(Fence fence, absl::Duration timeout) ABSL_LOCKS_EXCLUDED(locked_);
  // Polls for all freed blocks, and lets the Handover settle them.
  absl::Status PollEverything() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) ABSL_LOCKS_EXCLUDED(locked_);
  // Returns a fence that covers all freed blocks, leaving out the free index of `except`.
  Fence FreedFence(const Lane* except = nullptr) ABSL_LOCKS_EXCLUDED(locked_);
  // REQUIRES: mu() and the heap are locked for as long as the result is used.
  PlacementSearch search() const ABSL_NO_THREAD_SAFETY_ANALYSIS {
    // No work can use paused memory.
    return {locked_.heap(), *sync_, const_backing_, frozen() ? nullptr : &handover_};
  }

  // --- For the Pauser. A frozen mapper refuses requests and leaves the layout alone, and the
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
  void NoteGrowth(Bytes size) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  const Backing::Traits& traits() const { return const_backing_.traits(); }

  const std::shared_ptr<SyncManager> sync_;
  const std::shared_ptr<BudgetState> budget_;
  LockedHeap& locked_;
  // The same object as `backing_`. Its const methods need no lock, except for extents().
  const Backing& const_backing_;

  mutable Mutex mu_;
  std::unique_ptr<Backing> backing_ ABSL_GUARDED_BY(mu_);
  // The addresses to map into. Unset until the first request, and empty for segments.
  std::optional<std::span<std::byte>> range_ ABSL_GUARDED_BY(mu_);
  // The bytes that have been taken from the backing and not given back.
  Bytes reserved_ ABSL_GUARDED_BY(mu_);
  uint64_t releases_ ABSL_GUARDED_BY(mu_) = 0;
  bool maps_extents_ ABSL_GUARDED_BY(mu_) = true;
  // It is read without the lock, but changes only under it.
  std::atomic<bool> frozen_ = false;
  // The bytes of the heap's blocks that a pause has unmapped.
  Bytes absent_ ABSL_GUARDED_BY(mu_);

  Handover handover_;
  Pauser pauser_;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_MEMORY_INTERNAL_POOL_MAPPER_H_
