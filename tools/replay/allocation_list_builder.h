// Assembles an AllocationList for the reader of any format, and enforces the list's limits.
//
// It belongs to one thread. Errors are kInvalidArgument.

#ifndef TIDEGATE_TOOLS_REPLAY_ALLOCATION_LIST_BUILDER_H_
#define TIDEGATE_TOOLS_REPLAY_ALLOCATION_LIST_BUILDER_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "tidegate/base/bytes.h"
#include "tidegate/tools/replay/allocation_list.h"

namespace tidegate::tools {

class AllocationListBuilder {
 public:
  using Operation = AllocationList::Operation;

  // Streams are numbered in the order in which they are first named.
  absl::StatusOr<uint16_t> StreamNumber(std::string_view name);
  std::optional<uint16_t> FindStream(std::string_view name) const;

  // Adds a block, and returns the operation that allocates it. The caller then places that in time,
  // with either AddLifetime() or Append().
  absl::StatusOr<Operation> AddBlock(Bytes size, std::string_view stream, size_t line);

  // The block is live from tick `lower` until just before `upper`. Calls may come in any order.
  void AddLifetime(const Operation& allocation, int64_t lower, int64_t upper);
  // For a log, whose operations are in order already.
  void Append(const Operation& operation) { list_.operations.push_back(operation); }

  // The list so far, for a reader to add what only its format has.
  AllocationList& list() { return list_; }
  const AllocationList& list() const { return list_; }

  // Orders the lifetimes, and finds the peak.
  absl::StatusOr<AllocationList> Build() &&;

 private:
  // The order within one tick: frees, then blocks that end as they begin, then allocations.
  enum class Phase : uint8_t { kFrees, kInstants, kAllocations };
  struct Timed {
    int64_t tick;
    Phase phase;
    Operation operation;
  };

  AllocationList list_;
  absl::flat_hash_map<std::string, uint16_t> streams_;
  std::vector<Timed> timed_;
};

// The operation that frees a block, on the stream that allocated it.
inline AllocationList::Operation FreeOf(AllocationList::Operation allocation) {
  allocation.kind = AllocationList::Operation::Kind::kFree;
  return allocation;
}

}  // namespace tidegate::tools

#endif  // TIDEGATE_TOOLS_REPLAY_ALLOCATION_LIST_BUILDER_H_
