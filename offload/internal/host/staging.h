// A few pinned buffers of one size, through which files' bytes pass. Thread-safe.

#ifndef TIDEGATE_OFFLOAD_INTERNAL_HOST_STAGING_H_
#define TIDEGATE_OFFLOAD_INTERNAL_HOST_STAGING_H_

#include <condition_variable>
#include <cstddef>
#include <memory>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "tidegate/base/internal/mutex.h"
#include "tidegate/memory/pinned_arena.h"
#include "tidegate/offload/internal/host/quota.h"

namespace tidegate::internal {

class Staging {
 public:
  // The buffers are allocated when the first is needed, and add up to no more than `limit`. They
  // are charged to `quota` even if that is full, since no file could be read without them.
  Staging(PinnedArena arena, Bytes limit, std::shared_ptr<Quota> quota);
  Staging(const Staging&) = delete;
  Staging& operator=(const Staging&) = delete;
  // REQUIRES: all buffers have been put back.
  ~Staging();

  // A whole number of pages.
  Bytes buffer_size() const { return buffer_size_; }
  Bytes allocated() const;

  // Blocks until a buffer is free. The buffer is aligned to a page.
  absl::StatusOr<std::byte*> Take();
  // REQUIRES: all work on the buffer is complete.
  void Put(std::byte* buffer);

 private:
  // It may wait for the arena's budget.
  absl::StatusOr<Allocation> Allocate() ABSL_LOCKS_EXCLUDED(mu_);
  void CutIntoBuffers(const Allocation& memory) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  PinnedArena arena_;
  const Bytes limit_;
  const Bytes buffer_size_;
  const std::shared_ptr<Quota> quota_;

  mutable Mutex mu_;
  std::condition_variable changed_;
  // Whether a thread is in Allocate().
  bool allocating_ ABSL_GUARDED_BY(mu_) = false;
  Allocation all_ ABSL_GUARDED_BY(mu_);
  std::optional<Quota::Charge> charge_ ABSL_GUARDED_BY(mu_);
  std::vector<std::byte*> free_ ABSL_GUARDED_BY(mu_);
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_OFFLOAD_INTERNAL_HOST_STAGING_H_
