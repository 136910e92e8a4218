// What a Stream or HostTimeline handle holds: a reference to a slot, and the generation that tells
// this stream from others that have had the slot. The inline fast paths of Mark() and Wait() are
// here.

#ifndef TIDEGATE_SYNC_INTERNAL_SLOT_REF_H_
#define TIDEGATE_SYNC_INTERNAL_SLOT_REF_H_

#include <atomic>
#include <cstdint>

#include "tidegate/sync/internal/frontier.h"
#include "tidegate/sync/point.h"

namespace tidegate::internal {

// The part of a slot's Timeline that the fast paths read, without a lock.
struct InlineState {
  // A load and a store rather than a locked add, which would cost more than the wait it counts.
  void CountSkippedWait() {
    waits_skipped.store(waits_skipped.load(std::memory_order_relaxed) + 1,
                        std::memory_order_relaxed);
  }

  // The open epoch, which the stream's newest work belongs to.
  std::atomic<Point> open;
  // The generation of the slot's stream while it is lazy and usable, so that a mark need only read
  // `open`. Otherwise 0.
  std::atomic<uint64_t> lazy_generation = 0;
  Frontier frontier;
  std::atomic<uint64_t> waits_skipped = 0;
};

// Its methods may be called only if `state` is not null.
struct SlotRef {
  // Returns the open epoch, or the null point if marking needs the slow path.
  Point TryMark() const {
    // `open` is read first. A thread that sees the epoch after a stream's last one then also sees
    // that the stream has retired.
    const Point open = state->open.load(std::memory_order_acquire);
    return IsLazy() ? open : Point();
  }

  // Returns true if the stream is usable and already ordered after `point`. It may miss such a
  // case, which the slow path then finds.
  bool SkipWait(Point point) const {
    // The generation is read last, because the frontier may belong to a newer stream in the same
    // slot.
    if (!state->frontier.Covers(point) || !IsLazy()) return false;
    state->CountSkippedWait();
    return true;
  }

  bool IsLazy() const {
    return state->lazy_generation.load(std::memory_order_relaxed) == generation;
  }

  friend bool operator==(const SlotRef&, const SlotRef&) = default;

  // The serial number of the service, or 0 if unset. Its address would not do, because a later
  // service may get the same one.
  uint64_t service = 0;
  InlineState* state = nullptr;
  uint64_t generation = 0;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_SYNC_INTERNAL_SLOT_REF_H_
