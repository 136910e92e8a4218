// Which of one model's storages are on the device, and what makes room for the next.
//
// The plan's residents stay. The other storages pass through the streaming area, where a model
// recycles its own idle copies; only when the pool is full does it take from the eviction queue
// that all models share. No call waits. Thread-compatible.

#ifndef TIDEGATE_OFFLOAD_INTERNAL_SCHEDULER_RESIDENCY_H_
#define TIDEGATE_OFFLOAD_INTERNAL_SCHEDULER_RESIDENCY_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "tidegate/memory/pool.h"
#include "tidegate/offload/internal/scheduler/eviction_queue.h"
#include "tidegate/offload/internal/scheduler/fragmentation_watch.h"
#include "tidegate/offload/internal/scheduler/prefetcher.h"
#include "tidegate/offload/internal/scheduler/storage_table.h"
#include "tidegate/offload/internal/scheduler/transfer_engine.h"
#include "tidegate/offload/plan.h"

namespace tidegate::internal {

// What the models in one budget have in common.
struct SharedResidency {
  using Rank = EvictionQueue::Rank;

  struct Eviction {
    Bytes wanted;
    Rank highest = Rank::kIdle;
    // If set, only that model's storages.
    const EvictionQueue::Owner* owner = nullptr;
    // A dirty storage with no home cannot go yet, and is put in `homeless`. It counts as freed
    // all the same, since it will soon have one. This makes other storages go in its place.
    bool skip_homeless = false;
  };

  // Returns how much it freed. A storage that cannot go is passed over, and `first_error` says why.
  Bytes Evict(const Eviction& eviction, absl::Status& first_error);

  EvictionQueue queue;
  // Storages that should be given a home as soon as the lock can be released for it.
  std::vector<std::weak_ptr<StorageRecord>> homeless;
};

class Residency final : public Prefetcher::Target {
 public:
  Residency(SharedResidency& shared, const StorageTable& table, TransferEngine& transfers,
            Pool pool, bool cache_files);

  TransferEngine& transfers() const { return transfers_; }

  // --- The plan

  // `storages` are those of plan.resident. Only ranks change here: what is no longer resident is
  // evicted when its memory is needed. Returns whether the set of residents has changed.
  bool Apply(const Plan& plan, std::span<StorageRecord* const> storages, Bytes budget);
  // Gives the residents that have none their memory, side by side.
  void LayOut();
  // Whether the residents lie so scattered that it pays to load them afresh.
  bool should_compact() const { return fragmentation_.ShouldCompact(); }
  // Evicts all that it can. Returns how much LayOut() will then want in one piece.
  Bytes EvictForCompaction();
  bool needs_layout() const { return needs_layout_; }
  // `mapped` is all that the pool has ever mapped. It is unset while other models are active.
  void EndPass(std::optional<Bytes> mapped);
  // Whether the plan moves anything in a repeated pass.
  bool streams() const { return streams_; }

  // Makes all that is not held the first to be evicted, until the next Apply().
  void Sleep();
  bool dormant() const { return dormant_; }
  // What its held storages took on the device at the last Sleep().
  Bytes held_while_dormant() const { return held_while_dormant_; }

  // --- Bringing storages in

  // Gives the storage device memory and starts its load. kResourceExhausted, with no message, means
  // that this would take waiting: for memory or, if it has some, for a home.
  absl::Status Fetch(StorageRecord& storage, Priority priority, bool to_write = false);
  // The first half of Fetch(). REQUIRES: it has no device memory.
  absl::Status GiveMemory(StorageRecord& storage, Priority priority);
  // Whether using the storage involves a home that it does not have yet.
  bool BlockedOnHome(StorageRecord& storage, bool to_write);
  void Attach(StorageRecord& storage, const Allocation& block);
  void Adopt(StorageRecord& storage, DeviceCopy copy);

  void Protect(UnitId unit, Priority why) override;
  void Unprotect(UnitId unit, Priority why) override;
  Fetched Prefetch(UnitId unit) override;
  // For a unit that is about to be removed.
  void UnprotectAll(UnitRecord& unit);
  // Whether the last prefetch failed for want of memory that may free itself.
  bool awaits_pool() const { return awaits_pool_; }
  // Whether a protected or resident storage has lost its contents on the device since the last
  // call.
  bool TakeLostPrefetch() { return std::exchange(lost_prefetch_, false); }
  // For when the storage's device copy, or an alias's, has become stale.
  void NoteStale() { lost_prefetch_ = true; }
  // Gives all storages a fresh start with prefetching, as a new order deserves.
  void ForgiveWastedPrefetches();

  // --- Leases

  // Call it whenever a storage's leases or holds have changed.
  void Requeue(StorageRecord& storage);
  static void NoteUse(StorageRecord& storage);
  // For a storage whose lease on demand has closed. Idle copies go in LRU order, but a newcomer
  // goes first unless it has been used more often than the next victim. So a scan, such as a long
  // prompt that reaches every expert, does not flush the hot ones.
  void RankByUse(StorageRecord& storage, uint64_t pass);
  // Starts the write-back of an idle storage early, so that its eviction will not have to wait.
  void WriteBehind(StorageRecord& storage);
  // Whether it would gain from moving its home from a checkpoint to memory.
  bool IsCacheable(const StorageRecord& storage) const;
  bool caches_files() const { return cache_files_; }

  // --- Sending storages out

  // REQUIRES: it is not leased, and if it is dirty it does not need a home.
  absl::Status Drop(StorageRecord& storage);
  // Drop() for the sake of other storages, which counts against prefetching this one.
  absl::Status Evict(StorageRecord& storage);
  // Makes it the next of that rank to be evicted.
  void QueueFirst(StorageRecord& storage, EvictionQueue::Rank rank);

  // What has been loaded for a second time under a plan that moves nothing: since the last
  // NewEpoch(), and in the last whole pass.
  Bytes reloaded() const { return reloaded_; }
  Bytes reloaded_in_last_pass() const { return reloaded_in_last_pass_; }
  void NewEpoch();

  uint64_t misses() const { return misses_; }
  absl::Status CheckInvariants() const;

 private:
  using Rank = EvictionQueue::Rank;

  // Unset if it cannot be evicted.
  std::optional<Rank> RankOf(const StorageRecord& storage) const;
  static Bytes AreaTakenBy(const StorageRecord& storage) {
    return storage.resident ? Bytes() : storage.device.block.size();
  }

  void ChangeProtection(UnitRecord& unit, int protections, int hints);

  SharedResidency& shared_;
  EvictionQueue::Owner owner_;
  const StorageTable& table_;
  TransferEngine& transfers_;
  const Pool pool_;
  const bool cache_files_;

  bool dormant_ = true;
  Bytes held_while_dormant_;
  bool streams_ = false;
  // The room for storages that are not resident, and what they take now.
  Bytes area_;
  Bytes in_area_;
  // What the order's prefetches leave free of the area.
  Bytes demand_area_;

  bool needs_layout_ = false;
  FragmentationWatch fragmentation_;

  bool awaits_pool_ = false;
  bool lost_prefetch_ = false;
  uint64_t misses_ = 0;

  uint64_t epoch_ = 1;
  Bytes reloaded_;
  Bytes reloaded_before_pass_;
  Bytes reloaded_in_last_pass_;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_OFFLOAD_INTERNAL_SCHEDULER_RESIDENCY_H_
