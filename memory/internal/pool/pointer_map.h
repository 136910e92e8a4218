// A hash map from the addresses of live blocks to their records. Thread-compatible.
//
// It uses linear probing with backward-shift deletion, so an allocator's churn leaves no
// tombstones. It is kept sparse, since each collision is a mispredicted branch.

#ifndef TIDEGATE_MEMORY_INTERNAL_POOL_POINTER_MAP_H_
#define TIDEGATE_MEMORY_INTERNAL_POOL_POINTER_MAP_H_

#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

namespace tidegate::internal {

struct Block;

class PointerMap {
 public:
  // Returns the slot that holds `address`, or else the empty slot where it would go. The result is
  // valid until the next change.
  size_t SlotOf(const void* address) const {
    size_t slot = IdealSlot(address);
    while (slots_[slot].address != address && slots_[slot].address != nullptr) slot = Next(slot);
    return slot;
  }
  // Null if the slot is empty.
  Block* At(size_t slot) const { return slots_[slot].block; }

  // REQUIRES: `address` is not null, and is not in the map.
  void Add(const void* address, Block* block) {
    if (++count_ * kSlotsPerEntry > mask_) [[unlikely]]
      Grow();
    slots_[SlotOf(address)] = {address, block};
  }

  // REQUIRES: the slot is not empty.
  void Remove(size_t gap) {
    --count_;
    for (size_t slot = Next(gap); slots_[slot].address != nullptr; slot = Next(slot)) {
      const size_t displacement = (slot - IdealSlot(slots_[slot].address)) & mask_;
      if (displacement >= ((slot - gap) & mask_)) slots_[std::exchange(gap, slot)] = slots_[slot];
    }
    slots_[gap] = {};
  }

 private:
  struct Slot {
    const void* address = nullptr;
    Block* block = nullptr;
  };

  static constexpr size_t kFirstSize = 1024;
  static constexpr size_t kSlotsPerEntry = 8;

  size_t IdealSlot(const void* address) const {
    return ((reinterpret_cast<uintptr_t>(address) * 0x9E3779B97F4A7C15) >> 36) & mask_;
  }
  size_t Next(size_t slot) const { return (slot + 1) & mask_; }

  [[gnu::noinline]] void Grow() {
    const std::vector<Slot> old = std::exchange(slots_, std::vector<Slot>(2 * slots_.size()));
    mask_ = slots_.size() - 1;
    for (const Slot& slot : old) {
      if (slot.address != nullptr) slots_[SlotOf(slot.address)] = slot;
    }
  }

  std::vector<Slot> slots_ = std::vector<Slot>(kFirstSize);
  size_t mask_ = kFirstSize - 1;
  size_t count_ = 0;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_MEMORY_INTERNAL_POOL_POINTER_MAP_H_
