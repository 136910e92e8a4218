// A supply of Block records, and the two ways in which neighbouring records are split and joined.
//
// A record always goes back to the supply that it came from, and its memory is never freed, so a
// stale Allocation can always be checked. Thread-compatible.

#ifndef TIDEGATE_MEMORY_INTERNAL_POOL_BLOCK_RECORDS_H_
#define TIDEGATE_MEMORY_INTERNAL_POOL_BLOCK_RECORDS_H_

#include <cstddef>
#include <deque>
#include <memory_resource>
#include <utility>

#include "tidegate/base/bytes.h"
#include "tidegate/memory/internal/pool/block.h"

namespace tidegate::internal {

class BlockRecords {
 public:
  // The record has no `others`. Its other fields are as its last user left them.
  Block* New() {
    if (spare_ == nullptr) [[unlikely]]
      return Grow();
    return std::exchange(spare_, spare_->next_free);
  }
  // REQUIRES: `others` is empty.
  void Delete(Block* block) {
    block->state = Block::State::kUnused;
    block->next_free = std::exchange(spare_, block);
  }

  // Returns a new record, with no fence, for the first `size` bytes. `block` keeps the rest.
  Block* SplitFront(Block* block, Bytes size) {
    Block* front = New();
    front->address = block->address;
    front->size = size;
    front->lane = block->lane;
    front->previous = block->previous;
    front->next = block;
    block->previous->next = front;
    block->previous = front;
    block->address += size.count();
    block->size -= size;
    return front;
  }

  // Merges the previous block into `block`. The previous one must be in no list and have no
  // `others`, and its `own` point is dropped.
  void AbsorbPrevious(Block* block) {
    Block* const previous = block->previous;
    block->address = previous->address;
    block->size += previous->size;
    block->previous = previous->previous;
    block->previous->next = block;
    Delete(previous);
  }

  // An upper bound on the number of blocks.
  size_t size() const { return records_.size(); }

  // Visits the records that describe memory.
  template <typename Visit>
  void ForEach(Visit visit) {
    for (Block& block : records_) {
      if (block.state != Block::State::kUnused && !block.is_boundary()) visit(block);
    }
  }

 private:
  [[gnu::noinline]] Block* Grow() { return &records_.emplace_back(); }

  Block* spare_ = nullptr;
  // Records are allocated in large chunks, so that they do not fragment the process's malloc heap.
  std::pmr::monotonic_buffer_resource memory_{std::pmr::new_delete_resource()};
  std::pmr::deque<Block> records_{&memory_};
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_MEMORY_INTERNAL_POOL_BLOCK_RECORDS_H_
