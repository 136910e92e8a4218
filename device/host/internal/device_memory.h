// The memory of one host device: pages straight from the kernel, counted against a capacity.
//
// The methods mean what Backend's do. It remembers what it handed out, since a wrong address would
// otherwise unmap some other part of the process. The destructor gives nothing back, because work
// may still be running on it. Thread-safe.

#ifndef TIDEGATE_DEVICE_HOST_INTERNAL_DEVICE_MEMORY_H_
#define TIDEGATE_DEVICE_HOST_INTERNAL_DEVICE_MEMORY_H_

#include <cstddef>
#include <map>
#include <mutex>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tidegate/base/bytes.h"

namespace tidegate::internal {

Bytes PageSize();

// An error unless the range is one or more whole, aligned units.
absl::Status CheckWholeUnits(const std::byte* address, Bytes size, Bytes unit);

class DeviceMemory {
 public:
  DeviceMemory(Bytes capacity, Bytes granule) : capacity_(capacity), granule_(granule) {}

  absl::StatusOr<std::byte*> Allocate(Bytes size);
  absl::Status Free(std::byte* address, Bytes size);

  absl::StatusOr<std::byte*> Reserve(Bytes size);
  absl::Status Unreserve(std::byte* address, Bytes size);
  absl::Status Map(std::byte* address, Bytes size);
  absl::Status Unmap(std::byte* address, Bytes size);

 private:
  // REQUIRES, in these four: mutex_ is held.
  absl::Status CheckRoomFor(Bytes size) const;
  absl::Status CheckReserved(std::byte* address, Bytes size) const;
  Bytes MappedIn(std::byte* address, Bytes size) const;
  // Makes `at` a boundary between two of the mapped stretches, if it is inside one.
  void SplitAt(std::byte* at);

  const Bytes capacity_;
  const Bytes granule_;

  // Held across system calls, which the kernel's lock on the address space would serialise anyway.
  std::mutex mutex_;
  Bytes used_;                                // Guarded by mutex_.
  std::map<std::byte*, Bytes> allocations_;   // Guarded by mutex_.
  std::map<std::byte*, Bytes> reservations_;  // Guarded by mutex_.
  // From the start to the end of each stretch that is mapped. Guarded by mutex_.
  std::map<std::byte*, std::byte*> mapped_;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_DEVICE_HOST_INTERNAL_DEVICE_MEMORY_H_
