#include "tidegate/offload/internal/scheduler/order_learner.h"

#include <algorithm>
#include <utility>

namespace tidegate::internal {
namespace {

// A program that never ends a pass must not fill memory with it.
constexpr size_t kLongestPass = 1'000'000;

}  // namespace

uint64_t OrderLearner::NoteOpen(UnitId unit) {
  // Until it closes, the lease counts as open for the rest of the pass.
  if (pass_.size() < kLongestPass) pass_.emplace_back(unit, kLongestPass);
  return leases_++;
}

void OrderLearner::NoteClose(uint64_t lease) {
  if (lease < first_lease_of_pass_ || lease - first_lease_of_pass_ >= pass_.size()) return;
  const size_t step = lease - first_lease_of_pass_;
  pass_[step].steps = pass_.size() - step;
}

bool OrderLearner::EndPass() {
  if (pass_.empty()) return false;
  first_lease_of_pass_ = leases_;
  if (history_.size() == 2 * kLongestCycle) history_.pop_front();
  const PassOrder& latest = history_.emplace_back(std::exchange(pass_, {}));

  if (!order_.empty() && latest == order_[phase_]) {
    phase_ = (phase_ + 1) % order_.size();
    return false;
  }
  const size_t length = order_.empty() ? 1 : FindCycle();
  if (length == 0) return false;
  order_.assign(history_.end() - static_cast<ptrdiff_t>(length), history_.end());
  phase_ = 0;
  return true;
}

size_t OrderLearner::FindCycle() const {
  size_t best = 0;
  size_t longest_run = 0;
  for (size_t length = 1; 2 * length <= history_.size(); ++length) {
    // How many of the latest passes equal the pass that came `length` before them.
    const auto earlier = history_.rbegin() + static_cast<ptrdiff_t>(length);
    const auto run = static_cast<size_t>(
        std::mismatch(earlier, history_.rend(), history_.rbegin()).first - earlier);
    if (run >= length && run > longest_run) {
      best = length;
      longest_run = run;
    }
  }
  return best;
}

}  // namespace tidegate::internal
