#include "tidegate/offload/internal/scheduler/access_order.h"

#include <algorithm>
#include <limits>

namespace tidegate::internal {
namespace {

constexpr uint64_t kEndless = std::numeric_limits<uint64_t>::max();

}  // namespace

AccessOrder::AccessOrder(const std::vector<PassOrder>& passes, std::optional<size_t> repetitions) {
  for (const PassOrder& pass : passes) {
    for (const UnitUse& use : pass) {
      positions_[use.unit].push_back(units_.size());
      units_.push_back(use.unit);
    }
    if (!pass.empty()) pass_ends_.push_back(units_.size());
  }
  if (!repetitions || __builtin_mul_overflow(*repetitions, size(), &end_)) end_ = kEndless;
}

uint64_t AccessOrder::horizon() const { return std::min(end_, next_ + size()); }

bool AccessOrder::between_passes() const {
  return position_ == 0 || std::ranges::binary_search(pass_ends_, position_);
}

size_t AccessOrder::pass_length() const {
  if (pass_ends_.size() <= 1) return size();
  const auto end = std::ranges::lower_bound(pass_ends_, position_ == 0 ? size() : position_);
  return *end - (end == pass_ends_.begin() ? 0 : *(end - 1));
}

AccessOrder::Match AccessOrder::Visit(UnitId unit) {
  if (units_.empty()) return Match::kIgnored;
  if (units_[position_] == unit) {
    Advance(1);
    return Match::kExpected;
  }
  const auto found = positions_.find(unit);
  if (found == positions_.end() || (next_ > 0 && UnitAt(next_ - 1) == unit)) return Match::kIgnored;
  const auto& positions = found->second;
  const auto* const later = std::ranges::lower_bound(positions, position_);
  Advance((later != positions.end() ? *later : positions.front() + size()) - position_);
  Advance(1);
  return Match::kJumped;
}

void AccessOrder::SkipToNextPass() {
  if (!between_passes()) Advance(*std::ranges::lower_bound(pass_ends_, position_) - position_);
}

void AccessOrder::Advance(size_t steps) {
  if (position_ == 0 ? next_ > 0 : position_ + steps > size()) ++repetition_;
  next_ += steps;
  position_ += steps;
  if (position_ >= size()) position_ -= size();
  // The program goes on for longer than it said, so its limit says nothing.
  if (next_ > end_) end_ = kEndless;
}

}  // namespace tidegate::internal
