#include "tidegate/torch/pager/recent_homes.h"

#include <malloc.h>

#include <algorithm>

#include "tidegate/torch/pager/paged_storage.h"

namespace tidegate::pytorch {

void RecentHomes::Touch(const std::shared_ptr<PagedStorage>& paged) {
  // A weight and its gradient stay whatever their size.
  constexpr size_t kAlwaysKept = 2;
  constexpr size_t kMostBytes = size_t{4} << 20;
  // Counting small homes as this large keeps the list short.
  constexpr size_t kLeastSize = kMostBytes / 64;
  constexpr size_t kBytesBetweenTrims = size_t{16} << 20;
  MutexLock lock(mu_);
  const bool is_new = !Remove(paged);
  entries_.push_back({paged, std::max(paged->size(), kLeastSize)});
  bytes_ += entries_.back().size;
  untrimmed_ += is_new ? paged->size() : 0;
  const bool trims = untrimmed_ >= kBytesBetweenTrims;
  if (trims) untrimmed_ = 0;
  lock.Unlock();
  Shrink(kAlwaysKept, kMostBytes);
  // Work on one home after another, such as merging adapters, leaves a freed temporary behind for
  // each. The C library keeps those, and seldom uses them again, because they are aligned.
  if (trims) malloc_trim(0);
}

void RecentHomes::PutAway(const std::shared_ptr<PagedStorage>& paged) {
  MutexLock lock(mu_);
  Remove(paged);
  lock.Unlock();
  paged->PutAway();
}

void RecentHomes::PutAllAway() { Shrink(0, 0); }

bool RecentHomes::Remove(const std::shared_ptr<PagedStorage>& paged) {
  const auto found = std::ranges::find_if(entries_, [&](const Entry& entry) {
    return !entry.paged.owner_before(paged) && !paged.owner_before(entry.paged);
  });
  if (found == entries_.end()) return false;
  bytes_ -= found->size;
  entries_.erase(found);
  return true;
}

void RecentHomes::Shrink(size_t count, size_t bytes) {
  while (true) {
    MutexLock lock(mu_);
    if (entries_.size() <= count || bytes_ <= bytes) return;
    const std::shared_ptr<PagedStorage> oldest = entries_.front().paged.lock();
    bytes_ -= entries_.front().size;
    entries_.pop_front();
    lock.Unlock();
    if (oldest != nullptr) oldest->PutAway();
  }
}

}  // namespace tidegate::pytorch
