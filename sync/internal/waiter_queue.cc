#include "tidegate/sync/internal/waiter_queue.h"

namespace tidegate::internal {
namespace {

template <typename T>
void MoveThrough(Epoch through, absl::btree_multimap<Epoch, T>& from, std::vector<T>& to) {
  const auto end = from.upper_bound(through);
  for (auto it = from.begin(); it != end; ++it) to.push_back(std::move(it->second));
  from.erase(from.begin(), end);
}

}  // namespace

WaiterQueue::Attention WaiterQueue::Add(Epoch epoch, Callback&& callback) {
  const SpinLockHolder lock(lock_);
  callbacks_.emplace(epoch, std::move(callback));
  newest_ = std::max(newest_, epoch);
  return std::exchange(attention_, Attention::kDue);
}

void WaiterQueue::MarkSeen() {
  const SpinLockHolder lock(lock_);
  if (attention_ == Attention::kDue) attention_ = Attention::kSeen;
}

void WaiterQueue::StartBatch(Epoch epoch) {
  const size_t last_size = open_batch_.size();
  if (last_size > 0) batches_.emplace(open_epoch_, std::exchange(open_batch_, {}));
  open_batch_.reserve(last_size);  // The best guess at the next one's size.
  open_epoch_ = epoch;
  newest_ = std::max(newest_, epoch);
}

bool WaiterQueue::Take(Epoch through, Waiters& out) {
  const SpinLockHolder lock(lock_);
  MoveThrough(through, batches_, out.batches);
  if (open_epoch_ <= through && !open_batch_.empty()) {
    out.batches.push_back(std::exchange(open_batch_, {}));
  }
  MoveThrough(through, callbacks_, out.callbacks);
  const bool any_left = !open_batch_.empty() || !batches_.empty() || !callbacks_.empty();
  if (!any_left) attention_ = Attention::kUnwatched;
  return any_left;
}

Epoch WaiterQueue::oldest() const {
  const SpinLockHolder lock(lock_);
  Epoch oldest = open_batch_.empty() ? kEveryEpoch : open_epoch_;
  if (!batches_.empty()) oldest = std::min(oldest, batches_.begin()->first);
  if (!callbacks_.empty()) oldest = std::min(oldest, callbacks_.begin()->first);
  return oldest;
}

Epoch WaiterQueue::newest() const {
  const SpinLockHolder lock(lock_);
  return newest_;
}

uint64_t WaiterQueue::releases_added() const {
  const SpinLockHolder lock(lock_);
  return releases_added_;
}

size_t WaiterQueue::size() const {
  const SpinLockHolder lock(lock_);
  size_t size = open_batch_.size() + callbacks_.size();
  for (const auto& [epoch, batch] : batches_) size += batch.size();
  return size;
}

}  // namespace tidegate::internal
