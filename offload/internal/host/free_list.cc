#include "tidegate/offload/internal/host/free_list.h"

#include <iterator>

namespace tidegate::internal {

std::optional<Interval> FreeList::Take(uint64_t size) {
  const auto best = by_size_then_start_.lower_bound({size, 0});
  if (best == by_size_then_start_.end()) return std::nullopt;
  const Interval taken = {best->second, size};
  TakeAt(taken);
  return taken;
}

bool FreeList::TakeAt(Interval wanted) {
  const auto after = size_by_start_.upper_bound(wanted.start);
  if (after == size_by_start_.begin()) return false;
  const Interval free = {std::prev(after)->first, std::prev(after)->second};
  if (free.end() < wanted.end()) return false;
  Erase(free);
  Insert({free.start, wanted.start - free.start});
  Insert({wanted.end(), free.end() - wanted.end()});
  return true;
}

void FreeList::Put(Interval freed) {
  const Interval merged = WithFreeNeighbours(freed);
  Erase({merged.start, freed.start - merged.start});
  Erase({freed.end(), merged.end() - freed.end()});
  Insert(merged);
}

Interval FreeList::WithFreeNeighbours(Interval taken) const {
  Interval wide = taken;
  const auto after = size_by_start_.lower_bound(taken.start);
  if (after != size_by_start_.begin()) {
    const auto [start, size] = *std::prev(after);
    if (start + size == taken.start) wide = {start, size + taken.size};
  }
  if (const auto next = size_by_start_.find(taken.end()); next != size_by_start_.end())
    wide.size += next->second;
  return wide;
}

void FreeList::Insert(Interval free) {
  if (free.size == 0) return;
  size_by_start_.emplace(free.start, free.size);
  by_size_then_start_.emplace(free.size, free.start);
}

void FreeList::Erase(Interval free) {
  if (free.size == 0) return;
  size_by_start_.erase(free.start);
  by_size_then_start_.erase({free.size, free.start});
}

}  // namespace tidegate::internal
