// Learns a model's order of use from the leases that it takes.
//
// The first pass becomes the order. After that the order changes only when it has failed to predict
// a pass, and the latest passes repeat: one pass twice in a row, or a cycle of a few, as when two
// networks are called in turn. Orders that depend on the data therefore cause no replanning.
// Thread-compatible.

#ifndef TIDEGATE_OFFLOAD_INTERNAL_SCHEDULER_ORDER_LEARNER_H_
#define TIDEGATE_OFFLOAD_INTERNAL_SCHEDULER_ORDER_LEARNER_H_

#include <cstddef>
#include <cstdint>
#include <deque>
#include <vector>

#include "tidegate/offload/internal/scheduler/access_order.h"

namespace tidegate::internal {

class OrderLearner {
 public:
  // The most passes that a learned order spans.
  static constexpr size_t kLongestCycle = 8;

  // Returns a number that identifies the lease to NoteClose().
  uint64_t NoteOpen(UnitId unit);
  void NoteClose(uint64_t lease);

  // Returns whether order() has changed.
  bool EndPass();
  // Empty until the first pass has ended.
  const std::vector<PassOrder>& order() const { return order_; }

 private:
  // The length of the cycle that the latest passes have followed the longest, or 0.
  size_t FindCycle() const;

  uint64_t leases_ = 0;
  uint64_t first_lease_of_pass_ = 0;
  PassOrder pass_;
  // The latest passes, oldest first.
  std::deque<PassOrder> history_;
  std::vector<PassOrder> order_;
  // The pass of `order_` that is expected next.
  size_t phase_ = 0;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_OFFLOAD_INTERNAL_SCHEDULER_ORDER_LEARNER_H_
