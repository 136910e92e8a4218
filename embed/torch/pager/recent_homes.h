// Bounds the memory that operators on the CPU leave behind when they compute on homes.
//
// A home takes memory where it is touched. The latest few stay so, because an optimizer uses each
// several times in a row, and older ones are put away. Thread-safe.

#ifndef TIDEGATE_EMBED_TORCH_PAGER_RECENT_HOMES_H_
#define TIDEGATE_EMBED_TORCH_PAGER_RECENT_HOMES_H_

#include <cstddef>
#include <deque>
#include <memory>

#include "tidegate/torch/mutex.h"

namespace tidegate::pytorch {

class PagedStorage;

class RecentHomes {
 public:
  // Makes it the latest, and puts away what that leaves no room for.
  void Touch(const std::shared_ptr<PagedStorage>& paged);
  void PutAway(const std::shared_ptr<PagedStorage>& paged);
  void PutAllAway();

 private:
  struct Entry {
    std::weak_ptr<PagedStorage> paged;
    size_t size;
  };

  // Returns whether it was there.
  bool Remove(const std::shared_ptr<PagedStorage>& paged) TG_LOCKS_REQUIRED(mu_);
  // Puts the oldest away while there are more than `count` and they take more than `bytes`.
  void Shrink(size_t count, size_t bytes);

  Mutex mu_;
  // Oldest first.
  std::deque<Entry> entries_ TG_GUARDED_BY(mu_);
  size_t bytes_ TG_GUARDED_BY(mu_) = 0;
  // The sizes of the homes that have been touched since the C library last gave memory back.
  size_t untrimmed_ TG_GUARDED_BY(mu_) = 0;
};

}  // namespace tidegate::pytorch

#endif  // TIDEGATE_EMBED_TORCH_PAGER_RECENT_HOMES_H_
