// The file through which a process shares device memory and events with others.
//
// It is sparse and in memory. An allocation lies at the offset that equals its device address, and
// an event has a page below all of those. REQUIRES: the driver's mutex is held.

#ifndef TIDEGATE_TESTS_EMULATED_GPU_RUNTIME_SHARED_FILE_H_
#define TIDEGATE_TESTS_EMULATED_GPU_RUNTIME_SHARED_FILE_H_

#include <cuda_runtime_api.h>
#include <sys/types.h>

#include <cstddef>
#include <cstdint>
#include <cstring>

namespace tidegate::emulated_gpu {

// A part of some process's file. An IPC handle holds one.
struct SharedRange {
  pid_t process = 0;
  int descriptor = -1;
  uint64_t offset = 0;
  uint64_t size = 0;
};

// Whole pages of this process's file.
SharedRange OwnRange(uint64_t offset, uint64_t size);
bool IsOwn(const SharedRange& range);

// Maps the range over the pages at `address`, or anywhere if that is null. Null if it cannot.
void* MapShared(const SharedRange& range, void* address);
// Frees the pages. REQUIRES: the range is this process's.
void Discard(const SharedRange& range);

template <typename Handle>
Handle ToIpcHandle(const SharedRange& range) {
  static_assert(sizeof(range) <= sizeof(Handle::reserved));
  Handle handle = {};
  std::memcpy(handle.reserved, &range, sizeof(range));
  return handle;
}

template <typename Handle>
SharedRange FromIpcHandle(const Handle& handle) {
  SharedRange range;
  std::memcpy(&range, handle.reserved, sizeof(range));
  return range;
}

}  // namespace tidegate::emulated_gpu

#endif  // TIDEGATE_TESTS_EMULATED_GPU_RUNTIME_SHARED_FILE_H_
