// A tensor's value on the host: a dtype, a shape, and contiguous bytes that never change.
//
// Because they never change, copies of a HostTensor share them, and an upload can go on reading
// them after the caller has let go. Thread-safe, as a shared_ptr is.

#ifndef TIDEGATE_MEMORY_HOST_TENSOR_H_
#define TIDEGATE_MEMORY_HOST_TENSOR_H_

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <span>
#include <type_traits>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "tidegate/base/bytes.h"
#include "tidegate/memory/dtype.h"
#include "tidegate/memory/layout.h"

namespace tidegate {

class HostTensor {
 public:
  // An empty tensor: F32 of shape [0].
  HostTensor() = default;

  // Makes a tensor over `bytes` without a copy. They need no alignment, and `owner` must keep them
  // alive and unchanged. Returns kInvalidArgument unless they are exactly as many as the shape
  // needs.
  static absl::StatusOr<HostTensor> Wrap(Dtype dtype, Shape shape, std::span<const std::byte> bytes,
                                         std::shared_ptr<const void> owner);

  // Takes over a vector's memory without copying it. T is only a container for the bits, so
  // uint16_t serves for BF16, and std::byte for anything.
  template <typename T>
    requires std::is_trivially_copyable_v<T>
  static absl::StatusOr<HostTensor> Adopt(Dtype dtype, Shape shape, std::vector<T> values) {
    auto owner = std::make_shared<const std::vector<T>>(std::move(values));
    const std::span<const std::byte> bytes = std::as_bytes(std::span(*owner));
    return Wrap(dtype, std::move(shape), bytes, std::move(owner));
  }

  Dtype dtype() const { return dtype_; }
  const Shape& shape() const { return shape_; }
  int64_t element_count() const;
  Bytes size() const { return Bytes(bytes_.size()); }
  std::span<const std::byte> bytes() const { return bytes_; }

  // A copy of the bits as values of T, without any bytes that are left over.
  template <typename T>
    requires std::is_trivially_copyable_v<T>
  std::vector<T> ToVector() const {
    std::vector<T> values(bytes_.size() / sizeof(T));
    if (!values.empty()) std::memcpy(values.data(), bytes_.data(), values.size() * sizeof(T));
    return values;
  }

  // The value in another dtype, as Cast() in cast.h makes it. The same dtype shares the bytes.
  absl::StatusOr<HostTensor> Cast(Dtype dtype) const;

 private:
  Dtype dtype_ = Dtype::kF32;
  Shape shape_ = {0};
  std::span<const std::byte> bytes_;
  std::shared_ptr<const void> owner_;
};

}  // namespace tidegate

#endif  // TIDEGATE_MEMORY_HOST_TENSOR_H_
