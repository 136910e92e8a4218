// The allocations behind the raw pointers that the C interface has handed out.
//
// An open-addressed table that shifts entries back when one leaves. A general hash map leaves
// tombstones instead, and under an allocator's churn that alone costs half of an allocation.
// Thread-compatible.

#ifndef TIDEGATE_EMBED_INTERNAL_ADDRESS_BOOK_H_
#define TIDEGATE_EMBED_INTERNAL_ADDRESS_BOOK_H_

#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

namespace tidegate::internal {

// `Entry` has an `address()`, which is null when it is default-constructed.
template <typename Entry>
class AddressBook {
 public:
  // Null if there is none. It is valid until the next change.
  Entry* Find(const void* address) {
    for (size_t slot = Home(address); slots_[slot].address() != nullptr; slot = Next(slot)) {
      if (slots_[slot].address() == address) return &slots_[slot];
    }
    return nullptr;
  }

  // The empty entry to fill in for `address`. REQUIRES: it has none.
  Entry& Add(const void* address) {
    if (4 * ++size_ > mask_) [[unlikely]]
      Grow();
    return Vacancy(address);
  }

  void Remove(Entry* entry) {
    auto gap = static_cast<size_t>(entry - slots_.data());
    for (size_t slot = Next(gap); slots_[slot].address() != nullptr; slot = Next(slot)) {
      const size_t displacement = (slot - Home(slots_[slot].address())) & mask_;
      if (displacement >= ((slot - gap) & mask_)) slots_[std::exchange(gap, slot)] = slots_[slot];
    }
    slots_[gap] = {};
    --size_;
  }

 private:
  static constexpr size_t kFirstSize = 256;

  size_t Home(const void* address) const {
    return ((reinterpret_cast<uintptr_t>(address) * 0x9E3779B97F4A7C15) >> 36) & mask_;
  }
  size_t Next(size_t slot) const { return (slot + 1) & mask_; }

  Entry& Vacancy(const void* address) {
    size_t slot = Home(address);
    while (slots_[slot].address() != nullptr) slot = Next(slot);
    return slots_[slot];
  }

  [[gnu::noinline]] void Grow() {
    const std::vector<Entry> old = std::exchange(slots_, std::vector<Entry>(2 * slots_.size()));
    mask_ = slots_.size() - 1;
    for (const Entry& entry : old) {
      if (entry.address() != nullptr) Vacancy(entry.address()) = entry;
    }
  }

  std::vector<Entry> slots_ = std::vector<Entry>(kFirstSize);
  size_t mask_ = kFirstSize - 1;
  size_t size_ = 0;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_EMBED_INTERNAL_ADDRESS_BOOK_H_
