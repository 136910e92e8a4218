// One offloader's client of a HostStore: it makes the offloader's own homes, within the limits of
// its OffloadOptions, and tells it where a mapped home's bytes are.
//
// A home is freed when the last copy of its `owner` dies, on any thread, and may outlive the
// allocator. Thread-safe.

#ifndef TIDEGATE_OFFLOAD_INTERNAL_HOST_HOME_ALLOCATOR_H_
#define TIDEGATE_OFFLOAD_INTERNAL_HOST_HOME_ALLOCATOR_H_

#include <deque>
#include <memory>
#include <optional>

#include "absl/status/statusor.h"
#include "tidegate/base/bytes.h"
#include "tidegate/base/internal/mutex.h"
#include "tidegate/memory/pinned_arena.h"
#include "tidegate/offload/internal/host/home.h"
#include "tidegate/offload/internal/host/quota.h"
#include "tidegate/offload/internal/host/staging.h"
#include "tidegate/offload/mapped_home.h"
#include "tidegate/offload/offload_options.h"
#include "tidegate/runtime/runtime.h"

namespace tidegate::internal {

class HostStore;
class PinTable;
class SlabPool;

class HomeAllocator {
  // How the pinned limit is divided.
  struct PinnedLimits {
    Bytes staging;
    Bytes homes;
  };

 public:
  static absl::StatusOr<std::shared_ptr<HomeAllocator>> Create(Runtime& runtime,
                                                               const OffloadOptions& options);

  HomeAllocator(Runtime& runtime, const OffloadOptions& options, std::shared_ptr<HostStore> store,
                const PinnedArena& arena, PinnedLimits limits);

  Staging& staging() { return staging_; }
  // The home that transfers use for a mapped home, until its contents move.
  absl::StatusOr<Home> HomeOf(const std::shared_ptr<MappedHome>& mapped);

  // The same for a home that transfers are about to write. It waits for `writes`, the earlier ones.
  absl::StatusOr<Home> WritableHomeOf(const std::shared_ptr<MappedHome>& mapped,
                                      const Fence& writes);

  // A new home starts on a page and owns its last page. It is in pinned memory, pageable memory or
  // the spill file, whichever is the first with room. A full disk shows here, while the device copy
  // is still there. NewHome() waits for retired homes before it fails.
  std::optional<Home> NewHomeInMemory(Bytes size);
  absl::StatusOr<Home> NewHome(Bytes size);
  // Lets go of a home's `owner` once `uses` is complete, on a thread that holds no lock.
  void Retire(std::shared_ptr<const void> owner, const Fence& uses);

  // Adds what this offloader's own homes and staging hold.
  void AddTo(OffloadStats& stats) const;

 private:
  class Retired;

  absl::StatusOr<Home> TryNewHome(Bytes size);
  absl::Status Await(const Fence& transfers) const;

  const std::shared_ptr<SyncManager> sync_;
  const std::shared_ptr<HostStore> store_;
  Staging staging_;
  const std::shared_ptr<SlabPool> pinned_;
  const std::shared_ptr<SlabPool> pageable_;
  const std::shared_ptr<Quota> spilled_;
  // Null where the device is the host, since pinning makes no copy faster there.
  const std::shared_ptr<PinTable> pins_;

  Mutex mu_;
  std::deque<std::weak_ptr<Retired>> retired_ ABSL_GUARDED_BY(mu_);
};

// Whether the error means that an evictor, which may not wait, asked for a home that will be there
// once a transfer has ended.
bool IsHomeNotReady(const absl::Status& status);

}  // namespace tidegate::internal

#endif  // TIDEGATE_OFFLOAD_INTERNAL_HOST_HOME_ALLOCATOR_H_
