// Moves one model's storages between their homes and the device, and changes their states.
//
// It keeps the work on both copies in order and makes no decisions. No call waits: a transfer is
// queued on a stream or, if it involves a file or pageable memory or must follow one that does, on
// an I/O worker. Thread-compatible, except where a method says otherwise.

#ifndef TIDEGATE_OFFLOAD_INTERNAL_SCHEDULER_TRANSFER_ENGINE_H_
#define TIDEGATE_OFFLOAD_INTERNAL_SCHEDULER_TRANSFER_ENGINE_H_

#include <cstddef>
#include <memory>
#include <optional>
#include <source_location>
#include <span>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tidegate/memory/pool.h"
#include "tidegate/offload/internal/host/home_allocator.h"
#include "tidegate/offload/internal/scheduler/io_worker.h"
#include "tidegate/offload/internal/scheduler/storage.h"
#include "tidegate/offload/internal/wddm.h"
#include "tidegate/offload/offload_options.h"

namespace tidegate::internal {

class TransferEngine {
 public:
  struct Setup {
    std::shared_ptr<SyncManager> sync;
    Pool pool;
    std::shared_ptr<HomeAllocator> homes;
    WddmWorkaround wddm;
    bool host_accessible = false;
    // The engine retires both.
    Stream load_stream;
    Stream store_stream;
  };
  using Started = absl::StatusOr<std::shared_ptr<const Transfer>>;

  explicit TransferEngine(Setup setup);
  TransferEngine(const TransferEngine&) = delete;
  TransferEngine& operator=(const TransferEngine&) = delete;
  // REQUIRES: every storage was dropped, and all work on the homes is complete.
  ~TransferEngine();

  // --- Device memory

  // Thread-safe. Unless it is `opportunistic` it may evict and wait, so no lock may be held.
  absl::StatusOr<Allocation> Allocate(Bytes size, std::string_view label, bool opportunistic);
  // Thread-safe. Makes the pool hold this much in one piece, so that the next allocations adjoin.
  // Returns whether it could.
  bool Consolidate(Bytes size, bool opportunistic);
  // For a block that was never attached.
  void Free(const Allocation& block) { setup_.pool.Free(block).IgnoreError(); }
  // REQUIRES: it has no device copy.
  void Attach(StorageRecord& storage, const Allocation& block);
  // Makes a new storage dirty, with memory that already has its contents.
  void Adopt(StorageRecord& storage, DeviceCopy copy);
  // Stores it if it is dirty, and frees its device memory behind all the work on that.
  absl::Status Drop(StorageRecord& storage);

  // --- Homes

  // Whether the storage's home cannot be written yet. Making one may wait for a disk, so that is
  // left to the caller. See home_provision.h.
  static bool NeedsHome(const StorageRecord& storage);
  // Whether the storage has changes to write back, and no home that can take them yet.
  static bool IsHomeless(const StorageRecord& storage) {
    return storage.state == StorageState::kDirty && NeedsHome(storage);
  }
  // For a whole. The caller sees to it that no contents are lost.
  void SetHome(StorageRecord& storage, Home home);
  // The transfers that write the storage's bytes at home, through any alias; and all that use them.
  static Fence HomeWritesOf(const StorageRecord& storage);
  static Fence HomeUsesOf(const StorageRecord& storage);

  // --- Transfers

  // REQUIRES: it has device memory and is at home, and no alias is dirty.
  absl::Status Load(StorageRecord& storage);
  // Gives the loads so far an event, so that waiting for one of them waits for no later one.
  absl::Status SealLoads();
  // Starts writing it home if it is dirty. REQUIRES: it then does not need a home.
  absl::Status Store(StorageRecord& storage);
  // Updates the state from the transfers that have ended. After one that failed, the storage is as
  // it was before, so the transfer can be tried again.
  void Reap(StorageRecord& storage);

  // Copies between a storage and the caller's memory, which must outlive the transfer.
  // REQUIRES: no other alias is dirty; and to write, it has device memory or needs no home.
  Started StartRead(StorageRecord& storage, std::span<std::byte> to);
  Started StartWrite(StorageRecord& storage, std::span<const std::byte> from);
  // StartRead() for the bytes from `offset` on. Those that come from home count as loaded.
  Started StartReadAt(StorageRecord& storage, Bytes offset, std::span<std::byte> to);
  // Thread-safe. Copies between some of a home's bytes and the caller's memory.
  Started StartCopy(IoWorker::Direction direction, const Home& home, Bytes offset,
                    std::span<std::byte> memory);

  // --- What happens to the contents without a transfer

  // Makes it dirty, as work is about to write its device copy. REQUIRES: no alias is dirty.
  static void NoteWrite(StorageRecord& storage);
  // Someone else has written the home, so all device copies of those bytes are stale.
  static void NoteHomeWritten(StorageRecord& storage);
  // The same for this storage's device copy alone.
  static void Invalidate(StorageRecord& storage);
  static void Discard(StorageRecord& storage);
  // For a storage that is about to go. Its changes are worth writing home only if they can be seen
  // afterwards: through its whole, or in the caller's memory.
  static void DiscardUnlessVisible(StorageRecord& storage);
  // No graph can write it any more, so its next write-back leaves it clean.
  void NoteGraphsGone(StorageRecord& storage);

  // Adds what a use of the storage has to wait for that is not compute.
  void AddTransfers(const StorageRecord& storage, bool to_write, Fence& fence) const;
  // Tells a checker or a tracer of a use of the device copy.
  void Annotate(const StorageRecord& storage, bool written, const std::optional<Stream>& stream,
                std::source_location where = std::source_location::current()) const;

  // These are thread-safe.
  const std::shared_ptr<SyncManager>& shared_sync() const { return setup_.sync; }
  SyncManager& sync() const { return *setup_.sync; }
  const std::shared_ptr<HomeAllocator>& homes() const { return setup_.homes; }
  const WddmWorkaround& wddm() const { return setup_.wddm; }
  const Stream& load_stream() const { return setup_.load_stream; }

  // What its storages take of the pool's live bytes.
  Bytes pool_bytes() const { return pool_bytes_; }
  // Only the figures for transfers and for the device are set.
  const OffloadStats& stats() const { return stats_; }

 private:
  Started ReadDeviceCopy(StorageRecord& storage, Bytes offset, std::span<std::byte> to);
  Started ReadHome(StorageRecord& storage, Bytes offset, std::span<std::byte> to);
  // Whether a copy that follows `after` can be queued on a stream without blocking the caller.
  bool CanUseStream(const Home& home, const Fence& after) const;
  // The part of a transfer that describes the storage's home.
  static Transfer WithHomeOf(const StorageRecord& storage, Fence after);
  Transfer WithBothCopiesOf(const StorageRecord& storage, Fence after) const;
  void AddSources(StorageRecord& storage, Transfer& transfer);
  void CountIn(const StorageRecord& storage);
  // Lets go of `owner` once `uses` is complete, on a thread that holds no lock.
  void Release(std::shared_ptr<const void> owner, const Fence& uses) const;

  Setup setup_;
  const bool annotating_;
  bool unsealed_loads_ = false;
  Bytes pool_bytes_;
  OffloadStats stats_;

  IoWorker loader_;
  IoWorker storer_;
};

// Blocks until the transfer has ended, and returns its result.
absl::Status AwaitTransfer(SyncManager& sync, const TransferEngine::Started& transfer);

// Puts "cannot VERB NAME" in front of an error.
absl::Status About(const StorageRecord& storage, std::string_view verb, const absl::Status& status);

}  // namespace tidegate::internal

#endif  // TIDEGATE_OFFLOAD_INTERNAL_SCHEDULER_TRANSFER_ENGINE_H_
