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
  // For a free, only the event's time, source location and byte range are used. A kFreeCompleted
  // applies to every freed block that overlaps its range.
  void Add(const MemoryEvent& event);

  // Gives the live block that holds the address its kind, as from its allocation.
  void Classify(const void* address, std::string_view kind);

  // Returns the allocation of the live block that holds the address, or null.
  const MemoryEvent* Find(const void* address) const;

  const std::deque<MemoryEvent>& events() const { return events_; }

 private:
  // Each block's last event, by its address.
  using Blocks = absl::btree_map<uintptr_t, MemoryEvent*>;

  // Removes the blocks that overlap `event` from `blocks`, and logs the next step for each: a live
  // block is freed, and a freed block completes.
  void Advance(Blocks& blocks, const MemoryEvent& event);

  std::deque<MemoryEvent> events_;
  Blocks live_;
  Blocks pending_;
};

}  // namespace tidegate::internal::trace

#endif  // TIDEGATE_DEVICE_TRACE_INTERNAL_MEMORY_LOG_H_
