// The allocations behind the raw pointers that the C interface has handed out.
//
// An open-addressed table that shifts entries back when one leaves, so an allocator's churn leaves
// no tombstones. It is kept sparse, since a collision is a mispredicted branch; the entries
// themselves lie close together, and the one freed last is used next. Thread-compatible.

#ifndef TIDEGATE_EMBED_INTERNAL_ADDRESS_BOOK_H_
#define TIDEGATE_EMBED_INTERNAL_ADDRESS_BOOK_H_

#include <cstddef>
#include <cstdint>
#include <deque>
#include <utility>
#include <vector>

namespace tidegate::internal {

template <typename Entry>
class AddressBook {
 public:
  // Null if there is none.
  Entry* Find(const void* address) { return slots_[SlotOf(address)].entry; }

  // The entry to fill in. REQUIRES: `address` is not null, and has none.
  Entry& Add(const void* address) {
    if (spare_.empty()) [[unlikely]]
      Grow();
    Entry* const entry = spare_.back();
    spare_.pop_back();
    slots_[SlotOf(address)] = {address, entry};
    return *entry;
  }

  // REQUIRES: it has an entry.
  void Remove(const void* address) {
    size_t gap = SlotOf(address);
    spare_.push_back(slots_[gap].entry);
    for (size_t slot = Next(gap); slots_[slot].address != nullptr; slot = Next(slot)) {
      const size_t displacement = (slot - Home(slots_[slot].address)) & mask_;
      if (displacement >= ((slot - gap) & mask_)) slots_[std::exchange(gap, slot)] = slots_[slot];
    }
    slots_[gap] = {};
  }

 private:
  struct Slot {
    const void* address = nullptr;
    Entry* entry = nullptr;
  };

  static constexpr size_t kFirstSize = 1024;
  static constexpr size_t kSlotsPerEntry = 16;

  size_t Home(const void* address) const {
    return ((reinterpret_cast<uintptr_t>(address) * 0x9E3779B97F4A7C15) >> 36) & mask_;
  }
  size_t Next(size_t slot) const { return (slot + 1) & mask_; }

  // Where it is, or else where it would go.
  size_t SlotOf(const void* address) const {
    size_t slot = Home(address);
    while (slots_[slot].address != address && slots_[slot].address != nullptr) slot = Next(slot);
    return slot;
  }

  [[gnu::noinline]] void Grow() {
    if (kSlotsPerEntry * entries_.size() >= mask_) {
      const std::vector<Slot> old = std::exchange(slots_, std::vector<Slot>(2 * slots_.size()));
      mask_ = slots_.size() - 1;
      for (const Slot& slot : old) {
        if (slot.address != nullptr) slots_[SlotOf(slot.address)] = slot;
      }
    }
    spare_.push_back(&entries_.emplace_back());
  }

  std::vector<Slot> slots_ = std::vector<Slot>(kFirstSize);
  size_t mask_ = kFirstSize - 1;
  std::vector<Entry*> spare_;
  std::deque<Entry> entries_;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_EMBED_INTERNAL_ADDRESS_BOOK_H_
