// One copy of a tensor to the host, which hands out its bytes only once it is complete.
// Thread-safe.

#ifndef TIDEGATE_MEMORY_INTERNAL_TENSOR_FETCH_H_
#define TIDEGATE_MEMORY_INTERNAL_TENSOR_FETCH_H_

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <source_location>

#include "absl/status/statusor.h"
#include "tidegate/base/internal/mutex.h"
#include "tidegate/memory/host_buffer.h"
#include "tidegate/memory/host_tensor.h"
#include "tidegate/memory/internal/tensor/tensor_buffer.h"

namespace tidegate::internal {

class Fetch {
 public:
  // `version` is that of the tensor's storage, from before any of the fetch's work was queued.
  Fetch(Dtype dtype, Shape shape, uint64_t version)
      : dtype_(dtype), shape_(std::move(shape)), version_(version) {}

  // Queues the copy of contiguous elements. REQUIRES: it is the first call, and there are some.
  absl::Status Start(const TensorBuffer& from, Bytes offset, const Stream& stream,
                     std::source_location where);

  // Whether this fetch still holds the current value of a tensor over `buffer`.
  bool IsCurrent(const TensorBuffer& buffer) const {
    return version_ == buffer.version() && !(buffer.exposed() && taken_);
  }

  absl::StatusOr<bool> Arrived() const { return sync_->Query(done_); }
  // Blocks until the copy has arrived, and returns the value.
  absl::StatusOr<HostTensor> Take();

 private:
  const Dtype dtype_;
  const Shape shape_;
  const uint64_t version_;
  std::shared_ptr<SyncManager> sync_;
  Fence done_;
  std::atomic<bool> taken_ = false;

  Mutex mu_;
  // The copy's target, until it is taken.
  HostBuffer target_ ABSL_GUARDED_BY(mu_);
  // The target's memory if that is pageable; null if it is the arena's.
  std::shared_ptr<std::byte> pageable_ ABSL_GUARDED_BY(mu_);
  HostTensor value_ ABSL_GUARDED_BY(mu_);
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_MEMORY_INTERNAL_TENSOR_FETCH_H_
