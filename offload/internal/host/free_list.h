// The free intervals of a range of offsets. Neighbours are merged, and Take() is a best fit.
// Thread-compatible.

#ifndef TIDEGATE_OFFLOAD_INTERNAL_HOST_FREE_LIST_H_
#define TIDEGATE_OFFLOAD_INTERNAL_HOST_FREE_LIST_H_

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <utility>

namespace tidegate::internal {

struct Interval {
  uint64_t end() const { return start + size; }

  friend bool operator==(const Interval&, const Interval&) = default;

  uint64_t start = 0;
  uint64_t size = 0;
};

// No interval that is passed in may be empty.
class FreeList {
 public:
  // Everything from 0 to `size` is free at first.
  explicit FreeList(uint64_t size) { Insert({0, size}); }

  // Cuts from the start of the smallest free interval that is large enough.
  std::optional<Interval> Take(uint64_t size);
  // Takes exactly this interval, if all of it is free.
  bool TakeAt(Interval wanted);
  // REQUIRES: none of it is free.
  void Put(Interval freed);

  // `taken` together with the free intervals that touch it.
  Interval WithFreeNeighbours(Interval taken) const;

 private:
  void Insert(Interval free);
  void Erase(Interval free);

  std::map<uint64_t, uint64_t> size_by_start_;
  std::set<std::pair<uint64_t, uint64_t>> by_size_then_start_;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_OFFLOAD_INTERNAL_HOST_FREE_LIST_H_
