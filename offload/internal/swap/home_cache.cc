#include "tidegate/offload/internal/swap/home_cache.h"

#include <algorithm>
#include <bit>
#include <iterator>
#include <utility>

#include "tidegate/base/status.h"
#include "tidegate/offload/internal/host/home_access.h"

namespace tidegate::internal {
namespace {

// Sizes change with a batch's length, so they are rounded up to one of eight for each power of two.
Bytes CapacityFor(Bytes size) {
  return RoundUp(size, std::max(Bytes(std::bit_floor(size.count()) / 8), File::kDirectAlignment));
}

}  // namespace

absl::StatusOr<SlotHome> HomeCache::Take(Bytes size) {
  if (!mapped_) {
    if (std::optional<Home> home = allocator_->NewHomeInMemory(size))
      return SlotHome{.home = *std::move(home)};
  }
  const Bytes capacity = CapacityFor(size);
  std::optional<SlotHome> idle = TakeIdle(capacity);
  absl::StatusOr<SlotHome> home = idle ? *std::move(idle) : Make(capacity);
  if (!home.ok()) {
    Trim();
    home = Make(capacity);
  }
  TG_RETURN_IF_ERROR(home.status());
  Idle freed;
  const MutexLock lock(mu_);
  used_ += capacity;
  peak_used_ = std::max(peak_used_, used_);
  freed = Shrink(peak_used_ + peak_used_ / 4 - used_);
  return home;
}

std::optional<SlotHome> HomeCache::TakeIdle(Bytes capacity) {
  while (true) {
    MutexLock lock(mu_);
    const auto found = by_capacity_.lower_bound(capacity);
    if (found == by_capacity_.end() || found->first != capacity) return std::nullopt;
    SlotHome home = std::move(*found->second);
    idle_.erase(found->second);
    by_capacity_.erase(found);
    idle_bytes_ -= capacity;
    lock.Unlock();
    // A forked child can still see one that needs preparing.
    if (home.mapped == nullptr || !HomeAccess::NeedsPreparing(*home.mapped)) return home;
  }
}

absl::StatusOr<SlotHome> HomeCache::Make(Bytes capacity) {
  SlotHome made = {.capacity = capacity};
  if (mapped_) {
    TG_ASSIGN_OR_RETURN(made.mapped, mapped_->New(capacity));
  }
  TG_ASSIGN_OR_RETURN(made.home,
                      mapped_ ? allocator_->HomeOf(made.mapped) : allocator_->NewHome(capacity));
  return made;
}

absl::StatusOr<SlotHome> HomeCache::Of(const FileRange& range) {
  TG_RETURN_IF_ERROR(range.Check());
  if (!mapped_) return SlotHome{.home = {.checkpoint = range.file, .offset = range.offset}};
  SlotHome made;
  TG_ASSIGN_OR_RETURN(made.mapped, mapped_->Of(range));
  TG_ASSIGN_OR_RETURN(made.home, allocator_->HomeOf(made.mapped));
  return made;
}

void HomeCache::Put(SlotHome home, const Fence& uses, bool reusable) {
  MutexLock lock(mu_);
  used_ -= home.capacity;
  if (reusable && home.capacity > 0_B) {
    idle_bytes_ += home.capacity;
    idle_.push_back(std::move(home));
    by_capacity_.emplace(idle_.back().capacity, std::prev(idle_.end()));
    return;
  }
  lock.Unlock();
  // One that could be reused has no transfer left, and is freed here and now.
  if (!reusable) allocator_->Retire(std::move(home.home.owner), uses);
}

void HomeCache::Trim() {
  Idle freed;
  const MutexLock lock(mu_);
  freed = Shrink(0_B);
  peak_used_ = used_;
}

HomeCache::Idle HomeCache::Shrink(Bytes kept) {
  Idle freed;
  while (idle_bytes_ > kept) {
    // Equal keys stay in the order of their insertion, so the first is the oldest.
    by_capacity_.erase(by_capacity_.lower_bound(idle_.front().capacity));
    idle_bytes_ -= idle_.front().capacity;
    freed.splice(freed.end(), idle_, idle_.begin());
  }
  return freed;
}

}  // namespace tidegate::internal
