// A stream-ordered allocator for one device's memory.
//
// Memory may be freed while work on it is still queued. It goes back to the stream that it was
// allocated on, which can reuse it at once because its later work runs later. A block that other
// streams used stays pending until their work is ordered or complete. Allocating from freed memory
// and freeing take one short lock and, on own and lazy streams, make no driver call. The exception
// is the first reuse of a large block that was mapped in extents, which docs/design.md describes.
//
// Blocks are aligned to 256 bytes and never move. Thread-safe; calls about one allocation must not
// race with its Free().

#ifndef TIDEGATE_MEMORY_POOL_H_
#define TIDEGATE_MEMORY_POOL_H_

#include <memory>
#include <source_location>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tidegate/base/bytes.h"
#include "tidegate/memory/allocation.h"
#include "tidegate/memory/budget.h"
#include "tidegate/memory/pause_options.h"
#include "tidegate/memory/pool_options.h"
#include "tidegate/sync/sync_manager.h"

namespace tidegate {

class Pool {
 public:
  // A pool is a handle: its copies share the memory, which goes back to the system when the last
  // of them is gone and the work on it is complete.
  static absl::StatusOr<Pool> Create(std::shared_ptr<SyncManager> sync, Budget budget,
                                     int device = 0, const PoolOptions& options = {});

  // Returns memory for work submitted to `stream` from now on. Earlier work may still be using it,
  // so other streams must call Use() first, and the host must wait for its birth(). The message of
  // a kResourceExhausted says what is using the budget.
  absl::StatusOr<Allocation> Allocate(Bytes size, const Stream& stream,
                                      const AllocateOptions& options = {});

  // Returns memory that no earlier work uses, for callers that have no stream.
  absl::StatusOr<Allocation> AllocateSync(Bytes size, const AllocateOptions& options = {});

  // Call it before submitting work on the allocation to another stream. It makes that stream wait
  // for the memory's previous users, and makes Free() cover it. It does not order this allocation's
  // own reads and writes: a Blob does that. In a graph's capture call it for its own stream too,
  // so that the memory stays with the graph.
  absl::Status Use(const Allocation& allocation, const Stream& stream);

  // Use() for a caller that orders the streams itself, as PyTorch's record_stream() does: Free()
  // covers the stream, but it is not made to wait, and gets no peer access.
  absl::Status RecordStream(const Allocation& allocation, const Stream& stream);

  // The work that Free() would cover if it were called now, for a caller that takes over tracking.
  // kInvalidArgument unless the allocation is a live one of this pool.
  absl::StatusOr<Fence> UsesOf(const Allocation& allocation);

  // Frees the allocation after all work submitted so far to its own stream, and to the streams
  // given to Use() or RecordStream(). It marks those streams, so an eager one must still exist or
  // have been retired.
  absl::Status Free(const Allocation& allocation,
                    std::source_location where = std::source_location::current());
  // The same for a caller who tracked the work itself: `uses` must cover all of it.
  absl::Status Free(const Allocation& allocation, const Fence& uses,
                    std::source_location where = std::source_location::current());

  // Gives back every granule that is free and whose work is complete, and returns how many bytes.
  absl::StatusOr<Bytes> Trim();

  // Gives all of the pool's physical memory back, and keeps its addresses, so that pointers and
  // captured graphs are valid again after Resume(). To pause only some memory, give it a pool of
  // its own with the same budget.
  //
  // It waits for the work that freeing every block would cover, and for the launches so far of the
  // graphs that hold blocks. From the call until Resume(), submit no work on the memory and have no
  // view of it open. Meanwhile, allocating and opening a view are kFailedPrecondition, and freeing
  // works. Pausing a paused pool does not change what was kept.
  //
  // An error loses nothing that was to be kept, and leaves the pool running unless the driver
  // failed. kUnimplemented if the backend cannot map.
  absl::Status Pause(const PauseOptions& options = {});
  // Maps the memory again, except for what has been freed, and restores the contents that were
  // kept. It waits and evicts as an allocation does. On return any stream may use the memory. After
  // an error the pool is still paused, and the call can be repeated. It does nothing to a pool that
  // is running.
  absl::Status Resume(absl::Duration timeout = kDefaultMemoryTimeout);
  bool paused() const;
  // The bytes that the host holds for a paused pool. Trim() drops those of blocks that were freed.
  Bytes saved() const;

  // From now on the blocks of up to this size are the ones that are kept together, as
  // `separate_small_blocks` describes. It reserves the range, and does nothing if there is none.
  absl::Status SetSmallBlockLimit(Bytes largest);

  // For a framework whose programs may use a block on another stream without declaring it, as
  // PyTorch's may. From now on free memory stays with its stream until a shortage or a trim, and
  // then follows the work of all lazy streams that have allocated here.
  void ExpectUndeclaredUses();
  bool expects_undeclared_uses() const;

  MemoryStats stats() const;
  // Starts the peaks again from the present figures.
  void ResetPeaks();

  // Lists all of the pool's blocks in order of address. Allocations wait while it runs.
  std::vector<BlockInfo> Blocks() const;
  // Returns the address range that holds all of the pool's blocks, or an empty one if the backend
  // cannot map. The range is reserved by this call or by the first allocation; until then the pool
  // does not touch the device.
  absl::StatusOr<std::span<std::byte>> Range();

  int device() const;
  // The unit in which the pool grows and shrinks.
  Bytes granule() const;
  Budget budget() const;
  SyncManager& sync() const;

  // Walks every block, and says which internal rule is broken, if any. For tests.
  absl::Status CheckInvariants() const;

 private:
  friend class Blob;
  friend class PointerTable;
  friend class PrivatePool;

  explicit Pool(std::shared_ptr<internal::Allocator> allocator);

  std::shared_ptr<internal::Allocator> allocator_;
};

}  // namespace tidegate

#endif  // TIDEGATE_MEMORY_POOL_H_
