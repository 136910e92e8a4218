// One simulated device's memory. Thread-compatible.
//
// The memory comes from the heap, so a granule can be smaller than a page and mapping makes no
// system call. Unmapped memory is filled with kSimPoison rather than protected. Work that touches
// it then reads wrong bytes instead of crashing, and the test can report its seed.

#ifndef TIDEGATE_DEVICE_SIM_INTERNAL_MEMORY_H_
#define TIDEGATE_DEVICE_SIM_INTERNAL_MEMORY_H_

#include <cstddef>
#include <cstdint>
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

  // These behave as Backend's methods do.
  absl::StatusOr<std::byte*> Allocate(Bytes size);
  absl::Status Free(std::byte* address, Bytes size);
  absl::StatusOr<std::byte*> Reserve(Bytes size);
  absl::Status Unreserve(std::byte* address, Bytes size);
  absl::Status Map(std::byte* address, Bytes size) { return SetMapped(address, size, true); }
  absl::Status MapExtent(std::byte* address, Bytes size);
  absl::Status Unmap(std::byte* address, Bytes size);

  // Returns freed regions to the heap. REQUIRES: no work is queued, since it might still touch
  // them.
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
    // For a reservation, whether each of its granules is mapped.
    std::vector<bool> mapped;
  };
  // Sorted by descending address, so that lower_bound() finds the region that may hold an address.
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
  // The size of each mapped extent, by its address.
  std::map<uintptr_t, Bytes> extents_;
  std::vector<Region> quarantine_;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_DEVICE_SIM_INTERNAL_MEMORY_H_
