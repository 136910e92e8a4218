// The eviction rule: which device copy gives up its memory next, among all the models in a budget.
//
// A copy that may be evicted has a rank, and the lowest rank goes first. Idle copies go in LRU
// order. The other ranks go newest first: the newest prefetch is the one needed last, and so
// is, in a pass that repeats, the resident that was used last. Every call takes constant time for a
// given number of models. Thread-compatible.

#ifndef TIDEGATE_OFFLOAD_INTERNAL_SCHEDULER_EVICTION_QUEUE_H_
#define TIDEGATE_OFFLOAD_INTERNAL_SCHEDULER_EVICTION_QUEUE_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace tidegate::internal {

class EvictionQueue {
 public:
  enum class Rank : uint8_t {
    // Not expected to be used again before it would have been evicted anyway.
    kIdle,
    // Needed by a step that is coming up.
    kPrefetched,
    // Needed soon, the program has said.
    kHinted,
    // Meant by the plan to stay on the device.
    kResident,
  };
  static constexpr size_t kRanks = static_cast<size_t>(Rank::kResident) + 1;

  // A node of an intrusive list. Whatever can be evicted derives from it.
  class Entry {
   public:
    Entry() = default;
    Entry(const Entry&) = delete;
    Entry& operator=(const Entry&) = delete;

    bool queued() const { return next_ != this; }
    // REQUIRES: queued().
    Rank rank() const { return rank_; }

   private:
    friend class EvictionQueue;

    Entry* previous_ = this;
    Entry* next_ = this;
    int64_t stamp_ = 0;
    Rank rank_ = Rank::kIdle;
  };

  // One model's entries. They are kept apart so that a model can recycle its own memory first.
  class Owner {
   public:
    explicit Owner(EvictionQueue& queue);
    Owner(const Owner&) = delete;
    Owner& operator=(const Owner&) = delete;
    // REQUIRES: none of its entries is queued.
    ~Owner();

   private:
    friend class EvictionQueue;

    EvictionQueue& queue_;
    // The sentinel of each rank's circular list, in which the oldest entry comes first.
    std::array<Entry, kRanks> lists_;
  };

  // Queues the entry, or moves it, as the newest of its rank.
  void Push(Owner& owner, Entry& entry, Rank rank);
  // The same, but as the next of its rank to be evicted.
  void PushUrgent(Owner& owner, Entry& entry, Rank rank);
  // Does nothing if the entry is not queued.
  static void Remove(Entry& entry);

  // The next victim whose rank is at most `highest`, or null. With `owner`, only one of its own.
  Entry* Next(Rank highest, const Owner* owner = nullptr) const;

 private:
  static void InsertBefore(Entry& position, Entry& entry, Rank rank, int64_t stamp);

  std::vector<const Owner*> owners_;
  int64_t clock_ = 0;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_OFFLOAD_INTERNAL_SCHEDULER_EVICTION_QUEUE_H_
