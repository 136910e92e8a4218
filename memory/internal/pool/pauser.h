// Pauses a pool and resumes it: takes the physical memory away from under its blocks, and puts
// memory back at the same addresses.
//
//              Pause()                 the work is complete, and the contents are saved
//   running ------------> frozen -----------------------------------------------------> paused
//      ^                    |                                                             |
//      +------ an error ----+                                                             |
//      +------------------------------------ Resume() ------------------------------------+
//
// The heap goes on describing the blocks as if they were mapped, so a free needs no special case.
// Resume() first drops from the heap the granules that have become free, and maps only the rest.
//
// Thread-safe. One thread at a time pauses or resumes.

#ifndef TIDEGATE_MEMORY_INTERNAL_POOL_PAUSER_H_
#define TIDEGATE_MEMORY_INTERNAL_POOL_PAUSER_H_

#include <atomic>
#include <memory>
#include <optional>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tidegate/base/internal/blocking.h"
#include "tidegate/base/internal/spin_lock.h"
#include "tidegate/memory/internal/pool/budget_state.h"
#include "tidegate/memory/internal/pool/locked_heap.h"
#include "tidegate/memory/internal/pool/saved_contents.h"
#include "tidegate/memory/pause_options.h"
#include "tidegate/sync/sync_manager.h"

namespace tidegate::internal {

class Mapper;

class Pauser {
 public:
  // All four must outlive it.
  Pauser(SyncManager& sync, BudgetState& budget, LockedHeap& locked, Mapper& mapper)
      : sync_(sync), budget_(budget), locked_(locked), mapper_(mapper) {}
  Pauser(const Pauser&) = delete;
  Pauser& operator=(const Pauser&) = delete;
  ~Pauser();

  // These are as in Pool.
  absl::Status Pause(const PauseOptions& options) ABSL_LOCKS_EXCLUDED(turn_);
  absl::Status Resume(absl::Duration timeout) ABSL_LOCKS_EXCLUDED(turn_);
  Bytes saved() const { return saved_size_; }

  // Drops the saved contents of blocks that have been freed, unless a pause or a resume is under
  // way. An evictor may call it from inside Resume().
  void Trim();

  // Makes later pauses wait for work that the heap does not know of, such as that of a blob's view.
  void NoteWork(const Fence& work) ABSL_LOCKS_EXCLUDED(work_lock_);

  // Whether a pause is under way, which is about to give all of the pool's memory back.
  bool pausing() const { return pausing_; }

  // For the pool's destructor: what is still mapped in spite of a pause, and the pauser's own work
  // on the memory. The first is unset if nothing has been unmapped.
  std::optional<Ranges> still_mapped() const ABSL_NO_THREAD_SAFETY_ANALYSIS {
    return still_mapped_;
  }
  Fence copies() const ABSL_NO_THREAD_SAFETY_ANALYSIS { return copies_; }

 private:
  // The right to change the pauser's state. Its holder waits and runs evictors, so unlike a mutex
  // it may be tried by the thread that has it, and a wait for it has a timeout.
  class ABSL_LOCKABLE Turn {
   public:
    bool TryTake() { return !taken_.exchange(true, std::memory_order_acquire); }
    // False if the timeout passes first.
    bool Take(Clock& clock, absl::Duration timeout);
    void Give();
    void AssertHeld() const ABSL_ASSERT_EXCLUSIVE_LOCK() {}

   private:
    std::atomic<bool> taken_ = false;
    Notifier given_;
  };

  // Takes the turn, and returns what is left of the timeout.
  absl::StatusOr<absl::Duration> TakeTurn(const char* verb, absl::Duration timeout);
  absl::Status AwaitWork(const Fence& uses, absl::Duration timeout)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(turn_);
  absl::Status Save() ABSL_EXCLUSIVE_LOCKS_REQUIRED(turn_);
  // Runs `submit` with a stream of its own, and waits for that stream.
  absl::Status RunCopies(absl::FunctionRef<absl::Status(StreamHandle)> submit)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(turn_);
  // Unmaps what is still mapped. After an error it can be called again.
  absl::Status UnmapAll() ABSL_EXCLUSIVE_LOCKS_REQUIRED(turn_);
  // Maps all that the blocks need, or nothing. Returns nothing if it did.
  absl::StatusOr<std::optional<Shortfall>> TryToMap() ABSL_EXCLUSIVE_LOCKS_REQUIRED(turn_);
  // Lets the pool run again. REQUIRES: its memory is mapped and holds its contents.
  absl::Status Thaw() ABSL_EXCLUSIVE_LOCKS_REQUIRED(turn_);

  // Whether the block's contents matter: it is live, or a graph that uses it may be launched again.
  bool IsHeld(const BlockUse& block) const;
  Ranges HeldRanges(const std::vector<BlockUse>& blocks) const;
  // These tell the race checker that the copies may touch all held blocks, and then whose the
  // blocks are. The checker and the tracer forget a block when its memory is unmapped.
  void AnnounceCopies(const std::vector<BlockUse>& blocks) const;
  void AnnounceOwners(bool remapped) const;

  SyncManager& sync_;
  BudgetState& budget_;
  LockedHeap& locked_;
  Mapper& mapper_;

  std::atomic<bool> pausing_ = false;
  std::atomic<Bytes> saved_size_;

  // Held for the whole of a pause or a resume, and taken before the mapper's lock.
  Turn turn_;
  // Set while the pool is paused. It is empty, except after an error or during a call.
  std::optional<Ranges> still_mapped_ ABSL_GUARDED_BY(turn_);
  std::unique_ptr<SavedContents> saved_ ABSL_GUARDED_BY(turn_);
  // The copies to and from `saved_`. They are complete unless waiting for them failed.
  Fence copies_ ABSL_GUARDED_BY(turn_);
  // What the last attempt to resume needed, and whether the device itself refused it.
  Bytes needed_ ABSL_GUARDED_BY(turn_);
  bool device_full_ ABSL_GUARDED_BY(turn_) = false;

  SpinLock work_lock_;
  Fence work_ ABSL_GUARDED_BY(work_lock_);
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_MEMORY_INTERNAL_POOL_PAUSER_H_
