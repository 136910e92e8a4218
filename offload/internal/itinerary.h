// Where the program is in its order of use, and what it has actually used. Thread-compatible.
//
// Steps are counted over all passes, so they only grow.

#ifndef TIDEGATE_OFFLOAD_INTERNAL_ITINERARY_H_
#define TIDEGATE_OFFLOAD_INTERNAL_ITINERARY_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "tidegate/offload/plan.h"

namespace tidegate::internal {

class Itinerary {
 public:
  // Starts again at the first step. Every unit is below `units`.
  void Reset(std::vector<UnitUse> order, size_t units, std::optional<size_t> passes);

  const std::vector<UnitUse>& order() const { return order_; }
  // The step that is expected next, and the first that is too far ahead to load for.
  uint64_t next() const { return next_; }
  uint64_t horizon() const;
  bool between_passes() const { return order_.empty() || next_ % order_.size() == 0; }
  // Of the last step that was taken, from 0.
  uint64_t pass() const { return next_ == 0 ? 0 : (next_ - 1) / order_.size(); }
  UnitId UnitAt(uint64_t step) const { return order_[step % order_.size()].unit; }

  // Moves past the unit's next step. One that is not in the order, or that only repeats, moves
  // nothing.
  // Returns whether it skipped steps.
  bool Visit(UnitId unit);
  void SkipToNextPass();

  // --- Learning. Leases are numbered in the order in which they open.

  void NoteOpen(UnitId unit, uint64_t serial);
  void NoteClose(uint64_t serial);
  // Returns the pass that has just ended if it is better to expect that from now on.
  std::optional<std::vector<UnitUse>> Learn(bool order_is_a_guess);

 private:
  std::vector<UnitUse> order_;
  // By unit: its places in the order, ascending.
  std::vector<std::vector<size_t>> places_;
  uint64_t next_ = 0;
  uint64_t end_ = 0;

  uint64_t first_serial_ = 0;
  std::vector<UnitUse> this_pass_;
  std::vector<UnitUse> last_pass_;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_OFFLOAD_INTERNAL_ITINERARY_H_
