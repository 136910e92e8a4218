// Where storages live while they are off the device, and how much each such place may hold.

#ifndef TIDEGATE_OFFLOAD_INTERNAL_TIERS_H_
#define TIDEGATE_OFFLOAD_INTERNAL_TIERS_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "tidegate/memory/pinned_arena.h"
#include "tidegate/offload/file_range.h"
#include "tidegate/offload/internal/file.h"
#include "tidegate/offload/offload_options.h"

namespace tidegate::internal {

// At most one of `memory`, `checkpoint` and `spill` is set.
struct Home {
  bool exists() const { return memory != nullptr || checkpoint != nullptr || spill != nullptr; }

  std::byte* memory = nullptr;
  std::shared_ptr<const FileInfo> checkpoint;
  // The home takes whole pages of it.
  std::shared_ptr<File> spill;
  uint64_t offset = 0;
  bool pinned = false;
  bool writable = false;
  // The caller can see it, also after the offloader is gone.
  bool callers = false;
  std::shared_ptr<const void> owner;
};

// Thread-compatible. A home lasts as long as the tiers do.
class Tiers {
 public:
  Tiers(const std::shared_ptr<SyncManager>& sync, PinnedArena arena, const OffloadOptions& options,
        bool host_accessible);
  Tiers(const Tiers&) = delete;
  Tiers& operator=(const Tiers&) = delete;
  // REQUIRES: all work on the homes is complete.
  ~Tiers();

  // The part of the pinned limit that is left to the mover's staging.
  Bytes staging() const { return staging_; }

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

  static std::byte* Take(Memory& memory, Bytes size);

  const std::string spill_dir_;
  Bytes staging_;
  Memory pinned_;
  Memory pageable_;
  Tier spill_;
  std::shared_ptr<File> spill_file_;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_OFFLOAD_INTERNAL_TIERS_H_
