#include "tidegate/offload/internal/scheduler/prefetcher.h"

#include <algorithm>
#include <utility>

namespace tidegate::internal {

void Prefetcher::SetOrder(AccessOrder order, bool declared) {
  while (protected_to_ > protected_from_)
    target_.Unprotect(order_.UnitAt(--protected_to_), Priority::kExpected);
  order_ = std::move(order);
  declared_ = declared;
  window_ = kWidestWindow;
  protected_from_ = protected_to_ = order_.next();
  Rewind();
}

void Prefetcher::Visit(UnitId unit) {
  ++leases_;
  const bool hinted = !hints_.empty() && RetireHints(unit);
  const AccessOrder::Match match = order_.Visit(unit);
  if (match == AccessOrder::Match::kExpected) {
    window_ = std::clamp<size_t>(2 * window_, 1, kWidestWindow);
  } else if (match == AccessOrder::Match::kJumped && (hinted || !declared_)) {
    window_ = 0;
  }
  UnprotectPastSteps();
}

void Prefetcher::Hint(UnitId unit, bool on_demand) {
  // With a short order or none, a pass says little about how far ahead the caller looks.
  constexpr size_t kShortestLife = 16;
  const uint64_t expiry = leases_ + std::max(order_.size(), kShortestLife);
  if (const auto known = std::ranges::find(hints_, unit, &HintRecord::unit);
      known != hints_.end()) {
    known->expiry = expiry;
    return;
  }
  hints_.push_back({unit, expiry, on_demand});
  target_.Protect(unit, Priority::kHinted);
}

void Prefetcher::EndPass() {
  DropHints();
  order_.SkipToNextPass();
  UnprotectPastSteps();
}

void Prefetcher::RunAhead() {
  size_t on_demand = 0;
  for (const HintRecord& hint : hints_) {
    if (hint.on_demand && ++on_demand > kMostOnDemand) continue;
    if (target_.Prefetch(hint.unit) == Fetched::kNo) return;
  }
  const uint64_t end = std::min(order_.horizon(), order_.next() + window_);
  for (; fetched_to_ < end && resident_run_ < order_.size(); ++fetched_to_) {
    const UnitId unit = order_.UnitAt(fetched_to_);
    if (fetched_to_ == protected_to_) {
      target_.Protect(unit, Priority::kExpected);
      ++protected_to_;
    }
    const Fetched fetched = target_.Prefetch(unit);
    if (fetched == Fetched::kNo) return;
    resident_run_ = fetched == Fetched::kForGood ? resident_run_ + 1 : 0;
  }
}

void Prefetcher::Clear() {
  DropHints();
  while (protected_to_ > protected_from_)
    target_.Unprotect(order_.UnitAt(--protected_to_), Priority::kExpected);
  Rewind();
}

bool Prefetcher::RetireHints(UnitId unit) {
  bool hinted = false;
  std::erase_if(hints_, [&](const HintRecord& hint) {
    if (hint.unit != unit && hint.expiry >= leases_) return false;
    hinted = hinted || hint.unit == unit;
    target_.Unprotect(hint.unit, Priority::kHinted);
    return true;
  });
  return hinted;
}

void Prefetcher::DropHints() {
  for (const HintRecord& hint : hints_) target_.Unprotect(hint.unit, Priority::kHinted);
  hints_.clear();
}

void Prefetcher::UnprotectPastSteps() {
  const uint64_t next = order_.next();
  for (; protected_from_ < std::min(next, protected_to_); ++protected_from_)
    target_.Unprotect(order_.UnitAt(protected_from_), Priority::kExpected);
  protected_from_ = next;
  // Steps that were skipped before they were fetched break the run.
  if (fetched_to_ < next && resident_run_ < order_.size()) resident_run_ = 0;
  fetched_to_ = std::max(fetched_to_, next);
  protected_to_ = std::max(protected_to_, next);
}

}  // namespace tidegate::internal
