#include "tidegate/sync/internal/join.h"

namespace tidegate::internal {

void Join::Arrive(Point point, const absl::Status& status) {
  Callback callback;
  {
    const MutexLock lock(mu_);
    const size_t before = missing_.size();
    missing_.RemoveIf([point](Point missing) { return missing == point; });
    if (missing_.size() == before || (status.ok() && !missing_.empty())) return;
    callback = std::exchange(callback_, nullptr);
  }
  if (callback) std::move(callback)(status);
}

void OrderedJoins::Add(const Entry& entry) {
  const MutexLock lock(mu_);
  entries_.insert(entry);
}

void OrderedJoins::Remove(const Entry& entry) {
  const MutexLock lock(mu_);
  entries_.erase(entry);
}

std::vector<OrderedJoins::Entry> OrderedJoins::Take(uint64_t generation, Point point,
                                                    const Snapshot& snapshot) {
  std::vector<Entry> taken;
  const MutexLock lock(mu_);
  if (entries_.empty()) return taken;
  const auto take_through = [&](Point last) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) {
    auto it = entries_.lower_bound({generation, Point(last.stream(), Epoch{0})});
    while (it != entries_.end() && it->generation == generation && it->point <= last) {
      taken.push_back(std::move(entries_.extract(it++).value()));
    }
  };
  take_through(point);
  for (const Point followed : snapshot) take_through(followed);
  return taken;
}

}  // namespace tidegate::internal
