// Replays one device's memory events, to find the segments and blocks that exist after them.
//
// Thread-compatible.

#ifndef TIDEGATE_DEVICE_TRACE_INTERNAL_MEMORY_MAP_H_
#define TIDEGATE_DEVICE_TRACE_INTERNAL_MEMORY_MAP_H_

#include <cstdint>
#include <map>
#include <vector>

#include "tidegate/device/trace/internal/memory_event.h"

namespace tidegate::internal {

class MemoryMap {
 public:
  struct Block {
    uintptr_t address = 0;
    uint64_t size = 0;
    // The event that allocated the block. Null for free space.
    const MemoryEvent* allocation = nullptr;
    bool free_requested = false;
  };

  struct Segment {
    uintptr_t address = 0;
    uint64_t size = 0;
    // Whether the segment is a run of mapped granules, rather than one allocation.
    bool mapped = false;
    // The blocks cover the whole segment, in order of address.
    std::vector<Block> blocks;
  };

  // The map keeps a pointer to each allocation's event, so that event must outlive the map.
  void Apply(const MemoryEvent& event);

  // Returns a kMapped event for each part of the event's range that lies in no segment.
  std::vector<MemoryEvent> MapsMissingFor(const MemoryEvent& event) const;

  // Returns the segments in order of address.
  std::vector<Segment> Segments() const;

 private:
  void Add(Segment segment);
  void Remove(uintptr_t begin, uintptr_t end);

  // Both are keyed by address.
  std::map<uintptr_t, Segment> segments_;
  std::map<uintptr_t, Block> blocks_;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_DEVICE_TRACE_INTERNAL_MEMORY_MAP_H_
