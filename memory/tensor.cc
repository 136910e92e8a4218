#include "tidegate/memory/tensor.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "tidegate/base/status.h"
#include "tidegate/memory/internal/blob/buffer_state.h"
#include "tidegate/memory/internal/tensor/fetch.h"
#include "tidegate/memory/internal/tensor/tensor_buffer.h"

namespace tidegate {

absl::Status Tensor::CheckSet() const {
  return is_set() ? absl::OkStatus() : absl::FailedPreconditionError("the tensor is unset");
}

absl::Status Tensor::CheckWritable() const {
  TG_RETURN_IF_ERROR(CheckSet());
  TG_RETURN_IF_ERROR(buffer_->CheckWritable());
  if (!read_only_) return absl::OkStatus();
  return absl::FailedPreconditionError(
      "the tensor is read-only. To change a parameter, use GetMutable() in place of Get().");
}

// WithLayout() has checked that these products do not overflow, and are whole bytes.
Bytes Tensor::size() const { return Bytes(element_count() * BitWidth(dtype_) / 8); }
Bytes Tensor::byte_offset() const { return Bytes(layout_.offset() * BitWidth(dtype_) / 8); }

bool Tensor::writable() const { return is_set() && !read_only_ && buffer_->writable(); }

bool Tensor::unique() const { return buffer_.use_count() == 1 && buffer_->blob().unique(); }

bool Tensor::SharesStorageWith(const Tensor& other) const {
  if (!is_set() || !other.is_set()) return false;
  // TensorContext::Over() may have been given one blob twice.
  const auto& bytes = internal::BufferState::Of(buffer_->blob());
  return buffer_ == other.buffer_ ||
         (bytes != nullptr && bytes == internal::BufferState::Of(other.buffer_->blob()));
}

Fence Tensor::ready() const { return is_set() ? buffer_->blob().ready() : Fence(); }

absl::StatusOr<TensorReadView> Tensor::Read(const Stream& stream,
                                            std::source_location where) const {
  TG_RETURN_IF_ERROR(CheckSet());
  if (empty()) return TensorReadView();
  TG_ASSIGN_OR_RETURN(ReadView view, buffer_->blob().Read(stream, where));
  return TensorReadView(std::move(view), byte_offset());
}

absl::StatusOr<TensorWriteView> Tensor::Write(const Stream& stream,
                                              std::source_location where) const {
  TG_RETURN_IF_ERROR(CheckWritable());
  if (empty()) return TensorWriteView();
  TG_ASSIGN_OR_RETURN(WriteView view, buffer_->blob().Write(stream, where));
  return TensorWriteView(std::move(view), byte_offset(), buffer_->BeginWrite());
}

absl::StatusOr<Blob> Tensor::blob() const {
  TG_RETURN_IF_ERROR(CheckWritable());
  buffer_->Expose();
  return buffer_->blob();
}

absl::StatusOr<Tensor> Tensor::Slice(int axis, int64_t begin, int64_t end, int64_t step) const {
  TG_ASSIGN_OR_RETURN(Layout layout, layout_.Slice(axis, begin, end, step));
  return WithLayout(std::move(layout));
}

absl::StatusOr<Tensor> Tensor::Select(int axis, int64_t index) const {
  TG_ASSIGN_OR_RETURN(Layout layout, layout_.Select(axis, index));
  return WithLayout(std::move(layout));
}

absl::StatusOr<Tensor> Tensor::Transpose(int axis, int other_axis) const {
  TG_ASSIGN_OR_RETURN(Layout layout, layout_.Transpose(axis, other_axis));
  return WithLayout(std::move(layout));
}

absl::StatusOr<Tensor> Tensor::Reshape(Shape shape) const {
  TG_ASSIGN_OR_RETURN(Layout layout, layout_.Reshape(std::move(shape)));
  return WithLayout(std::move(layout));
}

absl::StatusOr<Tensor> Tensor::WithLayout(Layout layout) const {
  TG_RETURN_IF_ERROR(CheckSet());
  TG_RETURN_IF_ERROR(ContiguousSize(dtype_, layout.shape()).status());
  const int width = BitWidth(dtype_);
  const Bytes room = buffer_->blob().size();
  int64_t end_bit = 0;
  if (__builtin_mul_overflow(layout.end(), width, &end_bit) || Bytes(end_bit / 8) > room) {
    return absl::OutOfRangeError(absl::StrCat("the layout reaches ", layout.end(), " elements of ",
                                              DtypeName(dtype_), ", but the storage has only ",
                                              room.count(), " bytes"));
  }
  if (width < 8 && (!layout.contiguous() || end_bit % 8 != 0)) {
    return absl::InvalidArgumentError(
        absl::StrCat("elements of ", DtypeName(dtype_),
                     " share bytes, so they must be contiguous and start on a whole byte"));
  }
  Tensor other(dtype_, std::move(layout), buffer_);
  other.read_only_ = read_only_;
  return other;
}

Tensor Tensor::ReadOnly() const {
  Tensor other = *this;
  other.read_only_ = true;
  return other;
}

absl::Status Tensor::Rebind(const Tensor& other) {
  TG_RETURN_IF_ERROR(other.CheckSet());
  if (is_set() && (dtype_ != other.dtype_ || shape() != other.shape())) {
    return absl::InvalidArgumentError(absl::StrCat(
        "cannot rebind ", DtypeName(dtype_), " [", absl::StrJoin(shape(), ", "), "] to ",
        DtypeName(other.dtype_), " [", absl::StrJoin(other.shape(), ", "), "]"));
  }
  *this = other;
  return absl::OkStatus();
}

bool Tensor::has_cached_value() const {
  return is_set() && (empty() || buffer_->has_cached_value());
}

absl::StatusOr<HostTensor> Tensor::CachedValue() const {
  if (empty()) return HostTensor::Wrap(dtype_, shape(), {}, nullptr);
  return buffer_->CachedPart(layout_);
}

bool Tensor::has_current_fetch() const { return fetch_ != nullptr && fetch_->IsCurrent(*buffer_); }

bool Tensor::fetch_started() const { return has_cached_value() || has_current_fetch(); }

absl::StatusOr<std::shared_ptr<internal::Fetch>> Tensor::NewFetch(
    const Stream& stream, std::source_location where) const {
  TG_RETURN_IF_ERROR(CheckSet());
  auto fetch = std::make_shared<internal::Fetch>(dtype_, shape(), buffer_->version());
  Tensor dense = *this;
  TG_RETURN_IF_ERROR(dense.MakeContiguous(stream, where));
  TG_RETURN_IF_ERROR(fetch->Start(*dense.buffer_, dense.byte_offset(), stream, where));
  return fetch;
}

absl::Status Tensor::StartFetch(const Stream& stream, std::source_location where) {
  // An exposed blob may have been written since the last fetch.
  if (has_cached_value() || (has_current_fetch() && !buffer_->exposed())) return absl::OkStatus();
  TG_ASSIGN_OR_RETURN(fetch_, NewFetch(stream, where));
  return absl::OkStatus();
}

absl::StatusOr<std::optional<HostTensor>> Tensor::TryValue() const {
  TG_RETURN_IF_ERROR(CheckSet());
  if (has_cached_value()) return CachedValue();
  if (!has_current_fetch()) return std::nullopt;
  TG_ASSIGN_OR_RETURN(const bool arrived, fetch_->Arrived());
  if (!arrived) return std::nullopt;
  return fetch_->Take();
}

absl::StatusOr<HostTensor> Tensor::Value(const Stream& stream, std::source_location where) const {
  if (has_cached_value()) return CachedValue();
  if (has_current_fetch()) return fetch_->Take();
  TG_ASSIGN_OR_RETURN(const auto fetch, NewFetch(stream, where));
  return fetch->Take();
}

}  // namespace tidegate
