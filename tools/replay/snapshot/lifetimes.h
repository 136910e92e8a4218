// Turns one device's history, whose beginning may be missing, into the lifetimes of its blocks.
//
// It belongs to one thread.

#ifndef TIDEGATE_TOOLS_REPLAY_SNAPSHOT_LIFETIMES_H_
#define TIDEGATE_TOOLS_REPLAY_SNAPSHOT_LIFETIMES_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "tidegate/tools/replay/allocation_list_builder.h"

namespace tidegate::tools {

class Lifetimes {
 public:
  struct Block {
    uint64_t address = 0;
    uint64_t size = 0;
    uint64_t stream = 0;
  };

  // Call these for the history's events, in order. A block lives until its free completes, since
  // only then is its memory known to be out of use.
  void Allocate(const Block& block);
  void RequestFree(const Block& block);
  void CompleteFree(const Block& block);

  // Notes a block that is live at the end. Call it after the history.
  void Remain(const Block& block) { Live(block); }

  size_t blocks() const { return rows_.size(); }
  // How many blocks have their allocation in the history.
  size_t allocations() const { return allocations_; }

  // Gives every block to `builder`. Blocks that were never freed end after the last event.
  absl::Status AddTo(AllocationListBuilder& builder) const;

 private:
  struct Row {
    uint64_t size = 0;
    uint64_t stream = 0;
    uint64_t lower = 0;
    std::optional<uint64_t> upper;
  };

  // The row of the live block at this address, which is added if its allocation was not seen.
  Row& Live(const Block& block);
  Row& Add(const Block& block, uint64_t lower);

  std::vector<Row> rows_;
  // The latest row of each address.
  absl::flat_hash_map<uint64_t, size_t> latest_;
  uint64_t tick_ = 0;
  size_t allocations_ = 0;
};

}  // namespace tidegate::tools

#endif  // TIDEGATE_TOOLS_REPLAY_SNAPSHOT_LIFETIMES_H_
