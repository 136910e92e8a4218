// Turns what pools and backends say about addresses into a history in which every block is
// allocated, freed and completed once, with its own label and size. Not thread-safe.

#ifndef TIDEGATE_DEVICE_TRACE_INTERNAL_MEMORY_LOG_H_
#define TIDEGATE_DEVICE_TRACE_INTERNAL_MEMORY_LOG_H_

#include <cstdint>
#include <deque>
#include <string_view>

#include "absl/container/btree_map.h"
#include "tidegate/device/trace/internal/memory_event.h"

namespace tidegate::internal::trace {

class MemoryLog {
 public:
  // Of a free it needs only the time, the place and the bytes, which for a completion may be any
  // that overlap the blocks.
  void Add(const MemoryEvent& event);

  // The block's allocation, or null if no live block holds the address.
  const MemoryEvent* Find(const void* address) const;

  const std::deque<MemoryEvent>& events() const { return events_; }

 private:
  // Each block's last event, by its address.
  using Blocks = absl::btree_map<uintptr_t, const MemoryEvent*>;

  // Takes the blocks that overlap `event` out of `blocks`, and gives each the next step of its
  // life.
  void Advance(Blocks& blocks, const MemoryEvent& event);

  std::deque<MemoryEvent> events_;
  Blocks live_;
  Blocks pending_;
};

}  // namespace tidegate::internal::trace

#endif  // TIDEGATE_DEVICE_TRACE_INTERNAL_MEMORY_LOG_H_
