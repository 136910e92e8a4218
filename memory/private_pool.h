// Part of a pool that is kept for one line of work which the service cannot follow: graphs that a
// framework captures and launches by itself, or a stream that may be destroyed at any time.
//
// The caller promises that all work on its memory runs in the order of these calls. So what is
// freed is reused here at once, and nowhere else until Release(). It never touches the stream, and
// so is safe in a capture that was not announced. It counts towards the pool's budget and figures,
// and takes only memory that no earlier work uses. For other streams, call Pool::RecordStream().
//
// A GraphCapture needs none: it does the same for each of its streams. Thread-safe.

#ifndef TIDEGATE_MEMORY_PRIVATE_POOL_H_
#define TIDEGATE_MEMORY_PRIVATE_POOL_H_

#include <cstddef>
#include <memory>
#include <mutex>
#include <source_location>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tidegate/memory/pool.h"
#include "tidegate/sync/graph_capture.h"

namespace tidegate {

class PrivatePool {
 public:
  // `stream` only names the work to the race checker and the tracer.
  PrivatePool(Pool pool, StreamHandle stream);
  // As Release(). REQUIRES: all of its allocations have been freed.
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

  // What it has allocated since the last Release(), live or not, by address.
  std::vector<BlockInfo> Blocks();

 private:
  // The work since the last Release(). Holding the result keeps its point from completing.
  absl::StatusOr<std::shared_ptr<const UntrackedWork>> CurrentWork();

  const Pool pool_;
  const StreamHandle stream_;

  std::mutex mu_;
  std::shared_ptr<const UntrackedWork> work_;  // Null until it is needed. Guarded by mu_.
};

}  // namespace tidegate

#endif  // TIDEGATE_MEMORY_PRIVATE_POOL_H_
