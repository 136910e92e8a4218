// Typed, shaped elements in a blob. A TensorContext or a Runtime makes them.
//
//   TG_ASSIGN_OR_RETURN(Tensor weights, runtime->Upload(std::move(host_weights), copy));
//   TG_ASSIGN_OR_RETURN(const Tensor row, weights.Select(0, 3));
//   TG_ASSIGN_OR_RETURN(const auto view, row.Read(compute));  // Waits, on the device.
//   LaunchKernel(view.data(), compute.native());
//
// A tensor is a handle. Its copies, slices and reshapes share the storage, on which work is ordered
// as a whole, as on any blob. Const methods are thread-safe; the others change this handle alone.

#ifndef TIDEGATE_MEMORY_TENSOR_H_
#define TIDEGATE_MEMORY_TENSOR_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <source_location>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tidegate/base/bytes.h"
#include "tidegate/memory/blob.h"
#include "tidegate/memory/dtype.h"
#include "tidegate/memory/host_tensor.h"
#include "tidegate/memory/layout.h"
#include "tidegate/memory/tensor_view.h"

namespace tidegate {

namespace internal {
class Fetch;
class TensorBuffer;
}  // namespace internal

class Tensor {
 public:
  // An uploaded tensor of at most this many elements keeps its value on the host.
  static constexpr int64_t kSmall = 7;

  // Makes an unset tensor, which is not the same as an empty one: every method that needs the
  // storage returns an error.
  Tensor() = default;
  bool is_set() const { return buffer_ != nullptr; }

  Dtype dtype() const { return dtype_; }
  const Layout& layout() const { return layout_; }
  const Shape& shape() const { return layout_.shape(); }
  int64_t element_count() const { return layout_.element_count(); }
  bool empty() const { return element_count() == 0; }
  bool contiguous() const { return layout_.contiguous(); }
  // The size of the elements, which may be less than that of the storage.
  Bytes size() const;

  // False for a constant, for what ReadOnly() gives, and for their slices and reshapes.
  bool writable() const;
  // Whether no other tensor, blob or open view shares the storage.
  bool unique() const;
  bool SharesStorageWith(const Tensor& other) const;
  // The fence after which the last write is finished.
  Fence ready() const;

  // --- Work. As for a blob, but data() is the tensor's first element.

  absl::StatusOr<TensorReadView> Read(
      const Stream& stream, std::source_location where = std::source_location::current()) const;
  absl::StatusOr<TensorWriteView> Write(
      const Stream& stream, std::source_location where = std::source_location::current()) const;

  // Returns the whole storage as a blob, for Copy() and the like. A tensor that is not writable
  // refuses. Tensors cannot see writes through the blob, so from then on they cache no value on the
  // host, and each fetch serves only one read.
  absl::StatusOr<Blob> blob() const;

  // --- Other tensors over the same storage. See Layout.

  absl::StatusOr<Tensor> Slice(int axis, int64_t begin, int64_t end, int64_t step = 1) const;
  absl::StatusOr<Tensor> Select(int axis, int64_t index) const;
  absl::StatusOr<Tensor> Transpose(int axis, int other_axis) const;
  absl::StatusOr<Tensor> Reshape(Shape shape) const;
  // kOutOfRange if the layout reaches beyond the storage.
  absl::StatusOr<Tensor> WithLayout(Layout layout) const;
  // The same elements, through a handle that refuses writes. It sees those of other handles.
  Tensor ReadOnly() const;

  // --- Copies, on `stream`, which take any strides and cast as cast.h does.

  // The shapes must be equal. A target that may overlap itself or the source is refused.
  absl::Status CopyFrom(const Tensor& from, const Stream& stream,
                        std::source_location where = std::source_location::current()) const;
  // A contiguous, writable copy in new storage, even if the dtype is the same.
  absl::StatusOr<Tensor> Cast(Dtype dtype, const Stream& stream,
                              std::source_location where = std::source_location::current()) const;

  // --- Changes to this handle. Other tensors keep the old storage, and so does this after an
  // error.

  // Moves to a contiguous copy, unless the layout is contiguous already.
  absl::Status MakeContiguous(const Stream& stream,
                              std::source_location where = std::source_location::current());
  // The same, but only if `accept` returns false for the layout. The copy has no offset either.
  absl::Status MakeContiguousUnless(absl::FunctionRef<bool(const Layout&)> accept,
                                    const Stream& stream,
                                    std::source_location where = std::source_location::current());
  // Takes `other`'s storage and layout without a copy. Unlike assignment, it refuses another dtype
  // or shape, unless this is unset.
  absl::Status Rebind(const Tensor& other);

  // --- The value on the host. A write through any tensor over the storage makes it stale, and then
  // it is as if no fetch had been started.

  // Queues a copy to the host, unless one is on its way or the value is known.
  absl::Status StartFetch(const Stream& stream,
                          std::source_location where = std::source_location::current());
  // Whether the value is on the host or on its way.
  bool fetch_started() const;
  // The value if it has arrived. It neither blocks nor starts a fetch.
  absl::StatusOr<std::optional<HostTensor>> TryValue() const;
  // Waits for the fetch that was started, or else for one of its own on `stream`.
  absl::StatusOr<HostTensor> Value(
      const Stream& stream, std::source_location where = std::source_location::current()) const;

 private:
  friend class TensorContext;

  Tensor(Dtype dtype, Layout layout, std::shared_ptr<internal::TensorBuffer> buffer)
      : dtype_(dtype), layout_(std::move(layout)), buffer_(std::move(buffer)) {}

  absl::Status CheckSet() const;
  absl::Status CheckWritable() const;
  Bytes byte_offset() const;
  absl::StatusOr<std::shared_ptr<internal::Fetch>> NewFetch(const Stream& stream,
                                                            std::source_location where) const;
  bool has_current_fetch() const;
  // Whether the value is on the host without a fetch. CachedValue() may be called only then.
  bool has_cached_value() const;
  absl::StatusOr<HostTensor> CachedValue() const;

  Dtype dtype_ = Dtype::kF32;
  bool read_only_ = false;
  Layout layout_;
  std::shared_ptr<internal::TensorBuffer> buffer_;
  std::shared_ptr<internal::Fetch> fetch_;
};

}  // namespace tidegate

#endif  // TIDEGATE_MEMORY_TENSOR_H_
