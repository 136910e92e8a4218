// The backend that needs no GPU: a stream is a thread, and device memory is budgeted RAM.
//
// It lets a CPU framework run a model larger than its memory, with the disk as the slower tier.
//
// A submission takes a lock and joins an unbounded queue. An event is only a position in such a
// queue, so recording or querying one queues nothing and wakes no thread. A stream that is idle,
// or that waits for another, sleeps. Its thread is named "tg:" and the start of the stream's name.
//
// Thread-safe. The last reference may be dropped on any thread and never waits: queued work still
// runs, and memory that was not given back stays valid.

#ifndef TIDEGATE_DEVICE_HOST_HOST_BACKEND_H_
#define TIDEGATE_DEVICE_HOST_HOST_BACKEND_H_

#include <memory>

#include "absl/status/statusor.h"
#include "tidegate/base/bytes.h"
#include "tidegate/device/backend.h"

namespace tidegate {

// The machine's RAM, or the limit of this process's control group if that is lower.
Bytes HostMemoryLimit();

struct HostOptions {
  // From 1 to 1024. Several devices let code for several GPUs run without any.
  int devices = 1;
  // A power of two, from a page to 1 GiB. Less than 2 MiB suits tiny models, but only a whole
  // mapped 2 MiB can be a huge page.
  Bytes granule = 2_MiB;
  // What each device may have allocated and mapped at one time, counted in whole pages.
  Bytes memory = HostMemoryLimit();
  // False acts as a device that has only Allocate().
  bool can_map = true;
};

absl::StatusOr<std::shared_ptr<Backend>> OpenHostBackend(HostOptions options = {});

}  // namespace tidegate

#endif  // TIDEGATE_DEVICE_HOST_HOST_BACKEND_H_
