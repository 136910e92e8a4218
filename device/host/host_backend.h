// The backend that needs no GPU: a stream is a thread, and device memory is budgeted RAM.
//
// It lets a CPU framework run a model larger than its memory, with the disk as the slower tier.
//
// A submission takes a lock and joins an unbounded queue. A plain event is only a position in such
// a queue, so recording or querying one queues nothing and wakes no thread. A stream that is idle,
// or that waits for another, sleeps. Its thread is named "tg:" plus the start of the stream's name.
//
// Thread-safe. The backend may be destroyed on any thread, which never blocks: queued work still
// runs, and memory that was not freed stays valid.

#ifndef TIDEGATE_DEVICE_HOST_HOST_BACKEND_H_
#define TIDEGATE_DEVICE_HOST_HOST_BACKEND_H_

#include <memory>

#include "absl/status/statusor.h"
#include "tidegate/base/bytes.h"
#include "tidegate/base/clock.h"
#include "tidegate/device/backend.h"

namespace tidegate {

// The machine's RAM, or the limit of this process's control group if that is lower.
Bytes HostMemoryLimit();

struct HostOptions {
  // From 1 to 1024. Several devices let code for several GPUs run without any.
  int devices = 1;
  // The unit of mapping: a power of two, from a page to 1 GiB. Less than 2 MiB suits tiny models,
  // but the kernel can use a huge page only where a whole 2 MiB is mapped.
  Bytes granule = 2_MiB;
  // The most memory that each device may have allocated and mapped at once, counted in whole pages.
  Bytes memory = HostMemoryLimit();
  // If false, the devices have only Allocate(), like a GPU without virtual memory management.
  bool can_map = true;
  // The clock that timed events read. It must outlive the backend and the work queued on it.
  Clock* clock = &Clock::Monotonic();
};

absl::StatusOr<std::shared_ptr<Backend>> OpenHostBackend(HostOptions options = {});

}  // namespace tidegate

#endif  // TIDEGATE_DEVICE_HOST_HOST_BACKEND_H_
