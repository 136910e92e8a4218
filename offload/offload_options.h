// The settings and figures of an Offloader.

#ifndef TIDEGATE_OFFLOAD_OFFLOAD_OPTIONS_H_
#define TIDEGATE_OFFLOAD_OFFLOAD_OPTIONS_H_

#include <cstdint>
#include <optional>
#include <string>

#include "absl/time/time.h"
#include "tidegate/base/bytes.h"
#include "tidegate/memory/budget.h"
#include "tidegate/memory/pool_options.h"
#include "tidegate/offload/mapped_home.h"

namespace tidegate {

// A storage that has no home that can be written gets one when it first has to leave the device:
// in pinned memory, pageable memory or the spill file, whichever is the first with room.
struct OffloadOptions {
  // The part of the runtime's budget that the plan leaves for the caller's own allocations. If they
  // need more they evict storages, which costs time.
  Bytes reserved;

  // The pinned limit includes up to 24 MiB of staging for files. Unset means half of the host's or
  // the container's memory on a GPU, and staging alone where the device is the host: a twelfth of
  // `budget`, and at least 4 MiB. The runtime's offloaders that set neither of these two limits
  // share that half. The runtime's host budget holds too. Limits that add up to more than the host
  // has mean three quarters of its available memory.
  std::optional<Bytes> pinned_limit;
  Bytes pageable_limit;
  Bytes spill_limit = Bytes::Unlimited();
  // Empty means TIDEGATE_SPILL_DIR, or else the first of TMPDIR, /var/tmp and /tmp that is on a
  // disk. The file has no name, so it vanishes with the process.
  std::string spill_dir;

  // Keeps storages from files in pinned or pageable memory, as far as the limits allow, so that
  // later passes do not read them from disk again.
  bool cache_files = false;

  // Gives the offloader a pool of its own with this budget, in place of the runtime's. That pool
  // and the pinned memory then go back to the system with the offloader.
  std::optional<Bytes> budget;
  PoolOptions pool;

  // Shares one memory limit and one spill file with these homes. The offloader's pinned and
  // pageable memory then also count against their `memory_limit`, and `spill_dir` is not used.
  std::optional<MappedHomes> homes;

  // How long a lease waits for other threads to close theirs, if those leave it no room.
  absl::Duration lease_timeout = kDefaultMemoryTimeout;
};

struct OffloadStats {
  // The bytes that were moved to the device, and back home.
  Bytes loaded;
  Bytes stored;
  // The footprints of the storages that are on the device, and their largest sum.
  Bytes on_device;
  Bytes peak_on_device;
  // What each tier holds for this offloader: its staging and its own homes, but no mapped home.
  Bytes pinned;
  Bytes pageable;
  Bytes spilled;
  // Storages that a lease needed before their load had begun.
  uint64_t misses = 0;
  // How long Acquire() has blocked for files and pageable memory.
  absl::Duration waited;
  // What the pool that it uses holds from the system, and the most that it has.
  Bytes reserved;
  Bytes peak_reserved;
};

}  // namespace tidegate

#endif  // TIDEGATE_OFFLOAD_OFFLOAD_OPTIONS_H_
