// The two copies of each storage: gives one device memory, fills it, writes it home and drops it.
//
// It keeps the work on both copies in order, and leaves every decision to the scheduler. Nothing
// blocks unless it says so. Thread-compatible.

#ifndef TIDEGATE_OFFLOAD_INTERNAL_RESIDENCE_H_
#define TIDEGATE_OFFLOAD_INTERNAL_RESIDENCE_H_

#include <cstddef>
#include <memory>
#include <optional>
#include <source_location>
#include <span>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tidegate/offload/internal/host/home_allocator.h"
#include "tidegate/offload/internal/host/staging.h"
#include "tidegate/offload/internal/mover.h"
#include "tidegate/runtime/runtime.h"

namespace tidegate::internal {

struct Copies {
  bool has_memory() const { return memory.data() != nullptr; }
  std::span<std::byte> bytes() const { return {memory.data(), size.count()}; }
  // All work on the device copy.
  Fence uses() const;
  absl::Status CheckContents() const;
  // The device copy is now the only one.
  void NoteWrite();
  // Neither copy has contents any more.
  void Forget();

  std::string name;
  Bytes size;
  Bytes footprint;

  Allocation memory;
  // Whether each copy has the contents, or will once the transfers that have begun end.
  bool on_device = false;
  bool at_home = false;
  // A graph writes the device copy, at launches that take no lease.
  bool written_by_graph = false;
  // The work on the device copy. `last_write` starts as the memory's birth.
  Fence last_write;
  Fence reads;

  Home home;
  std::shared_ptr<MappedHome> mapped;
  // The work on the home.
  Point stored;
  Point loaded;
  // A mover's transfers, until they are known to have gone well.
  std::shared_ptr<const Transfer> loading;
  std::shared_ptr<const Transfer> storing;
};

class Residence {
 public:
  Residence(Runtime& runtime, Pool pool, std::shared_ptr<HomeAllocator> homes,
            const OffloadOptions& options, const Stream& in, const Stream& out);
  Residence(const Residence&) = delete;
  Residence& operator=(const Residence&) = delete;
  // REQUIRES: every storage was dropped, and all work on the homes is complete.
  ~Residence();

  // It blocks while pending frees would make room, unless told not to.
  absl::Status Allocate(Copies& copies, bool may_wait);
  // Makes the pool hold this much in one piece if it can, so that the next allocations adjoin.
  void Consolidate(Bytes size);

  // REQUIRES: it has memory, and its home alone has the contents.
  absl::Status Load(Copies& copies);
  // Gives the loads so far an event, so that waiting for them waits for no later one.
  absl::Status SealLoads();
  // Blocks until those that were copied on a stream have ended.
  absl::Status AwaitLoadStream() { return sync_->HostWait(in_); }
  // Blocks for up to `timeout` until a mover's load has ended. If that failed, it can be tried
  // again.
  absl::Status AwaitLoad(Copies& copies, absl::Duration timeout);

  // Adds what a use has to follow that is not compute: the memory's birth, and transfers.
  void AddTransfers(const Copies& copies, bool to_write, Fence& fence) const;

  // Starts writing it home, unless the home has the contents.
  absl::Status Store(Copies& copies);
  // Blocks until the home has what it will get. If that failed, it can be tried again.
  absl::Status AwaitStore(Copies& copies);
  // Stores it, and frees its memory behind all the work on that.
  absl::Status Drop(Copies& copies);

  // These block.
  absl::Status Read(Copies& copies, std::span<std::byte> to);
  absl::Status Write(Copies& copies, std::span<const std::byte> from);

  void Annotate(const Copies& copies, bool written, const std::optional<Stream>& stream,
                std::source_location where = std::source_location::current()) const;

  HomeAllocator& homes() { return *homes_; }
  Bytes on_device() const { return stats_.on_device; }
  OffloadStats stats() const;

 private:
  bool CopiesOnAStream(const Home& home) const {
    return home.memory != nullptr && (home.pinned || host_accessible_);
  }
  // Forgets transfers that have ended well, and what those that failed would have given.
  void Reap(Copies& copies);
  absl::Status MakeHomeWritable(Copies& copies);
  absl::Status Await(const absl::StatusOr<std::shared_ptr<const Transfer>>& transfer);

  const std::shared_ptr<SyncManager> sync_;
  Pool pool_;
  const bool host_accessible_;
  const bool annotating_;
  const bool cache_files_;
  // All device memory is allocated on `in_`.
  const Stream in_;
  const Stream out_;
  bool unsealed_loads_ = false;
  OffloadStats stats_;

  const std::shared_ptr<HomeAllocator> homes_;
  Mover loader_;
  Mover storer_;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_OFFLOAD_INTERNAL_RESIDENCE_H_
