// The scheduler's record of one storage.
//
// Each group of its fields is written by one class, which the group's comment names. All of them
// are guarded by the arbiter's mutex. docs/offload.md has a diagram of the states.

#ifndef TIDEGATE_OFFLOAD_INTERNAL_SCHEDULER_STORAGE_H_
#define TIDEGATE_OFFLOAD_INTERNAL_SCHEDULER_STORAGE_H_

#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "tidegate/memory/allocation.h"
#include "tidegate/offload/internal/host/home.h"
#include "tidegate/offload/internal/scheduler/eviction_queue.h"
#include "tidegate/offload/mapped_home.h"
#include "tidegate/offload/plan.h"
#include "tidegate/sync/fence.h"
#include "tidegate/sync/stream.h"

namespace tidegate::internal {

class Residency;
struct Transfer;

// Where a storage's contents are, or will be once the work that has been queued is done.
enum class StorageState : uint8_t {
  // Nowhere: it was never written, or was discarded.
  kEmpty,
  // At home only. Device memory that it may have is stale.
  kAtHome,
  // At home, and an I/O worker is copying them to the device, which may yet fail.
  kLoading,
  // In both places.
  kClean,
  // On the device only.
  kDirty,
};

std::string_view NameOf(StorageState state);

struct DeviceCopy {
  bool exists() const { return data != nullptr; }
  // All work on it.
  Fence uses() const;

  std::byte* data = nullptr;
  // Its memory is a block of the pool, or adopted memory that `foreign` keeps alive.
  Allocation block;
  std::shared_ptr<const void> foreign;
  // At first, the work of the memory's earlier users.
  Fence last_write;
  Fence reads;
  // A graph writes it at each launch, without a lease, so it never stays clean.
  bool written_by_graph = false;
  // Set in the state kLoading.
  std::shared_ptr<const Transfer> load;
};

// The transfers that have used a storage's bytes at home.
struct HomeUses {
  Fence writes;
  Fence reads;
  // An I/O worker's latest write, until it is known to have gone well. If it failed after the
  // device copy was dropped it stays, so that every later load reports its error.
  std::shared_ptr<const Transfer> write_back;
};

// One open lease's use of a storage.
struct LeaseUse {
  friend bool operator==(const LeaseUse&, const LeaseUse&) = default;

  // Unset for the host.
  std::optional<Stream> stream;
  bool writes = false;
};

// NOLINTNEXTLINE(misc-multiple-inheritance): both bases only add fields, and share none.
struct StorageRecord : EvictionQueue::Entry, std::enable_shared_from_this<StorageRecord> {
  bool is_part() const { return whole != this; }
  bool removed() const { return residency == nullptr; }
  std::span<std::byte> device_bytes() const { return {device.data, size.count()}; }
  bool has_writer() const;

  absl::Status CheckReadable() const;
  absl::Status CheckWritable() const;

  // --- StorageTable

  StorageId id{};
  // Its place among all the storages that were ever added.
  uint64_t serial = 0;
  std::string name;
  Bytes size;
  // How far into its block the device copy starts, so that it lies in its pages as in its file's.
  Bytes skew;
  Bytes footprint;
  std::shared_ptr<MappedHome> mapped;
  // It is mapped from a file, so a change on the device would never show at that address.
  bool read_only = false;
  // A part shares its whole's home, from `offset` on. Any other storage is its own whole.
  StorageRecord* whole = this;
  Bytes offset;
  // The storages that have bytes in common with it: its whole, its parts, overlapping parts.
  std::vector<StorageRecord*> aliases;
  // For a part, its index in its whole's `aliases`. For a whole, the size of its longest part so
  // far.
  size_t index_in_whole = 0;
  Bytes longest_part;
  // How many units list it, and how many of those are held.
  uint32_t units = 0;
  uint32_t holds = 0;

  // --- TransferEngine

  StorageState state = StorageState::kEmpty;
  DeviceCopy device;
  // A part leaves it unset.
  Home home;
  // Its mapped home may be moving, so `home` must be looked up again before it is written.
  bool home_stale = false;
  // It was added with the caller's memory or a mapped home, which loads may be reading even after
  // it has been given another home.
  bool borrows_memory = false;
  HomeUses home_uses;

  // --- The functions of home_provision.h

  // How many threads have released the mutex to make a home for it. Each notifies `home_made`.
  uint32_t makers = 0;
  std::condition_variable home_made;

  // --- The functions of lease_table.h

  absl::InlinedVector<LeaseUse, 2> leases;

  // --- Residency

  // Null once the storage has been removed.
  Residency* residency = nullptr;
  bool resident = false;
  // How many coming steps and hints need it, and how many of those are hints.
  uint32_t protections = 0;
  uint32_t hints = 0;
  // The value of its residency's epoch when its contents last left the device.
  uint64_t dropped_in_epoch = 0;
  // It was loaded ahead, and has not been leased since.
  bool awaiting_use = false;
  // How many of its prefetches in a row were evicted unused, and for how many more leases it is
  // therefore loaded only on demand.
  uint8_t wasted_prefetches = 0;
  uint8_t prefetch_ban = 0;
  // It has been loaded since it was last ranked by use.
  bool newcomer = false;
  // How often it has been leased on demand, with older leases counting for less, as of that pass.
  double heat = 0;
  uint64_t heat_pass = 0;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_OFFLOAD_INTERNAL_SCHEDULER_STORAGE_H_
