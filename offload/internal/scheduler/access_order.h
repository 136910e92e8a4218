// The order in which a model's units are expected to be leased, and a cursor in it.
//
// The order repeats, and may span several passes. Steps are numbered across its repetitions, so the
// cursor only grows. Thread-compatible.

#ifndef TIDEGATE_OFFLOAD_INTERNAL_SCHEDULER_ACCESS_ORDER_H_
#define TIDEGATE_OFFLOAD_INTERNAL_SCHEDULER_ACCESS_ORDER_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/inlined_vector.h"
#include "tidegate/offload/plan.h"

namespace tidegate::internal {

using PassOrder = std::vector<UnitUse>;

class AccessOrder {
 public:
  // How a lease compared with the order.
  enum class Match : uint8_t {
    kExpected,
    // Its unit is in the order, but elsewhere, so the cursor has jumped forward.
    kJumped,
    // Its unit is not in the order, or is only leased again. The cursor has not moved.
    kIgnored,
  };

  AccessOrder() = default;
  // With `repetitions`, nothing is expected after that many.
  explicit AccessOrder(const std::vector<PassOrder>& passes,
                       std::optional<size_t> repetitions = std::nullopt);

  size_t size() const { return units_.size(); }
  bool Contains(UnitId unit) const { return positions_.contains(unit); }
  // REQUIRES: size() > 0.
  UnitId UnitAt(uint64_t step) const { return units_[step % units_.size()]; }

  // The step that is expected next.
  uint64_t next() const { return next_; }
  // The first step that is not expected yet: one repetition ahead, or the end of the last.
  uint64_t horizon() const;
  bool between_passes() const;
  // Both are about the step that was taken last: its repetition from 0, and its pass's steps.
  uint64_t repetition() const { return repetition_; }
  size_t pass_length() const;

  // Moves the cursor past the unit's next step.
  Match Visit(UnitId unit);
  void SkipToNextPass();

 private:
  void Advance(size_t steps);

  std::vector<UnitId> units_;
  // The position after each pass's last step, ascending.
  std::vector<size_t> pass_ends_;
  // Each unit's positions in `units_`, ascending.
  absl::flat_hash_map<UnitId, absl::InlinedVector<size_t, 2>> positions_;
  uint64_t next_ = 0;
  // next_ modulo size(). It is kept to spare every lease the division.
  size_t position_ = 0;
  uint64_t repetition_ = 0;
  uint64_t end_ = 0;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_OFFLOAD_INTERNAL_SCHEDULER_ACCESS_ORDER_H_
