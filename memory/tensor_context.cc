#include "tidegate/memory/tensor_context.h"

#include <algorithm>
#include <cstdint>
#include <utility>

#include "absl/strings/str_cat.h"
#include "tidegate/base/status.h"
#include "tidegate/memory/internal/tensor/constant_cache.h"
#include "tidegate/memory/internal/tensor/tensor_buffer.h"

namespace tidegate {
namespace {

using internal::TensorBuffer;

// A GPU faults on an element that is not aligned, and takes its context with it.
absl::Status CheckAligned(const void* data, Dtype dtype) {
  const int width = std::max(BitWidth(dtype) / 8, 1);
  if (reinterpret_cast<uintptr_t>(data) % width == 0) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat("device memory for ", DtypeName(dtype),
                                                 " must be aligned to ", width, " bytes"));
}

}  // namespace

absl::StatusOr<TensorContext> TensorContext::Create(std::shared_ptr<SyncManager> sync, Pool pool,
                                                    PinnedArena arena, TensorOptions options) {
  if (&pool.sync() != sync.get() || &arena.sync() != sync.get()) {
    return absl::InvalidArgumentError("the pool and the arena must belong to the given service");
  }
  TG_ASSIGN_OR_RETURN(const DeviceInfo info, sync->backend().DescribeDevice(pool.device()));
  TensorContext context;
  context.device_ = std::make_shared<internal::TensorDevice>(std::move(sync), std::move(pool),
                                                             std::move(arena), info.host_accessible,
                                                             std::move(options.on_transfer));
  context.constants_ = std::make_shared<internal::ConstantCache>(options.cached_constants);
  return context;
}

int TensorContext::device() const { return device_->pool().device(); }

absl::StatusOr<Tensor> TensorContext::New(Dtype dtype, Shape shape, const Stream& stream,
                                          std::string label) const {
  TG_ASSIGN_OR_RETURN(auto buffer,
                      TensorBuffer::New(device_, dtype, shape, stream, std::move(label)));
  TG_ASSIGN_OR_RETURN(Layout layout, Layout::Contiguous(std::move(shape)));
  return Tensor(dtype, std::move(layout), std::move(buffer));
}

absl::StatusOr<Tensor> TensorContext::Upload(HostTensor value, const Stream& stream,
                                             std::string label, std::source_location where) const {
  TG_ASSIGN_OR_RETURN(Tensor tensor, New(value.dtype(), value.shape(), stream, std::move(label)));
  if (tensor.element_count() <= Tensor::kSmall) {
    TG_RETURN_IF_ERROR(tensor.buffer_->CacheCopy(value));
  }
  TG_RETURN_IF_ERROR(device_->Upload(tensor.buffer_->blob(), std::move(value), stream, where));
  return tensor;
}

absl::StatusOr<Tensor> TensorContext::Constant(HostTensor value, const Stream& stream) const {
  TG_RETURN_IF_ERROR(device_->Check(stream));
  const bool shared = value.element_count() <= Tensor::kSmall;
  std::string key;
  if (shared) {
    key = internal::ConstantCache::KeyOf(value);
    if (std::optional<Tensor> cached = constants_->Find(key)) return *std::move(cached);
  }
  // Captured work runs only when its graph does, so others would share bytes that are not there.
  if (device_->sync()->IsCapturing(stream)) {
    return absl::FailedPreconditionError(
        "a constant cannot be uploaded while its stream is captured. Make it beforehand.");
  }
  TG_ASSIGN_OR_RETURN(Tensor tensor, Upload(std::move(value), stream, "constant"));
  tensor.buffer_->Freeze();
  return shared ? constants_->Insert(std::move(key), tensor) : tensor;
}

absl::StatusOr<Tensor> TensorContext::Over(Blob blob, Dtype dtype, Shape shape) const {
  if (!blob.empty()) TG_RETURN_IF_ERROR(device_->Check(blob.stream()));
  TG_RETURN_IF_ERROR(CheckAligned(blob.address(), dtype));
  TG_ASSIGN_OR_RETURN(Layout layout, Layout::Contiguous(std::move(shape)));
  auto buffer = std::make_shared<TensorBuffer>(device_, std::move(blob));
  buffer->Expose();
  return Tensor(dtype, Layout(), std::move(buffer)).WithLayout(std::move(layout));
}

absl::StatusOr<Tensor> TensorContext::Wrap(void* data, Dtype dtype, Shape shape,
                                           const Stream& stream, WrapOptions options) const {
  TG_RETURN_IF_ERROR(device_->Check(stream));
  TG_RETURN_IF_ERROR(CheckAligned(data, dtype));
  TG_ASSIGN_OR_RETURN(const Bytes size, ContiguousSize(dtype, shape));
  if (options.value && (options.value->dtype() != dtype || options.value->shape() != shape)) {
    return absl::InvalidArgumentError(
        "the host value of wrapped memory must have the tensor's dtype and shape");
  }
  TG_ASSIGN_OR_RETURN(Layout layout, Layout::Contiguous(std::move(shape)));
  // This is the last step that can fail, because from here on the deleter will run.
  TG_ASSIGN_OR_RETURN(Blob blob, Blob::Wrap(device_->sync(), stream, data, size,
                                            std::move(options.deleter), std::move(options.label)));
  auto buffer = std::make_shared<TensorBuffer>(device_, std::move(blob));
  if (options.value) buffer->CacheValue(*std::move(options.value));
  return Tensor(dtype, std::move(layout), std::move(buffer));
}

}  // namespace tidegate
