// The blob that tensors share, and a count of their writes by which a host value is known to be
// stale. Thread-safe, except where noted.

#ifndef TIDEGATE_MEMORY_INTERNAL_TENSOR_STORAGE_H_
#define TIDEGATE_MEMORY_INTERNAL_TENSOR_STORAGE_H_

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

class TensorStorage : public std::enable_shared_from_this<TensorStorage> {
 public:
  TensorStorage(std::shared_ptr<const TensorDevice> device, Blob blob)
      : device_(std::move(device)), blob_(std::move(blob)) {}

  // Over a new blob, for contiguous elements.
  static absl::StatusOr<std::shared_ptr<TensorStorage>> New(
      std::shared_ptr<const TensorDevice> device, Dtype dtype, const Shape& shape,
      const Stream& stream, std::string label);

  const std::shared_ptr<const TensorDevice>& device() const { return device_; }
  const Blob& blob() const { return blob_; }

  // Says what the whole blob holds now. These three REQUIRE that nobody else has this yet.
  void Remember(HostTensor value) { known_ = {std::move(value), version()}; }
  // For a small value, which could otherwise keep all of a large owner alive.
  absl::Status RememberCopy(const HostTensor& value);
  void Freeze() { writable_ = false; }

  bool writable() const { return writable_; }
  absl::Status CheckWritable() const;

  // The version changes when a write begins, and again when the result is dropped: a value that was
  // fetched in between may lack the work that was submitted last.
  std::shared_ptr<void> BeginWrite();
  uint64_t version() const { return version_; }

  // From now on others can write the blob unseen.
  void Expose() {
    exposed_ = true;
    ++version_;
  }
  bool exposed() const { return exposed_; }

  // Whether what Remember() was told still holds.
  bool known() const { return known_ && known_->version == version(); }
  // Those elements of it. REQUIRES: known() has been true.
  absl::StatusOr<HostTensor> KnownPart(const Layout& layout) const;

 private:
  struct Known {
    HostTensor value;
    uint64_t version = 0;
  };

  const std::shared_ptr<const TensorDevice> device_;
  const Blob blob_;
  std::optional<Known> known_;
  bool writable_ = true;
  std::atomic<bool> exposed_ = false;
  std::atomic<uint64_t> version_ = 0;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_MEMORY_INTERNAL_TENSOR_STORAGE_H_
