// Writes a history of memory in the format of PyTorch's memory viewer. It keeps no state.

#ifndef TIDEGATE_DEVICE_TRACE_INTERNAL_SNAPSHOT_H_
#define TIDEGATE_DEVICE_TRACE_INTERNAL_SNAPSHOT_H_

#include <span>
#include <string>

#include "tidegate/device/trace/internal/memory_event.h"

namespace tidegate::internal {

// Returns a pickle of the events, and of the segments and blocks that exist after the last one.
//
// The viewer knows only devices, so the pinned arena is shown as one more after the last, and
// allocator_settings gives its number as "pinned_host_device".
std::string SnapshotOf(std::span<const MemoryEvent> events);

}  // namespace tidegate::internal

#endif  // TIDEGATE_DEVICE_TRACE_INTERNAL_SNAPSHOT_H_
