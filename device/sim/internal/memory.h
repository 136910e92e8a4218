// One simulated device's memory. Thread-compatible.
//
// It comes from the heap, so a granule can be smaller than a page and mapping makes no system call.
// What is not mapped is poisoned rather than protected: work that touches it reads wrong bytes,
// which a test can report with its seed, instead of crashing.

#ifndef TIDEGATE_DEVICE_SIM_INTERNAL_MEMORY_H_
#define TIDEGATE_DEVICE_SIM_INTERNAL_MEMORY_H_

#include <cstddef>
#include <cstdlib>
#include <functional>
#include <map>
#include <memory>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tidegate/base/bytes.h"

namespace tidegate::internal {

class SimMemory {
 public:
  SimMemory(Bytes capacity, Bytes granule) : capacity_(capacity), granule_(granule) {}

  static absl::Status BadRange(const std::byte* address, Bytes size, std::string_view problem);
  static absl::Status CheckWholeUnits(const std::byte* address, Bytes size, Bytes unit);

  // As in Backend.
  absl::StatusOr<std::byte*> Allocate(Bytes size);
  absl::Status Free(std::byte* address, Bytes size);
  absl::StatusOr<std::byte*> Reserve(Bytes size);
  absl::Status Unreserve(std::byte* address, Bytes size);
  absl::Status Map(std::byte* address, Bytes size) { return SetMapped(address, size, true); }
  absl::Status Unmap(std::byte* address, Bytes size) { return SetMapped(address, size, false); }

  // Returns what was freed to the heap. REQUIRES: no work is queued, which might still touch it.
  void EndQuarantine() { quarantine_.clear(); }

  Bytes used() const { return used_; }
  Bytes reserved() const { return reserved_; }

 private:
  struct FreeToHeap {
    void operator()(std::byte* memory) const { std::free(memory); }
  };
  struct Region {
    std::unique_ptr<std::byte, FreeToHeap> memory;
    Bytes size;
    // One for each granule of a reservation.
    std::vector<bool> mapped;
  };
  // Descending, so that lower_bound() finds the region that an address may lie in.
  using Regions = std::map<std::byte*, Region, std::greater<>>;

  static absl::StatusOr<std::byte*> Add(Regions& regions, Bytes size, Bytes alignment);
  absl::Status Remove(Regions& regions, std::byte* address, Bytes size);
  absl::Status SetMapped(std::byte* address, Bytes size, bool mapped);
  absl::Status CheckRoomFor(Bytes size) const;

  const Bytes capacity_;
  const Bytes granule_;
  Bytes used_;
  Bytes reserved_;
  Regions allocations_;
  Regions reservations_;
  std::vector<Region> quarantine_;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_DEVICE_SIM_INTERNAL_MEMORY_H_
