// Runs a model that is larger than the runtime's budget, by moving its storages to and from home.
//
//   TG_ASSIGN_OR_RETURN(StorageId weights, offloader.AddStorage("layer 0", range_in_a_file));
//   TG_ASSIGN_OR_RETURN(UnitId layer, offloader.AddUnit({.name = "layer 0", .reads = {weights}}));
//   ...
//   TG_ASSIGN_OR_RETURN(Lease lease, offloader.Acquire(layer, compute));
//   LaunchKernel(lease.bytes(weights).data(), compute.native());
//
// It knows bytes, not tensors or formats. It plans from the order of use, which is declared or
// learned, and loads ahead of it. A wrong order costs time, never correctness. It never
// synchronises the caller's streams, though the caller waits for a transfer with a file or pageable
// memory, and so for the work that it follows. A change of the budget gives a new plan.
//
// The offloaders of a runtime share its budget with each other and with plain allocations: busy
// ones get the room, and idle ones give way.
//
// An offloader is a handle whose copies share the storages. When the last copy and lease are gone
// it writes back to the caller's memory, and waits for its transfers. Thread-safe, and a call that
// waits holds up no other.

#ifndef TIDEGATE_OFFLOAD_OFFLOADER_H_
#define TIDEGATE_OFFLOAD_OFFLOADER_H_

#include <cstddef>
#include <memory>
#include <optional>
#include <source_location>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tidegate/offload/file_range.h"
#include "tidegate/offload/lease.h"
#include "tidegate/offload/mapped_home.h"
#include "tidegate/offload/offload_options.h"
#include "tidegate/offload/plan.h"
#include "tidegate/offload/verdict.h"
#include "tidegate/runtime/runtime.h"

namespace tidegate {

// The caller's memory as a storage's home. It must be left alone, and outlive the offloader unless
// it has an `owner`.
struct HostRange {
  const void* data = nullptr;
  Bytes size;
  // Whether changes go back to it. If not, a changed storage gets another home.
  bool writable = false;
  // Pinned memory is copied on a stream. Any other takes a thread.
  bool pinned = false;
  // Keeps the memory alive for as long as the offloader needs it.
  std::shared_ptr<const void> owner;
};

// Device memory that is not the pool's, and already has a storage's contents.
struct DeviceRange {
  void* data = nullptr;
  Bytes size;
  // Keeps the memory alive. It is let go of once the storage has left and all work on it is done.
  std::shared_ptr<const void> owner;
};

class Offloader {
 public:
  // On the runtime's own device.
  static absl::StatusOr<Offloader> Create(Runtime& runtime, const OffloadOptions& options = {});

  // --- Describing the model, at any time. Adding reads and allocates nothing.

  // The file is never written: a changed storage gets another home.
  absl::StatusOr<StorageId> AddStorage(std::string name, const FileRange& home,
                                       FilePlacement placement = FilePlacement::kAligned);
  absl::StatusOr<StorageId> AddStorage(std::string name, const HostRange& home);
  // Give a home to one offloader only. One that is mapped from a file cannot be written under a
  // lease.
  absl::StatusOr<StorageId> AddStorage(std::string name, std::shared_ptr<MappedHome> home);
  // It has no contents until it is written, and reading it before that is an error.
  absl::StatusOr<StorageId> AddStorage(std::string name, Bytes size);

  // Makes a storage of device memory, whose contents are ready after the work submitted to `stream`
  // so far. An allocation must be from the offloader's pool, which the offloader then frees; it can
  // be evicted like any other. A range is outside the budget, and stays until it is sent home.
  // After an error the memory is still the caller's.
  absl::StatusOr<StorageId> Adopt(std::string name, const Allocation& memory, const Stream& stream);
  absl::StatusOr<StorageId> Adopt(std::string name, const DeviceRange& memory,
                                  const Stream& stream);

  // Names some of a storage's bytes, such as one expert or a slice of optimizer state. A unit that
  // lists the part brings only those to the device, and a write through either shows in both. A
  // lease that writes conflicts with every open lease on a storage that overlaps its own. A graph
  // can use neither a part nor a storage that has parts.
  absl::StatusOr<StorageId> AddPart(std::string name, StorageId whole, Bytes offset, Bytes size);

  absl::StatusOr<UnitId> AddUnit(Unit unit);

  // Frees the storage's device memory and its home, behind the work on them. Remove its units and
  // parts first. It waits only for a part, or if it was given the caller's memory: changes are then
  // written back, unless they were discarded.
  absl::Status RemoveStorage(StorageId storage);
  // Also takes it out of the order, and ends its hold. It must not be leased.
  absl::Status RemoveUnit(UnitId unit);

  // Declares the order of a pass. With `passes`, nothing is loaded for a pass after the last. Until
  // this is called, units are expected as they were added, and EndPass() corrects that.
  absl::Status SetOrder(std::vector<UnitUse> order, std::optional<size_t> passes = std::nullopt);

  // Keeps every unit of this name on the device, at addresses that change only with Park(). Only
  // such units can be used in a CUDA graph.
  absl::Status Hold(std::string_view unit_name);
  // Lets them move again. It is refused while a graph has their addresses.
  absl::Status RemoveHold(std::string_view unit_name);

  // The budget of the pool that it uses: its own, or else the runtime's.
  Budget budget() const;

  // The plan for the present order and share of the budget. kResourceExhausted gives the smallest
  // that works.
  absl::StatusOr<Plan> plan() const;

  // --- Running it

  // Makes the stream's future work follow the unit's loads, and earlier leases that conflict. The
  // caller itself waits for loads from files and pageable memory, and gets their errors. It is an
  // error to conflict with a lease that is open on another stream. If other threads' leases leave
  // no room, it waits its turn, unless that would be a deadlock.
  absl::StatusOr<Lease> Acquire(UnitId unit, const Stream& stream,
                                LeaseAccess access = LeaseAccess::kRead,
                                std::source_location where = std::source_location::current());
  // The same for the host's own threads, where the processor can reach the device's memory.
  absl::StatusOr<Lease> AcquireOnHost(UnitId unit, LeaseAccess access = LeaseAccess::kRead,
                                      std::source_location where = std::source_location::current());

  // Says that the unit is needed soon, whatever the order. It loads what fits, without waiting. If
  // a pass goes by with no lease on the unit, the hint is forgotten.
  absl::Status Prefetch(UnitId unit);

  // With no declared order, the first pass becomes the order, and so does any pass, or cycle of up
  // to eight, that comes twice in a row.
  absl::Status EndPass();

  // --- Contents

  // They block, and take all of the bytes of a storage that is not leased.
  absl::Status Read(StorageId storage, std::span<std::byte> to);
  absl::Status Write(StorageId storage, std::span<const std::byte> from);
  // Reads some rows of a storage that is a table, one after another into `to`, without bringing it
  // to the device. It blocks, and takes none of the budget. No lease may be open to write it.
  absl::Status ReadRows(StorageId storage, Bytes row_size, std::span<const uint64_t> rows,
                        std::span<std::byte> to);
  // Its contents are no longer needed, so they are neither written back nor loaded again. Work
  // under a lease that is still open can use them, which spares the write-back that closing it
  // would start.
  absl::Status Discard(StorageId storage);
  // Starts writing it home if it has changed, and frees its device memory behind that. It waits for
  // neither. It must not be leased or held.
  absl::Status SendHome(StorageId storage);

  // For work at home, in the caller's memory. Flush() waits until that has the contents and nothing
  // is using it. Reload() says that it has been changed. Take no lease in between.
  absl::Status Flush(StorageId storage);
  absl::Status Reload(StorageId storage);

  // Makes what has been written through their mapped homes the contents of these storages, or of
  // all, and takes the homes' pages out of the process's memory. It costs a few µs for each MiB
  // that was not. Work under a lease that is open sees the change after the next lease, and must
  // not write those storages. Returns how
  // many had been written.
  absl::StatusOr<size_t> TakeWrites(
      std::optional<std::span<const StorageId>> storages = std::nullopt);

  // Writes every changed storage home, and waits for that.
  absl::Status Flush();
  // Also gives all device memory back. The next lease restores what is resident.
  absl::Status Park();

  OffloadStats stats() const;

  // For what share of the passes so far compute waited, and what budget would remove that. Passes
  // end with a declared order, or at EndPass(). The budget includes `others`, which by default is
  // what the plan leaves for the caller's allocations. It does not wait for work that is queued.
  absl::StatusOr<Verdict> verdict(std::optional<Bytes> others = std::nullopt) const;

  // Says which internal rule is broken, if any, in the offloaders of this one's budget. For tests.
  absl::Status CheckInvariants() const;

 private:
  absl::StatusOr<Lease> Open(UnitId unit, const internal::LeaseTerms& terms);

  explicit Offloader(std::shared_ptr<internal::Scheduler> scheduler)
      : scheduler_(std::move(scheduler)) {}

  std::shared_ptr<internal::Scheduler> scheduler_;
};

}  // namespace tidegate

#endif  // TIDEGATE_OFFLOAD_OFFLOADER_H_
