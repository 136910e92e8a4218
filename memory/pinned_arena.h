// An allocator for pinned host memory, which a device can copy to and from asynchronously.
//
// Pinning is slow and scarce, so buffers are cut from large chunks at their exact size, rounded to
// 64 bytes. The processor can touch a buffer at any moment, so freed memory is reused only after
// the work on it is complete. If the system refuses to pin, the arena warns once and goes on with
// pageable memory. Thread-safe.

#ifndef TIDEGATE_MEMORY_PINNED_ARENA_H_
#define TIDEGATE_MEMORY_PINNED_ARENA_H_

#include <memory>
#include <optional>
#include <source_location>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tidegate/base/bytes.h"
#include "tidegate/memory/allocation.h"
#include "tidegate/memory/budget.h"
#include "tidegate/sync/sync_manager.h"

namespace tidegate {

struct ArenaOptions {
  // The most that the arena grows by at a time, unless one buffer is larger. It grows by less while
  // it is small.
  Bytes chunk = 64_MiB;
  // False keeps all of the memory pageable. If unset, memory is pinned unless device 0 is the host,
  // where pinning makes no copy faster.
  std::optional<bool> pin;
};

class PinnedArena {
 public:
  static constexpr Bytes kAlignment = 64_B;

  // An arena is a handle, as a Pool is. `budget` is the limit under which it grows.
  PinnedArena(std::shared_ptr<SyncManager> sync, Budget budget, ArenaOptions options = {});

  // Adds one chunk for buffers whose sizes, each rounded up to 64 bytes, are known to sum to
  // `total`. A buffer that is aligned further takes up to its alignment more.
  absl::Status Reserve(Bytes total);

  // Returns memory that the calling thread may use at once. `alignment` is a power of two.
  absl::StatusOr<Allocation> Allocate(Bytes size, Bytes alignment = kAlignment,
                                      const AllocateOptions& options = {});

  // `uses` must cover all work that reads or writes the memory.
  absl::Status Free(const Allocation& allocation, const Fence& uses,
                    std::source_location where = std::source_location::current());

  // Gives back every chunk that is free and whose work is complete, and returns how many bytes.
  absl::StatusOr<Bytes> Trim();

  MemoryStats stats() const;
  void ResetPeaks();
  // How much of stats().reserved is pinned rather than pageable.
  Bytes pinned() const;

  Budget budget() const;
  SyncManager& sync() const;

 private:
  friend class HostBuffer;
  friend class PointerTable;

  std::shared_ptr<internal::Allocator> allocator_;
};

}  // namespace tidegate

#endif  // TIDEGATE_MEMORY_PINNED_ARENA_H_
