// The memory of one host device: pages straight from the kernel, counted against a capacity.
//
// The methods behave as Backend's do. Every range handed out is remembered, since a wrong address
// would otherwise unmap some other part of the process. The destructor frees nothing, because work
// may still be using the memory. Thread-safe.

#ifndef TIDEGATE_DEVICE_HOST_INTERNAL_DEVICE_MEMORY_H_
#define TIDEGATE_DEVICE_HOST_INTERNAL_DEVICE_MEMORY_H_

#include <cstddef>
#include <map>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tidegate/base/bytes.h"
#include "tidegate/base/internal/mutex.h"

namespace tidegate::internal {

Bytes PageSize();

// Returns an error unless the range is one or more whole, aligned units.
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
  absl::Status CheckRoomFor(Bytes size) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status CheckReserved(std::byte* address, Bytes size) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // How many of the range's bytes are mapped.
  Bytes MappedIn(std::byte* address, Bytes size) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // If `at` lies inside an entry of mapped_, splits that entry in two there.
  void SplitAt(std::byte* at) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const Bytes capacity_;
  const Bytes granule_;

  // This is held across system calls, which the kernel would serialise anyway with its own lock on
  // the address space.
  Mutex mutex_;
  Bytes used_ ABSL_GUARDED_BY(mutex_);
  std::map<std::byte*, Bytes> allocations_ ABSL_GUARDED_BY(mutex_);
  std::map<std::byte*, Bytes> reservations_ ABSL_GUARDED_BY(mutex_);
  // The mapped ranges: the key is a range's start, and the value is its end.
  std::map<std::byte*, std::byte*> mapped_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_DEVICE_HOST_INTERNAL_DEVICE_MEMORY_H_
