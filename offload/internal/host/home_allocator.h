// Where storages live while they are off the device, and how much each such place may hold.

#ifndef TIDEGATE_OFFLOAD_INTERNAL_HOST_HOME_ALLOCATOR_H_
#define TIDEGATE_OFFLOAD_INTERNAL_HOST_HOME_ALLOCATOR_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "tidegate/base/internal/mutex.h"
#include "tidegate/memory/pinned_arena.h"
#include "tidegate/offload/file_range.h"
#include "tidegate/offload/internal/host/home.h"
#include "tidegate/offload/internal/host/staging.h"
#include "tidegate/offload/mapped_home.h"
#include "tidegate/offload/offload_options.h"
#include "tidegate/runtime/runtime.h"

namespace tidegate::internal {

// Thread-safe.
class HomeAllocator {
 public:
  static absl::StatusOr<std::shared_ptr<HomeAllocator>> Create(Runtime& runtime,
                                                               const OffloadOptions& options);

  HomeAllocator(const std::shared_ptr<SyncManager>& sync, PinnedArena arena,
                const OffloadOptions& options, bool host_accessible);
  HomeAllocator(const HomeAllocator&) = delete;
  HomeAllocator& operator=(const HomeAllocator&) = delete;
  // REQUIRES: all work on the homes is complete.
  ~HomeAllocator();

  Staging& staging() { return *staging_; }
  // The home that transfers use for a mapped home.
  absl::StatusOr<Home> HomeOf(const std::shared_ptr<MappedHome>& mapped);

  // Neither waits. A full disk shows here, while the device copy is still there.
  std::optional<Home> NewHomeInMemory(Bytes size);
  absl::StatusOr<Home> NewHome(Bytes size);

  void AddTo(OffloadStats& stats) const;

 private:
  struct Tier {
    bool HasRoom(Bytes size) const { return size <= limit - used; }

    Bytes limit;
    Bytes used;
  };

  struct Memory {
    Tier tier;
    PinnedArena arena;
    std::vector<Allocation> homes;
  };

  std::optional<Home> TakeMemory(Bytes size);
  static std::byte* Take(Memory& memory, Bytes size);

  const std::string spill_dir_;
  const std::shared_ptr<SyncManager> sync_;
  const bool host_accessible_;
  std::atomic<bool> warned_of_pinning_ = false;
  std::optional<Staging> staging_;
  mutable Mutex mu_;
  Memory pinned_;
  Memory pageable_;
  Tier spill_;
  std::shared_ptr<File> spill_file_;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_OFFLOAD_INTERNAL_HOST_HOME_ALLOCATOR_H_
