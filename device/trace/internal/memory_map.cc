#include "tidegate/device/trace/internal/memory_map.h"

#include <algorithm>
#include <iterator>
#include <utility>

namespace tidegate::internal {
namespace {

uintptr_t EndOf(const auto& range) { return range.address + range.size; }

// The first of `ranges` that ends after `address`.
auto FirstPast(auto& ranges, uintptr_t address) {
  const auto next = ranges.upper_bound(address);
  const bool inside = next != ranges.begin() && EndOf(std::prev(next)->second) > address;
  return inside ? std::prev(next) : next;
}

}  // namespace

void MemoryMap::Apply(const MemoryEvent& event) {
  using enum MemoryEvent::What;
  const uint64_t size = event.size.count();
  if (size == 0) return;
  switch (event.what) {
    case kAllocated:
      blocks_[event.address] = {.address = event.address, .size = size, .allocation = &event};
      break;
    case kFreeRequested:
      if (const auto block = blocks_.find(event.address); block != blocks_.end()) {
        block->second.free_requested = true;
      }
      break;
    case kFreeCompleted:
      blocks_.erase(event.address);
      break;
    case kMapped:
    case kSegmentAllocated:
      Add({.address = event.address, .size = size, .mapped = event.what == kMapped});
      break;
    case kUnmapped:
    case kSegmentFreed:
      Remove(event.address, event.address + size);
      break;
  }
}

void MemoryMap::Add(Segment segment) {
  Remove(segment.address, EndOf(segment));
  const auto joins = [](const Segment& first, const Segment& second) {
    return first.mapped && second.mapped && EndOf(first) == second.address;
  };
  auto next = segments_.lower_bound(segment.address);
  if (next != segments_.end() && joins(segment, next->second)) {
    segment.size += next->second.size;
    next = segments_.erase(next);
  }
  if (next != segments_.begin() && joins(std::prev(next)->second, segment)) {
    std::prev(next)->second.size += segment.size;
  } else {
    segments_.emplace(segment.address, segment);
  }
}

void MemoryMap::Remove(uintptr_t begin, uintptr_t end) {
  for (auto at = FirstPast(segments_, begin); at != segments_.end() && at->first < end;) {
    const Segment cut = at->second;
    at = segments_.erase(at);
    if (cut.address < begin)
      segments_[cut.address] = {cut.address, begin - cut.address, cut.mapped};
    if (EndOf(cut) > end) segments_[end] = {end, EndOf(cut) - end, cut.mapped};
  }
}

std::vector<MemoryEvent> MemoryMap::MapsMissingFor(const MemoryEvent& event) const {
  std::vector<MemoryEvent> maps;
  const auto map = [&](uintptr_t from, uintptr_t to) {
    if (from >= to) return;
    maps.push_back({.what = MemoryEvent::What::kMapped,
                    .time = event.time,
                    .device = event.device,
                    .address = from,
                    .size = Bytes(to - from)});
  };
  uintptr_t cursor = event.address;
  const uintptr_t end = cursor + event.size.count();
  for (auto at = FirstPast(segments_, cursor); at != segments_.end() && at->first < end; ++at) {
    map(std::exchange(cursor, EndOf(at->second)), at->first);
  }
  map(cursor, end);
  return maps;
}

std::vector<MemoryMap::Segment> MemoryMap::Segments() const {
  std::vector<Segment> segments;
  for (auto [address, segment] : segments_) {
    uintptr_t cursor = address;
    const auto fill_to = [&cursor, &blocks = segment.blocks](uintptr_t end, Block block) {
      if (end <= cursor) return;
      block.address = std::exchange(cursor, end);
      block.size = end - block.address;
      blocks.push_back(block);
    };
    // The viewer adds sizes up to find addresses, so a block is cut to fit its segment.
    const uintptr_t end = EndOf(segment);
    for (auto at = FirstPast(blocks_, cursor); at != blocks_.end() && at->first < end; ++at) {
      fill_to(at->first, {});
      fill_to(std::min(EndOf(at->second), end), at->second);
    }
    fill_to(end, {});
    segments.push_back(std::move(segment));
  }
  return segments;
}

}  // namespace tidegate::internal
