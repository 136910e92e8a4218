#include "tidegate/torch/total/forecast.h"

#include <initializer_list>
#include <utility>

namespace tidegate::pytorch::total {
namespace {

// About 25 MiB. A program that never repeats itself would otherwise grow the tables for ever.
constexpr size_t kMostPlaces = size_t{1} << 19;
// The same for one that never ends a step.
constexpr uint64_t kMostUsesInAStep = 1024;
// After this many new anchors in a row, the program is no longer repeating the last step.
constexpr int kNewAnchorsOfANewPath = 4;

uint64_t HashOf(std::initializer_list<uint64_t> words) {
  uint64_t hash = 0;
  for (const uint64_t word : words) {
    hash = (hash + word + 1) * 0x9e3779b97f4a7c15;
    hash ^= hash >> 29;
  }
  return hash;
}

}  // namespace

void Forecast::Advance(uint64_t op, Trail* weight, bool trains, bool counted) {
  op_ = op;
  counted_ = counted;
  ++now_;
  ++cursor_;
  ++offset_;
  if (weight == nullptr) return;
  if (anchors_.size() + next_uses_.size() > kMostPlaces) {
    anchors_.clear();
    next_uses_.clear();
  }
  uint64_t use = 0;
  if (counted) {
    counting_ = counting_ || trains;
    if (std::exchange(weight->counted_in_step, step_) != step_) weight->uses = 0;
    if (counting_) use = 1 + weight->uses++ % kMostUsesInAStep;
  }
  anchor_ = HashOf({weight->weight, op, use});
  offset_ = 0;
  const auto [anchor, is_new] = anchors_.try_emplace(anchor_, now_);
  new_anchors_ = is_new ? new_anchors_ + 1 : 0;
  if (!is_new || new_anchors_ >= kNewAnchorsOfANewPath) cursor_ = anchor->second;
  anchor->second = now_;
}

void Forecast::Use(Trail& trail, size_t position, Access access) {
  Learn(trail, access);
  trail.place = HashOf({anchor_, offset_, op_, position});
  trail.used_at = now_;
  if (trail.weight != 0 && counted_ &&
      (std::exchange(trail.last_step, step_) != step_ || !counting_))
    trail.first_used_at = now_;
  trail.has_left = false;
  const auto known = next_uses_.find(trail.place);
  trail.predicted = known != next_uses_.end();
  const NextUse next = trail.predicted ? known->second : NextUse{.needed = true};
  trail.needed = next.needed;
  trail.will_leave = next.after_leaving;
  if (!trail.predicted) {
    // A weight is needed again in the next step at the latest.
    trail.due = trail.first_used_at != 0 ? trail.first_used_at : cursor_ + kSoon;
  } else if (next.anchor == anchor_ && next.offset > offset_) {
    trail.due = cursor_ + next.offset - offset_;
  } else {
    const auto anchor = anchors_.find(next.anchor);
    trail.due = anchor != anchors_.end() ? anchor->second + next.offset : 0;
  }
}

void Forecast::Learn(Trail& trail, Access access) {
  if (trail.place == 0) return;
  const bool needed = access == Access::kRead || access == Access::kWrite;
  if (trail.weight != 0 || now_ - trail.used_at > kSoon) {
    if (next_uses_.size() > kMostPlaces) next_uses_.clear();
    next_uses_[trail.place] = {anchor_, offset_, needed, trail.has_left};
  } else if (trail.predicted) {
    next_uses_.erase(trail.place);
  }
}

void Forecast::EndStep() {
  ++step_;
  counting_ = false;
}

}  // namespace tidegate::pytorch::total
