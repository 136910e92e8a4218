// One step in the history of a runtime's memory, as a tracer recorded it. A plain value.

#ifndef TIDEGATE_DEVICE_TRACE_INTERNAL_MEMORY_EVENT_H_
#define TIDEGATE_DEVICE_TRACE_INTERNAL_MEMORY_EVENT_H_

#include <cstdint>
#include <optional>
#include <source_location>
#include <string_view>

#include "absl/time/time.h"
#include "tidegate/base/bytes.h"

namespace tidegate::internal {

struct MemoryEvent {
  enum class What : uint8_t {
    // The steps of a block's life. Each allocation is followed by the other two, in order, with the
    // same address and size.
    kAllocated,
    kFreeRequested,
    kFreeCompleted,
    // Granules of a reserved range were mapped or unmapped.
    kMapped,
    kUnmapped,
    // A whole segment was allocated or freed, on a device that cannot map.
    kSegmentAllocated,
    kSegmentFreed,
  };

  What what = What::kAllocated;
  // The time since the Unix epoch.
  absl::Duration time;
  // Unset for the pinned arena.
  std::optional<int> device;
  uintptr_t address = 0;
  Bytes size;
  // The number of the stream that a block was allocated on, from 1. 0 for none.
  uint32_t stream = 0;
  // The tracer owns the text, which need not be valid UTF-8.
  std::string_view label;
  // Where the program allocated or freed the block.
  std::source_location where;
  // Whether the label is a kind of block, whose bytes the timeline counts.
  bool classified = false;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_DEVICE_TRACE_INTERNAL_MEMORY_EVENT_H_
