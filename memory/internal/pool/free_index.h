// Finds free blocks by size, as a TLSF (two-level segregated fit) allocator does. Every operation
// takes constant time.
//
// Each power of two is cut into 64 classes, each with a list and a bit that says it is not empty.

#ifndef TIDEGATE_MEMORY_INTERNAL_POOL_FREE_INDEX_H_
#define TIDEGATE_MEMORY_INTERNAL_POOL_FREE_INDEX_H_

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>

#include "tidegate/base/bytes.h"
#include "tidegate/memory/internal/pool/block.h"

namespace tidegate::internal {

class FreeIndex {
 public:
  // Sizes are multiples of 64 bytes and below this.
  static constexpr Bytes kSizeLimit{uint64_t{1} << 48};

  void Insert(Block* block) { InsertInto(ClassOf(block->size), block); }

  // Moves a block whose size has changed to its new class. A large block usually stays where it is.
  [[gnu::always_inline]] void Update(Block* block) {
    const size_t size_class = ClassOf(block->size);
    if (size_class == block->size_class) return;
    Remove(block);
    InsertInto(size_class, block);
  }

  [[gnu::always_inline]] void Remove(Block* block) {
    if (block->next_free != nullptr) block->next_free->previous_free = block->previous_free;
    if (block->previous_free != nullptr) {
      block->previous_free->next_free = block->next_free;
      return;
    }
    const size_t size_class = block->size_class;
    heads_[size_class] = block->next_free;
    if (block->next_free != nullptr) return;
    classes_[size_class / 64] &= ~Bit(size_class % 64);
    if (classes_[size_class / 64] == 0) levels_ &= ~Bit(size_class / 64);
  }

  // Returns a block of at least `size` that is close to the best fit, or null.
  Block* Find(Bytes size) const {
    // Standard TLSF rounds up to the next class at once. Workloads repeat their sizes, so that
    // would pass over exact fits and waste a tenth of the memory.
    constexpr int kMostTries = 8;
    const size_t size_class = ClassOf(size);
    Block* best = nullptr;
    Block* block = heads_[size_class];
    for (int tries = 0; block != nullptr && tries < kMostTries; ++tries, block = block->next_free) {
      if (block->size == size) return block;
      if (block->size > size && (best == nullptr || block->size < best->size)) best = block;
    }
    return best != nullptr ? best : FirstAbove(size_class);
  }

  // `visit` must not change the index.
  template <typename Visit>
  void ForEach(Visit visit) const {
    for (Block* head = FirstAbove(0); head != nullptr; head = FirstAbove(head->size_class)) {
      for (Block* block = head; block != nullptr; block = block->next_free) visit(block);
    }
  }

 private:
  static constexpr size_t kLevels = 43;

  static constexpr uint64_t Bit(size_t index) { return uint64_t{1} << index; }
  static constexpr uint64_t BitsAbove(size_t index) { return ~uint64_t{1} << index; }

  // A size's class is given by its exponent and its top seven bits, which is how a double begins.
  // Converting to a double is quicker than counting zeros and shifting.
  static size_t ClassOf(Bytes size) {
    const auto bits = [](double value) { return std::bit_cast<uint64_t>(value) >> 46; };
    return bits(static_cast<double>(static_cast<int64_t>(size.count()))) - bits(32);
  }

  [[gnu::always_inline]] void InsertInto(size_t size_class, Block* block) {
    Block*& head = heads_[size_class];
    block->size_class = static_cast<uint16_t>(size_class);
    block->previous_free = nullptr;
    block->next_free = head;
    if (head != nullptr) head->previous_free = block;
    head = block;
    classes_[size_class / 64] |= Bit(size_class % 64);
    levels_ |= Bit(size_class / 64);
  }

  Block* FirstAbove(size_t size_class) const {
    size_t level = size_class / 64;
    uint64_t classes = classes_[level] & BitsAbove(size_class % 64);
    if (classes == 0) {
      const uint64_t levels = levels_ & BitsAbove(level);
      if (levels == 0) return nullptr;
      level = std::countr_zero(levels);
      classes = classes_[level];
    }
    return heads_[(level * 64) + std::countr_zero(classes)];
  }

  uint64_t levels_ = 0;
  std::array<uint64_t, kLevels> classes_{};
  std::array<Block*, kLevels * 64> heads_{};
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_MEMORY_INTERNAL_POOL_FREE_INDEX_H_
