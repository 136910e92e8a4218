#include "tidegate/memory/internal/tensor/tensor_buffer.h"

#include "tidegate/base/status.h"
#include "tidegate/memory/internal/tensor/host_memory.h"
#include "tidegate/memory/kernels/convert.h"

namespace tidegate::internal {

absl::StatusOr<std::shared_ptr<TensorBuffer>> TensorBuffer::New(
    std::shared_ptr<const TensorDevice> device, Dtype dtype, const Shape& shape,
    const Stream& stream, std::string label) {
  TG_RETURN_IF_ERROR(device->Check(stream));
  TG_ASSIGN_OR_RETURN(const Bytes size, ContiguousSize(dtype, shape));
  Blob blob(device->pool(), stream, size, std::move(label));
  return std::make_shared<TensorBuffer>(std::move(device), std::move(blob));
}

absl::Status TensorBuffer::CheckWritable() const {
  if (writable_) return absl::OkStatus();
  return absl::FailedPreconditionError(
      "a constant cannot be written, since others may share it. Use Upload() or a copy.");
}

absl::Status TensorBuffer::CacheCopy(const HostTensor& value) {
  TG_ASSIGN_OR_RETURN(HostTensor copy,
                      HostTensor::Adopt(value.dtype(), value.shape(), value.ToVector<std::byte>()));
  CacheValue(std::move(copy));
  return absl::OkStatus();
}

std::shared_ptr<void> TensorBuffer::BeginWrite() {
  ++version_;
  return std::shared_ptr<void>(this,
                               [self = shared_from_this()](void* /*this*/) { ++self->version_; });
}

absl::StatusOr<HostTensor> TensorBuffer::CachedPart(const Layout& layout) const {
  if (!cached_) return absl::InternalError("the storage's value was never known");
  const HostTensor& whole = cached_->value;
  const Dtype dtype = whole.dtype();
  TG_ASSIGN_OR_RETURN(const Bytes size, ContiguousSize(dtype, layout.shape()));
  const std::byte* first = whole.bytes().data() + layout.offset() * BitWidth(dtype) / 8;
  if (layout.contiguous()) {
    return HostTensor::Wrap(dtype, layout.shape(), {first, size.count()},
                            std::make_shared<HostTensor>(whole));
  }
  TG_ASSIGN_OR_RETURN(const Conversion copy, ChooseConversion(dtype, dtype));
  TG_ASSIGN_OR_RETURN(const Layout dense, Layout::Contiguous(layout.shape()));
  TG_ASSIGN_OR_RETURN(const auto memory, AllocatePageable(size));
  ConvertOnHost({copy, memory.get(), dense, first, layout});
  return HostTensor::Wrap(dtype, layout.shape(), {memory.get(), size.count()}, memory);
}

}  // namespace tidegate::internal
