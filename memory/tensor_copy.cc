// The methods of Tensor that copy its elements on the device.

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "tidegate/base/status.h"
#include "tidegate/memory/copy.h"
#include "tidegate/memory/internal/tensor/tensor_buffer.h"
#include "tidegate/memory/kernels/convert.h"
#include "tidegate/memory/tensor.h"

namespace tidegate {
namespace {

// Whether two indices may address the same element. They cannot if each stride steps past all that
// the smaller strides reach, as in any slice or transpose.
bool MayOverlapItself(const Layout& layout) {
  std::vector<std::pair<int64_t, int64_t>> axes;
  for (int i = 0; i < layout.rank(); ++i) {
    if (layout.shape()[i] > 1) axes.emplace_back(layout.strides()[i], layout.shape()[i]);
  }
  std::ranges::sort(axes);
  int64_t reach = 0;
  for (const auto& [stride, extent] : axes) {
    if (stride <= reach) return true;
    reach += stride * (extent - 1);
  }
  return false;
}

bool StartsBeforeEndOf(const Tensor& a, const Tensor& b) {
  return a.layout().offset() * BitWidth(a.dtype()) < b.layout().end() * BitWidth(b.dtype());
}

}  // namespace

absl::Status Tensor::CopyFrom(const Tensor& from, const Stream& stream,
                              std::source_location where) const {
  TG_RETURN_IF_ERROR(CheckWritable());
  TG_RETURN_IF_ERROR(from.CheckSet());
  TG_ASSIGN_OR_RETURN(const internal::Conversion conversion,
                      internal::ChooseConversion(dtype_, from.dtype_));
  if (shape() != from.shape()) {
    return absl::InvalidArgumentError(absl::StrCat("cannot copy shape [",
                                                   absl::StrJoin(from.shape(), ", "), "] to [",
                                                   absl::StrJoin(shape(), ", "), "]"));
  }
  if (empty()) return absl::OkStatus();
  if (MayOverlapItself(layout_)) {
    return absl::InvalidArgumentError("the elements of a copy's target may overlap each other");
  }
  if (SharesStorageWith(from) && StartsBeforeEndOf(*this, from) && StartsBeforeEndOf(from, *this)) {
    return absl::InvalidArgumentError(
        "the source and the target of a copy may overlap. Copy from a Cast() of the source.");
  }

  if (dtype_ == from.dtype_ && contiguous() && from.contiguous()) {
    const std::shared_ptr<void> write = buffer_->BeginWrite();
    return Copy(buffer_->blob(), from.buffer_->blob(), stream,
                {byte_offset(), from.byte_offset(), size()}, where);
  }
  TG_ASSIGN_OR_RETURN(const TensorReadView source, from.Read(stream, where));
  TG_ASSIGN_OR_RETURN(const TensorWriteView target, Write(stream, where));
  return internal::LaunchConvert(buffer_->device()->sync()->backend(), stream.handle(),
                                 {conversion, target.data(), layout_, source.data(), from.layout_});
}

absl::StatusOr<Tensor> Tensor::Cast(Dtype dtype, const Stream& stream,
                                    std::source_location where) const {
  TG_RETURN_IF_ERROR(CheckSet());
  TG_ASSIGN_OR_RETURN(Layout layout, Layout::Contiguous(shape()));
  TG_ASSIGN_OR_RETURN(auto buffer,
                      internal::TensorBuffer::New(buffer_->device(), dtype, shape(), stream,
                                                  std::string(buffer_->blob().label())));
  Tensor copy(dtype, std::move(layout), std::move(buffer));
  TG_RETURN_IF_ERROR(copy.CopyFrom(*this, stream, where));
  if (element_count() <= kSmall && has_cached_value()) {
    TG_ASSIGN_OR_RETURN(const HostTensor value, CachedValue());
    TG_ASSIGN_OR_RETURN(const HostTensor cast, value.Cast(dtype));
    TG_RETURN_IF_ERROR(copy.buffer_->CacheCopy(cast));
  }
  return copy;
}

absl::Status Tensor::MakeContiguous(const Stream& stream, std::source_location where) {
  return MakeContiguousUnless([](const Layout& layout) { return layout.contiguous(); }, stream,
                              where);
}

absl::Status Tensor::MakeContiguousUnless(absl::FunctionRef<bool(const Layout&)> accept,
                                          const Stream& stream, std::source_location where) {
  TG_RETURN_IF_ERROR(CheckSet());
  if (accept(layout_)) return absl::OkStatus();
  TG_ASSIGN_OR_RETURN(*this, Cast(dtype_, stream, where));
  return absl::OkStatus();
}

}  // namespace tidegate
