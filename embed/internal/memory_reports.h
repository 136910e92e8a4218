// Hands a pool's figures to a caller of the C interface.

#ifndef TIDEGATE_EMBED_INTERNAL_MEMORY_REPORTS_H_
#define TIDEGATE_EMBED_INTERNAL_MEMORY_REPORTS_H_

#include <cstdint>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tidegate/embed/internal/boundary.h"
#include "tidegate/memory/allocation.h"

namespace tidegate::internal {

inline absl::Status WriteStats(const MemoryStats& stats, Bytes budget, tg_memory_stats* to) {
  return WriteStruct(tg_memory_stats{.live = stats.live.count(),
                                     .pending = stats.pending.count(),
                                     .reserved = stats.reserved.count(),
                                     .peak_live = stats.peak_live.count(),
                                     .peak_reserved = stats.peak_reserved.count(),
                                     .allocations = stats.allocations,
                                     .allocated = stats.allocated.count(),
                                     .peak_allocated = stats.peak_allocated.count(),
                                     .peak_active = stats.peak_active.count(),
                                     .live_blocks = stats.live_blocks,
                                     .peak_live_blocks = stats.peak_live_blocks,
                                     .total_requested = stats.total_requested.count(),
                                     .total_allocated = stats.total_allocated.count(),
                                     .total_reserved = stats.total_reserved.count(),
                                     .grown = stats.grown,
                                     .shrunk = stats.shrunk,
                                     .budget = budget == Bytes::Unlimited() ? 0 : budget.count()},
                     to, "tg_memory_stats");
}

inline absl::Status WriteTrimmed(const absl::StatusOr<Bytes>& trimmed, uint64_t* released) {
  if (released != nullptr) *released = trimmed.value_or(Bytes()).count();
  return trimmed.status();
}

}  // namespace tidegate::internal

#endif  // TIDEGATE_EMBED_INTERNAL_MEMORY_REPORTS_H_
