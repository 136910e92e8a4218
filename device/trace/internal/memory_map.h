// Follows the events of one device, and says which segments and blocks stand after them.
//
// It belongs to one thread.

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
    // Null for a gap.
    const MemoryEvent* allocation = nullptr;
    bool free_requested = false;
  };

  struct Segment {
    uintptr_t address = 0;
    uint64_t size = 0;
    // A run of mapped granules, rather than one whole piece.
    bool mapped = false;
    // They fill the segment, in order.
    std::vector<Block> blocks;
  };

  // An allocation must outlive the map.
  void Apply(const MemoryEvent& event);

  // The parts of the event's bytes that are in no segment, each as an event that maps it.
  std::vector<MemoryEvent> MapsMissingFor(const MemoryEvent& event) const;

  // In order of address.
  std::vector<Segment> Segments() const;

 private:
  void Add(Segment segment);
  void Remove(uintptr_t begin, uintptr_t end);

  // Both by address.
  std::map<uintptr_t, Segment> segments_;
  std::map<uintptr_t, Block> blocks_;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_DEVICE_TRACE_INTERNAL_MEMORY_MAP_H_
