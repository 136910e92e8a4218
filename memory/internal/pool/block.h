// The record of one contiguous block of an allocator's memory. Records are kept on the host, never
// in the memory that they describe.

#ifndef TIDEGATE_MEMORY_INTERNAL_POOL_BLOCK_H_
#define TIDEGATE_MEMORY_INTERNAL_POOL_BLOCK_H_

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <vector>

#include "tidegate/base/bytes.h"
#include "tidegate/sync/fence.h"
#include "tidegate/sync/stream.h"

namespace tidegate::internal {

struct Lane;

struct alignas(64) Block {
  enum class State : uint8_t {
    kLive,
    // The block is in its lane's free index. Its fence is ordered on the lane's stream.
    kFree,
    // The block is freed, but its fence is not yet ordered on the lane's stream. It is not merged
    // with its neighbours, which it would hold up.
    kPending,
    // The block is whole granules with no memory mapped behind them.
    kHole,
    // A thread is mapping, unmapping or waiting for the block, outside the heap's lock.
    kClaimed,
    // The record describes no memory: it is spare, or it is the sentinel at the end of a range.
    kUnused,
    // The record describes no memory, and ends a run of one shard's blocks.
    kBoundary,
    // The boundary before the unmapped tail.
    kLastBoundary,
  };

  std::byte* end() const { return address + size.count(); }
  bool is_boundary() const { return state >= State::kBoundary; }

  // The neighbours in memory, past any boundaries. REQUIRES: every shard is locked.
  Block* before() const {
    Block* block = previous;
    while (block->is_boundary()) block = block->previous;
    return block;
  }
  Block* after() const {
    Block* block = next;
    while (block->is_boundary()) block = block->next;
    return block;
  }

  Fence fence() const {
    Fence all = others;
    all.Add(own);
    return all;
  }

  // Updates `shared`. Call it after changing `others` or `users`.
  void NoteSharing() { shared = born_private || has_extents || !others.empty() || !users.empty(); }

  // Merging with a neighbour reads only this first cache line of it, unless other streams used it.
  std::byte* address = nullptr;
  Bytes size;
  // Its neighbours in memory, or the boundaries that stand for them.
  Block* previous = nullptr;
  Block* next = nullptr;
  // Its neighbours in its size class, or among the pending blocks with its blocker. `next_free`
  // also chains spare records, and live blocks in a PointerMap.
  Block* previous_free = nullptr;
  Block* next_free = nullptr;
  Lane* lane = nullptr;
  State state = State::kUnused;
  // False only if `others` and `users` are empty, and the next two are false.
  bool shared = false;
  // Whether a live block was allocated in a private lane. Otherwise false.
  bool born_private = false;
  // Whether a live block is mapped in extents. Otherwise false.
  bool has_extents = false;
  uint16_t size_class = 0;

  // The work on the lane's own stream that may still use a freed block. The rest of its fence is in
  // `others`, which is kept separately because it is usually empty.
  Point own;
  // For a live block, the allocation's serial number, which tells it from earlier allocations with
  // this record. For a pending block, its position in the order of frees.
  uint64_t serial = 0;
  // The label of a live block.
  std::string_view label;
  // The rest of the Allocation, saved here for a live block that is in a PointerTable.
  std::byte* data = nullptr;
  Bytes requested;
  Point birth;
  // For a pending block, one point of `others` that is not ordered yet.
  Point blocker;

  // The points of other streams that may still use the block. A live block has only the points of
  // graphs that captured it.
  Fence others;
  // For a live block, the other streams that use it. They are marked when it is freed.
  std::vector<Stream> users;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_MEMORY_INTERNAL_POOL_BLOCK_H_
