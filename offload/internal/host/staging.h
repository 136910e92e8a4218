// A few pinned buffers of one size, through which files' bytes pass. Thread-safe.

#ifndef TIDEGATE_OFFLOAD_INTERNAL_HOST_STAGING_H_
#define TIDEGATE_OFFLOAD_INTERNAL_HOST_STAGING_H_

#include <condition_variable>
#include <cstddef>
#include <mutex>
#include <vector>

#include "absl/status/statusor.h"
#include "tidegate/memory/pinned_arena.h"

namespace tidegate::internal {

class Staging {
 public:
  // The buffers are allocated when the first is needed, and add up to no more than `limit`.
  Staging(PinnedArena arena, Bytes limit);
  Staging(const Staging&) = delete;
  Staging& operator=(const Staging&) = delete;
  // REQUIRES: all have been put back.
  ~Staging();

  // Whole pages.
  Bytes buffer_size() const { return buffer_size_; }
  Bytes allocated() const;

  // Blocks until one is free. It is aligned to a page.
  absl::StatusOr<std::byte*> Take();
  // REQUIRES: all work on it is complete.
  void Put(std::byte* buffer);

 private:
  // REQUIRES: mu_.
  absl::Status Allocate();

  PinnedArena arena_;
  const Bytes limit_;
  const Bytes buffer_size_;

  mutable std::mutex mu_;
  std::condition_variable returned_;
  // All guarded by mu_.
  Allocation all_;
  std::vector<std::byte*> free_;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_OFFLOAD_INTERNAL_HOST_STAGING_H_
