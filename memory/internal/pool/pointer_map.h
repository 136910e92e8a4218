// A hash map from the addresses of live blocks to their records. Thread-compatible.
//
// The records themselves are the nodes of its chains, so adding one is two stores with no search.
// The newest comes first, and is usually the next to be freed. The table is kept sparse, since each
// collision is a mispredicted branch.

#ifndef TIDEGATE_MEMORY_INTERNAL_POOL_POINTER_MAP_H_
#define TIDEGATE_MEMORY_INTERNAL_POOL_POINTER_MAP_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "tidegate/memory/internal/pool/block.h"

namespace tidegate::internal {

// It is aligned as a Shard is, because each thread writes to a map of its own.
class alignas(128) PointerMap {
 public:
  // Returns the link to the block whose `data` is `address`, or else a null link. The result is
  // valid until the next change.
  Block*& LinkTo(const void* address) {
    Block** link = &BucketOf(address);
    while (*link != nullptr && (*link)->data != address) [[unlikely]]
      link = &(*link)->next_free;
    return *link;
  }

  // REQUIRES: the block is live, and is in no map.
  void Add(Block* block) {
    if (--room_ < 0) [[unlikely]]
      Grow();
    Push(block);
  }

  // Removes the block at `link`, whose `next_free` was `next`.
  void Remove(Block*& link, Block* next) {
    ++room_;
    link = next;
  }

 private:
  static constexpr size_t kFirstSize = 1024;
  static constexpr size_t kBucketsPerEntry = 8;

  Block*& BucketOf(const void* address) {
    return buckets_[((reinterpret_cast<uintptr_t>(address) * 0x9E3779B97F4A7C15) >> 36) & mask_];
  }
  void Push(Block* block) { block->next_free = std::exchange(BucketOf(block->data), block); }

  [[gnu::noinline]] void Grow() {
    const size_t size = std::max(kFirstSize, 2 * buckets_.size());
    const std::vector<Block*> old = std::exchange(buckets_, std::vector<Block*>(size));
    mask_ = size - 1;
    room_ += static_cast<int64_t>((size / kBucketsPerEntry) - (old.size() / kBucketsPerEntry));
    for (Block* next : old) {
      while (next != nullptr) Push(std::exchange(next, next->next_free));
    }
  }

  std::vector<Block*> buckets_ = {nullptr};
  size_t mask_ = 0;
  // How many more blocks can be added before the table grows.
  int64_t room_ = 0;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_MEMORY_INTERNAL_POOL_POINTER_MAP_H_
