// How much of the host's memory there is to use. HostMemoryLimit() gives the container's limit.

#ifndef TIDEGATE_OFFLOAD_INTERNAL_HOST_HOST_MEMORY_H_
#define TIDEGATE_OFFLOAD_INTERNAL_HOST_HOST_MEMORY_H_

#include "tidegate/base/bytes.h"

namespace tidegate::internal {

// How much more this process can allocate now, with the page cache counted as free: the lesser of
// the machine's available memory, and HostMemoryLimit() minus what the process holds.
Bytes AvailableHostMemory();

// `limit`, unless that is more than the machine or the container has. Filling such a limit would
// get the process killed, so it is cut to three quarters of the available memory.
Bytes WithinHostMemory(Bytes limit);

}  // namespace tidegate::internal

#endif  // TIDEGATE_OFFLOAD_INTERNAL_HOST_HOST_MEMORY_H_
