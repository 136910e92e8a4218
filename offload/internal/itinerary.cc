#include "tidegate/offload/internal/itinerary.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "tidegate/offload/internal/plan/pass.h"

namespace tidegate::internal {
namespace {

constexpr uint64_t kEndless = std::numeric_limits<uint64_t>::max();
// Leaving the order costs a walk over the steps that were being loaded for.
constexpr size_t kFurthestAhead = 256;
// A program that never ends a pass must not fill memory with it.
constexpr size_t kLongestPass = 1'000'000;

}  // namespace

void Itinerary::Reset(std::vector<UnitUse> order, size_t units, std::optional<size_t> passes) {
  order_ = std::move(order);
  places_.assign(units, {});
  for (size_t place = 0; place < order_.size(); ++place)
    places_[Index(order_[place].unit)].push_back(place);
  next_ = 0;
  if (!passes || __builtin_mul_overflow(*passes, order_.size(), &end_)) end_ = kEndless;
}

uint64_t Itinerary::horizon() const {
  return std::min(end_, next_ + std::min(order_.size(), kFurthestAhead));
}

bool Itinerary::Visit(UnitId unit) {
  if (Index(unit) >= places_.size() || places_[Index(unit)].empty()) return false;
  const bool skips = UnitAt(next_) != unit;
  if (skips) {
    if (next_ > 0 && UnitAt(next_ - 1) == unit) return false;
    const std::vector<size_t>& places = places_[Index(unit)];
    const size_t here = next_ % order_.size();
    const auto later = std::ranges::lower_bound(places, here);
    next_ += (later != places.end() ? *later : places.front() + order_.size()) - here;
  }
  if (++next_ > end_) end_ = kEndless;
  return skips;
}

void Itinerary::SkipToNextPass() {
  if (!between_passes()) next_ += order_.size() - (next_ % order_.size());
}

void Itinerary::NoteOpen(UnitId unit, uint64_t serial) {
  if (this_pass_.empty()) first_serial_ = serial;
  if (this_pass_.size() < kLongestPass) this_pass_.emplace_back(unit, kLongestPass);
}

void Itinerary::NoteClose(uint64_t serial) {
  if (serial < first_serial_ || serial - first_serial_ >= this_pass_.size()) return;
  const size_t place = serial - first_serial_;
  this_pass_[place].steps = this_pass_.size() - place;
}

std::optional<std::vector<UnitUse>> Itinerary::Learn(bool order_is_a_guess) {
  if (this_pass_.empty()) return std::nullopt;
  // A new order can mean a new plan, which loads everything again. Orders that depend on the data
  // would pay that for nothing.
  const bool settled = order_is_a_guess || (this_pass_ == last_pass_ && this_pass_ != order_);
  last_pass_.swap(this_pass_);
  this_pass_.clear();
  return settled ? std::optional(last_pass_) : std::nullopt;
}

}  // namespace tidegate::internal
