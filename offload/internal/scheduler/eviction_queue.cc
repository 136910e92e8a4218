#include "tidegate/offload/internal/scheduler/eviction_queue.h"

#include <cstddef>
#include <span>

namespace tidegate::internal {

EvictionQueue::Owner::Owner(EvictionQueue& queue) : queue_(queue) { queue.owners_.push_back(this); }

EvictionQueue::Owner::~Owner() { std::erase(queue_.owners_, this); }

void EvictionQueue::Push(Owner& owner, Entry& entry, Rank rank) {
  Remove(entry);
  InsertBefore(owner.lists_[static_cast<size_t>(rank)], entry, rank, ++clock_);
}

void EvictionQueue::PushUrgent(Owner& owner, Entry& entry, Rank rank) {
  if (rank != Rank::kIdle) {
    Push(owner, entry, rank);
    return;
  }
  Remove(entry);
  // A negative stamp is older than any that Push() has given.
  InsertBefore(*owner.lists_[static_cast<size_t>(rank)].next_, entry, rank, -++clock_);
}

void EvictionQueue::Remove(Entry& entry) {
  entry.previous_->next_ = entry.next_;
  entry.next_->previous_ = entry.previous_;
  entry.previous_ = entry.next_ = &entry;
}

void EvictionQueue::InsertBefore(Entry& position, Entry& entry, Rank rank, int64_t stamp) {
  entry.rank_ = rank;
  entry.stamp_ = stamp;
  entry.previous_ = position.previous_;
  entry.next_ = &position;
  entry.previous_->next_ = position.previous_ = &entry;
}

EvictionQueue::Entry* EvictionQueue::Next(Rank highest, const Owner* owner) const {
  const std::span<const Owner* const> candidates =
      owner != nullptr ? std::span<const Owner* const>(&owner, 1) : std::span(owners_);
  for (size_t rank = 0; rank <= static_cast<size_t>(highest); ++rank) {
    const bool oldest_first = rank == static_cast<size_t>(Rank::kIdle);
    Entry* victim = nullptr;
    for (const Owner* candidate : candidates) {
      const Entry& list = candidate->lists_[rank];
      if (!list.queued()) continue;
      Entry* const entry = oldest_first ? list.next_ : list.previous_;
      if (victim == nullptr || (entry->stamp_ < victim->stamp_) == oldest_first) victim = entry;
    }
    if (victim != nullptr) return victim;
  }
  return nullptr;
}

}  // namespace tidegate::internal
