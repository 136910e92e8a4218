// The blob that a tensor shares with its slices and reshapes, and a version number that tells when
// a value cached on the host is stale. Thread-safe, except where noted.

#ifndef TIDEGATE_MEMORY_INTERNAL_TENSOR_TENSOR_BUFFER_H_
#define TIDEGATE_MEMORY_INTERNAL_TENSOR_TENSOR_BUFFER_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "tidegate/memory/blob.h"
#include "tidegate/memory/host_tensor.h"
#include "tidegate/memory/internal/tensor/device.h"
#include "tidegate/memory/layout.h"

namespace tidegate::internal {

class TensorBuffer : public std::enable_shared_from_this<TensorBuffer> {
 public:
  TensorBuffer(std::shared_ptr<const TensorDevice> device, Blob blob)
      : device_(std::move(device)), blob_(std::move(blob)) {}

  // Makes a buffer over a new blob that fits contiguous elements of that dtype and shape.
  static absl::StatusOr<std::shared_ptr<TensorBuffer>> New(
      std::shared_ptr<const TensorDevice> device, Dtype dtype, const Shape& shape,
      const Stream& stream, std::string label);

  const std::shared_ptr<const TensorDevice>& device() const { return device_; }
  const Blob& blob() const { return blob_; }

  // Caches what the whole blob holds now. REQUIRES, as do the next two methods: the buffer is not
  // shared yet.
  void CacheValue(HostTensor value) { cached_ = {std::move(value), version()}; }
  // Caches a copy of a small value, since the original could keep a large owner alive.
  absl::Status CacheCopy(const HostTensor& value);
  void Freeze() { writable_ = false; }

  bool writable() const { return writable_; }
  absl::Status CheckWritable() const;

  // The version changes when a write begins, and again when the result is dropped: a value that was
  // fetched in between may lack the work that was submitted last.
  std::shared_ptr<void> BeginWrite();
  uint64_t version() const { return version_; }

  // Notes that the blob has been handed out, so that it can be written without the version
  // changing.
  void Expose() {
    exposed_ = true;
    ++version_;
  }
  bool exposed() const { return exposed_; }

  // Whether the cached value is still current.
  bool has_cached_value() const { return cached_ && cached_->version == version(); }
  // Returns the elements of the cached value that `layout` selects. REQUIRES: has_cached_value()
  // has been true.
  absl::StatusOr<HostTensor> CachedPart(const Layout& layout) const;

 private:
  struct CachedValue {
    HostTensor value;
    uint64_t version = 0;
  };

  const std::shared_ptr<const TensorDevice> device_;
  const Blob blob_;
  std::optional<CachedValue> cached_;
  bool writable_ = true;
  std::atomic<bool> exposed_ = false;
  std::atomic<uint64_t> version_ = 0;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_MEMORY_INTERNAL_TENSOR_TENSOR_BUFFER_H_
