#include "tidegate/memory/tensor.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "tidegate/base/status.h"
#include "tidegate/memory/internal/storage.h"
#include "tidegate/memory/internal/tensor/fetch.h"
#include "tidegate/memory/internal/tensor/storage.h"

namespace tidegate {

absl::Status Tensor::CheckSet() const {
  return is_set() ? absl::OkStatus() : absl::FailedPreconditionError("the tensor is unset");
}

absl::Status Tensor::CheckWritable() const {
  TG_RETURN_IF_ERROR(CheckSet());
  TG_RETURN_IF_ERROR(storage_->CheckWritable());
  if (!read_only_) return absl::OkStatus();
  return absl::FailedPreconditionError(
      "the tensor is read-only. To change a parameter, use GetMutable() in place of Get().");
}

// WithLayout() has seen to it that the bits are countable and are whole bytes.
Bytes Tensor::size() const { return Bytes(element_count() * BitWidth(dtype_) / 8); }
Bytes Tensor::byte_offset() const { return Bytes(layout_.offset() * BitWidth(dtype_) / 8); }

bool Tensor::writable() const { return is_set() && !read_only_ && storage_->writable(); }

bool Tensor::unique() const { return storage_.use_count() == 1 && storage_->blob().unique(); }

bool Tensor::SharesStorageWith(const Tensor& other) const {
  if (!is_set() || !other.is_set()) return false;
  // TensorContext::Over() may have been given one blob twice.
  const auto& bytes = internal::Storage::Of(storage_->blob());
  return storage_ == other.storage_ ||
         (bytes != nullptr && bytes == internal::Storage::Of(other.storage_->blob()));
}

Fence Tensor::ready() const { return is_set() ? storage_->blob().ready() : Fence(); }

absl::StatusOr<TensorReadView> Tensor::Read(const Stream& stream,
                                            std::source_location where) const {
  TG_RETURN_IF_ERROR(CheckSet());
  if (empty()) return TensorReadView();
  TG_ASSIGN_OR_RETURN(ReadView view, storage_->blob().Read(stream, where));
  return TensorReadView(std::move(view), byte_offset());
}

absl::StatusOr<TensorWriteView> Tensor::Write(const Stream& stream,
                                              std::source_location where) const {
  TG_RETURN_IF_ERROR(CheckWritable());
  if (empty()) return TensorWriteView();
  TG_ASSIGN_OR_RETURN(WriteView view, storage_->blob().Write(stream, where));
  return TensorWriteView(std::move(view), byte_offset(), storage_->BeginWrite());
}

absl::StatusOr<Blob> Tensor::blob() const {
  TG_RETURN_IF_ERROR(CheckWritable());
  storage_->Expose();
  return storage_->blob();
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
  const Bytes room = storage_->blob().size();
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
  Tensor other(dtype_, std::move(layout), storage_);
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

bool Tensor::has_known_value() const { return is_set() && (empty() || storage_->known()); }

absl::StatusOr<HostTensor> Tensor::KnownValue() const {
  if (empty()) return HostTensor::Wrap(dtype_, shape(), {}, nullptr);
  return storage_->KnownPart(layout_);
}

bool Tensor::has_current_fetch() const { return fetch_ != nullptr && fetch_->IsCurrent(*storage_); }

bool Tensor::fetch_started() const { return has_known_value() || has_current_fetch(); }

absl::StatusOr<std::shared_ptr<internal::Fetch>> Tensor::NewFetch(
    const Stream& stream, std::source_location where) const {
  TG_RETURN_IF_ERROR(CheckSet());
  auto fetch = std::make_shared<internal::Fetch>(dtype_, shape(), storage_->version());
  Tensor dense = *this;
  TG_RETURN_IF_ERROR(dense.MakeContiguous(stream, where));
  TG_RETURN_IF_ERROR(fetch->Start(*dense.storage_, dense.byte_offset(), stream, where));
  return fetch;
}

absl::Status Tensor::StartFetch(const Stream& stream, std::source_location where) {
  // An exposed blob may have been written since the last fetch.
  if (has_known_value() || (has_current_fetch() && !storage_->exposed())) return absl::OkStatus();
  TG_ASSIGN_OR_RETURN(fetch_, NewFetch(stream, where));
  return absl::OkStatus();
}

absl::StatusOr<std::optional<HostTensor>> Tensor::TryValue() const {
  TG_RETURN_IF_ERROR(CheckSet());
  if (has_known_value()) return KnownValue();
  if (!has_current_fetch()) return std::nullopt;
  TG_ASSIGN_OR_RETURN(const bool arrived, fetch_->Arrived());
  if (!arrived) return std::nullopt;
  return fetch_->Take();
}

absl::StatusOr<HostTensor> Tensor::Value(const Stream& stream, std::source_location where) const {
  if (has_known_value()) return KnownValue();
  if (has_current_fetch()) return fetch_->Take();
  TG_ASSIGN_OR_RETURN(const auto fetch, NewFetch(stream, where));
  return fetch->Take();
}

}  // namespace tidegate
