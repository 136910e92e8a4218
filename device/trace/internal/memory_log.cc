#include "tidegate/device/trace/internal/memory_log.h"

#include <iterator>

namespace tidegate::internal::trace {
namespace {

using What = MemoryEvent::What;

uintptr_t EndOf(const MemoryEvent& event) { return event.address + event.size.count(); }

// The first block that ends after `address`.
template <typename Blocks>
auto FirstAfter(Blocks& blocks, uintptr_t address) {
  const auto next = blocks.upper_bound(address);
  const bool inside = next != blocks.begin() && EndOf(*std::prev(next)->second) > address;
  return inside ? std::prev(next) : next;
}

}  // namespace

void MemoryLog::Add(const MemoryEvent& event) {
  // If bytes are allocated again or unmapped, their previous block is over, even if its pool never
  // reported that.
  if (event.what != What::kFreeCompleted && event.what != What::kMapped &&
      event.what != What::kSegmentAllocated) {
    Advance(live_, event);
    if (event.what == What::kFreeRequested) return;
  }
  if (event.what != What::kMapped && event.what != What::kSegmentAllocated)
    Advance(pending_, event);
  if (event.what == What::kFreeCompleted) return;
  events_.push_back(event);
  if (event.what == What::kAllocated) live_[event.address] = &events_.back();
}

const MemoryEvent* MemoryLog::Find(const void* address) const {
  const auto number = reinterpret_cast<uintptr_t>(address);
  const auto block = FirstAfter(live_, number);
  return block != live_.end() && block->first <= number ? block->second : nullptr;
}

void MemoryLog::Classify(const void* address, std::string_view kind) {
  const MemoryEvent* const found = Find(address);
  if (found == nullptr) return;
  MemoryEvent& allocation = *live_[found->address];
  allocation.label = kind;
  allocation.classified = true;
}

void MemoryLog::Advance(Blocks& blocks, const MemoryEvent& event) {
  auto block = FirstAfter(blocks, event.address);
  while (block != blocks.end() && block->first < EndOf(event)) {
    MemoryEvent& next = events_.emplace_back(*block->second);
    next.time = event.time;
    next.what = next.what == What::kAllocated ? What::kFreeRequested : What::kFreeCompleted;
    if (event.what == What::kFreeRequested) next.where = event.where;
    if (next.what == What::kFreeRequested) pending_[next.address] = &next;
    block = blocks.erase(block);
  }
}

}  // namespace tidegate::internal::trace
