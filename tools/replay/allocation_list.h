// Recorded allocations and frees, in a form that can be replayed with no look-ups.
//
// The docs call the file that holds them an allocation trace. It has nothing to do with the
// timeline that a Tracer writes.

#ifndef TIDEGATE_TOOLS_REPLAY_ALLOCATION_LIST_H_
#define TIDEGATE_TOOLS_REPLAY_ALLOCATION_LIST_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "tidegate/base/bytes.h"

namespace tidegate::tools {

// What a memory snapshot says besides its blocks.
struct SnapshotFacts {
  // The device whose blocks were taken, and the other devices that have blocks.
  size_t device = 0;
  std::vector<size_t> other_devices;
  bool has_history = false;
  // How many blocks were allocated before the history begins.
  size_t earlier_blocks = 0;
  // The most that the recorded allocator reserved.
  Bytes peak_reserved;
};

struct AllocationList {
  static constexpr size_t kMaxBlocks = 20'000'000;
  static constexpr size_t kMaxStreams = 256;
  // The limit for one block, and for all that are live at once.
  static constexpr Bytes kMaxLive = 1024 * 1024_GiB;

  struct Operation {
    enum class Kind : uint8_t { kAllocate, kFree };

    Kind kind = Kind::kAllocate;
    // A number below `streams`. A block may be freed on another stream than it was allocated on.
    uint16_t stream = 0;
    // An index into `blocks`.
    uint32_t block = 0;
    // May be zero.
    Bytes size;
  };

  struct Block {
    // The line of the file that allocates it. For a snapshot, its line in ToCsv().
    size_t line = 0;
    // The streams that use it besides the one that allocates it.
    std::vector<uint16_t> used_on;
  };

  // Each block is allocated once and freed once, so a list can be replayed again and again.
  std::vector<Operation> operations;
  std::vector<Block> blocks;
  size_t streams = 0;
  Bytes peak_live;
  // Counts RMM's "allocate failure" rows and a snapshot's "oom" entries, which are not replayed.
  size_t failed_allocations = 0;
  // The line of a spreadsheet's row of totals, which is not a block. 0 if there is none.
  size_t totals_line = 0;
  // Set if the list came from a memory snapshot.
  std::optional<SnapshotFacts> snapshot;
};

}  // namespace tidegate::tools

#endif  // TIDEGATE_TOOLS_REPLAY_ALLOCATION_LIST_H_
