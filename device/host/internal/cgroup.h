// The memory limit that a container or a service manager has set for this process.

#ifndef TIDEGATE_DEVICE_HOST_INTERNAL_CGROUP_H_
#define TIDEGATE_DEVICE_HOST_INTERNAL_CGROUP_H_

#include <string_view>

#include "tidegate/base/bytes.h"

namespace tidegate::internal {

// The lowest limit on the process's cgroup (version 1 or 2) and its ancestors, or
// Bytes::Unlimited() if there is none. It reads `root`/proc and `root`/sys.
Bytes CgroupMemoryLimit(std::string_view root = "");

}  // namespace tidegate::internal

#endif  // TIDEGATE_DEVICE_HOST_INTERNAL_CGROUP_H_
