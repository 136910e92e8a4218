// The record of one stretch of memory. It is kept on the host, never in the memory itself.

#ifndef TIDEGATE_MEMORY_INTERNAL_BLOCK_H_
#define TIDEGATE_MEMORY_INTERNAL_BLOCK_H_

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
    // In its lane's index. Its fence is ordered on the lane's stream.
    kFree,
    // Freed, but its fence is not yet ordered on the lane's stream. It is never merged.
    kAside,
    // Whole granules with no memory behind them.
    kHole,
    // Taken by a thread that is mapping, unmapping or waiting for it, outside the heap's lock.
    kClaimed,
    // Describes no memory: a spare record, or the end of a range.
    kUnused,
  };

  std::byte* end() const { return address + size.count(); }

  Fence fence() const {
    Fence all = others;
    all.Add(own);
    return all;
  }

  // Call it when either list has been changed.
  void NoteSharing() { shared = !others.empty() || !users.empty(); }

  // A neighbour reads only this first cache line, unless other streams were involved.
  std::byte* address = nullptr;
  Bytes size;
  // Its neighbours in memory.
  Block* previous = nullptr;
  Block* next = nullptr;
  // Its neighbours in its size class; `next_free` also chains spare records.
  Block* previous_free = nullptr;
  Block* next_free = nullptr;
  Lane* lane = nullptr;
  State state = State::kUnused;
  // False only if `others` and `users` are empty.
  bool shared = false;
  uint16_t size_class = 0;

  // The work that may still use a block that is not live: a point of its lane's slot, and those
  // of other streams below. Apart, because there are seldom any others.
  Point own;
  // Live: tells this allocation from the record's earlier ones. Aside: its place in line.
  uint64_t serial = 0;
  // Live only.
  std::string_view label;
  // Live, and in a PointerTable: what its Allocation has beyond the above.
  Bytes requested;
  Point birth;

  // A live block has only the points of graphs that captured it.
  Fence others;
  // Aside: a point of `others` that is not ordered yet.
  Point blocker;
  // Live: the other streams that use it, which are marked when it is freed.
  std::vector<Stream> users;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_MEMORY_INTERNAL_BLOCK_H_
