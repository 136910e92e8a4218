// A lane is the free list of one stream, of the host or of a graph, which can reuse the blocks in
// it without waiting.

#ifndef TIDEGATE_MEMORY_INTERNAL_POOL_LANE_H_
#define TIDEGATE_MEMORY_INTERNAL_POOL_LANE_H_

#include <cstddef>
#include <cstdint>

#include "absl/container/btree_map.h"
#include "tidegate/memory/internal/pool/block.h"
#include "tidegate/memory/internal/pool/free_index.h"
#include "tidegate/sync/stream.h"

namespace tidegate::internal {

class Shard;

// Identifies a lane by who reuses its memory: a stream, the host, or the work of a graph. The lane
// of a graph or a PrivatePool is called private.
struct LaneId {
  StreamId slot() const { return is_private() ? graph.stream() : stream.id(); }
  bool is_private() const { return graph != Point(); }
  friend bool operator==(const LaneId&, const LaneId&) = default;

  // Unset for the host and for a PrivatePool, on which only complete work is ordered.
  Stream stream;
  // For a private lane, the point of its graph or PrivatePool. Every block that is freed into the
  // lane gets this as its `own` point, which keeps everyone else from taking or unmapping the
  // block.
  Point graph;
  // A stream or the host may have a second lane, for its small blocks.
  bool small = false;
  // And a third, for its freed blocks that have extents. Nobody allocates from that one.
  bool spent = false;
};

// The freed blocks of one stream slot.
struct Lane : LaneId {
  Shard* shard = nullptr;
  // Live blocks with a lower serial number were allocated by earlier streams in the same slot.
  uint64_t first_serial = 0;
  // For each point, the first in the list of the pending blocks that wait for it.
  absl::btree_map<Point, Block*> pending;
  FreeIndex index;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_MEMORY_INTERNAL_POOL_LANE_H_
