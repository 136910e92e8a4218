// The counters behind an allocator's MemoryStats. Thread-compatible.

#ifndef TIDEGATE_MEMORY_INTERNAL_POOL_MEMORY_COUNTERS_H_
#define TIDEGATE_MEMORY_INTERNAL_POOL_MEMORY_COUNTERS_H_

#include <algorithm>

#include "tidegate/base/bytes.h"
#include "tidegate/memory/allocation.h"

namespace tidegate::internal {

class MemoryCounters {
 public:
  // Counts a block of `size` that becomes live. `pending` is the heap's pending bytes, for the
  // peaks.
  [[gnu::always_inline]] void Add(Bytes requested, Bytes size, Bytes pending) {
    stats_.live += requested;
    stats_.allocated += size;
    stats_.total_requested += requested;
    stats_.total_allocated += size;
    ++stats_.allocations;
    ++stats_.live_blocks;
    RaisePeaks(pending);
  }
  void Remove(Bytes requested, Bytes size) {
    stats_.live -= requested;
    stats_.allocated -= size;
    --stats_.live_blocks;
  }

  void Grow(Bytes size) {
    stats_.reserved += size;
    stats_.total_reserved += size;
    stats_.peak_reserved = std::max(stats_.peak_reserved, stats_.reserved);
    ++stats_.grown;
  }
  void Shrink(Bytes size) {
    stats_.reserved -= size;
    ++stats_.shrunk;
  }

  void ResetPeaks(Bytes pending) {
    stats_.peak_live = stats_.peak_allocated = stats_.peak_active = Bytes();
    stats_.peak_live_blocks = 0;
    stats_.peak_reserved = stats_.reserved;
    RaisePeaks(pending);
  }

  Bytes live() const { return stats_.live; }
  Bytes reserved() const { return stats_.reserved; }
  MemoryStats stats(Bytes pending) const {
    MemoryStats stats = stats_;
    stats.pending = pending;
    return stats;
  }

 private:
  [[gnu::always_inline]] void RaisePeaks(Bytes pending) {
    stats_.peak_live = std::max(stats_.peak_live, stats_.live);
    stats_.peak_allocated = std::max(stats_.peak_allocated, stats_.allocated);
    stats_.peak_active = std::max(stats_.peak_active, stats_.allocated + pending);
    stats_.peak_live_blocks = std::max(stats_.peak_live_blocks, stats_.live_blocks);
  }

  MemoryStats stats_;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_MEMORY_INTERNAL_POOL_MEMORY_COUNTERS_H_
