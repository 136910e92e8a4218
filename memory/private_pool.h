// A part of a pool that is reserved for work which the SyncManager cannot track: graphs that a
// framework captures and launches by itself, or a stream that may be destroyed at any time.
//
// The caller promises that all work on this memory runs in the order of these calls. So freed
// memory is reused here at once, and nowhere else until Release(). A private pool never touches the
// stream, which makes it safe in a capture that the SyncManager was not told of. It counts towards
// the pool's budget and statistics, and takes only memory that no earlier work uses. For other
// streams, call Pool::RecordStream().
//
// A GraphCapture needs no private pool, because it does the same for each of its streams.
// Thread-safe.

#ifndef TIDEGATE_MEMORY_PRIVATE_POOL_H_
#define TIDEGATE_MEMORY_PRIVATE_POOL_H_

#include <cstddef>
#include <memory>
#include <source_location>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tidegate/base/internal/mutex.h"
#include "tidegate/memory/pool.h"
#include "tidegate/sync/graph_capture.h"

namespace tidegate {

class PrivatePool {
 public:
  // `stream` only names the work to the race checker and the tracer.
  PrivatePool(Pool pool, StreamHandle stream);
  // Does what Release() does. REQUIRES: all of its allocations have been freed.
  ~PrivatePool() = default;

  absl::StatusOr<Allocation> Allocate(Bytes size, const AllocateOptions& options = {});
  // Takes memory that was freed here since the last Release(), to put the pool back as it was when
  // a graph was captured. It waits if other streams still use that memory.
  absl::StatusOr<Allocation> AllocateAt(std::byte* address, Bytes size,
                                        const AllocateOptions& options = {});
  absl::Status Free(const Allocation& allocation,
                    std::source_location where = std::source_location::current());

  // Gives what is free back to the pool. REQUIRES: the work on that is complete, and no graph that
  // uses it will be launched again.
  void Release();

  // Lists the blocks allocated since the last Release(), live or freed, in order of address.
  std::vector<BlockInfo> Blocks();

 private:
  // Returns the token for the work since the last Release(). Its point cannot complete while the
  // caller holds the result.
  absl::StatusOr<std::shared_ptr<const UntrackedWork>> CurrentWork();

  const Pool pool_;
  const StreamHandle stream_;

  internal::Mutex mu_;
  std::shared_ptr<const UntrackedWork> work_ ABSL_GUARDED_BY(mu_);  // Null until it is needed.
};

}  // namespace tidegate

#endif  // TIDEGATE_MEMORY_PRIVATE_POOL_H_
