// One use of one slot, and the part of the slot's timeline that the inline fast paths read.

#ifndef TIDEGATE_SYNC_INTERNAL_SLOT_REF_H_
#define TIDEGATE_SYNC_INTERNAL_SLOT_REF_H_

#include <atomic>
#include <cstdint>

#include "tidegate/sync/internal/frontier.h"
#include "tidegate/sync/point.h"

namespace tidegate::internal {

struct InlineState {
  // A load and a store rather than a locked add, which would cost more than the wait it counts.
  void CountSkippedWait() {
    waits_skipped.store(waits_skipped.load(std::memory_order_relaxed) + 1,
                        std::memory_order_relaxed);
  }

  std::atomic<Point> open;
  // The generation that is usable and whose marks need only `open`, or 0.
  std::atomic<uint64_t> lazy_generation = 0;
  Frontier frontier;
  std::atomic<uint64_t> waits_skipped = 0;
};

// Its methods REQUIRE that it is set.
struct SlotRef {
  // The open epoch, or the null point if marking needs more than that.
  Point MarkIfFree() const {
    // In this order: whoever sees the epoch after a stream's last also sees that it retired.
    const Point open = state->open.load(std::memory_order_acquire);
    return IsLazy() ? open : Point();
  }

  // True only if the stream is usable and follows `point`.
  bool SkipWait(Point point) const {
    // The generation is read last: the frontier may be that of the slot's next tenant.
    if (!state->frontier.Covers(point) || !IsLazy()) return false;
    state->CountSkippedWait();
    return true;
  }

  bool IsLazy() const {
    return state->lazy_generation.load(std::memory_order_relaxed) == generation;
  }

  friend bool operator==(const SlotRef&, const SlotRef&) = default;

  // A serial number, because a later service may get the same address. 0 if unset.
  uint64_t service = 0;
  InlineState* state = nullptr;
  uint64_t generation = 0;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_SYNC_INTERNAL_SLOT_REF_H_
