#include "tidegate/memory/host_tensor.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "tidegate/base/status.h"
#include "tidegate/memory/cast.h"
#include "tidegate/memory/internal/tensor/host_memory.h"
#include "tidegate/memory/kernels/convert.h"

namespace tidegate {

absl::StatusOr<HostTensor> HostTensor::Wrap(Dtype dtype, Shape shape,
                                            std::span<const std::byte> bytes,
                                            std::shared_ptr<const void> owner) {
  TG_ASSIGN_OR_RETURN(const Bytes size, ContiguousSize(dtype, shape));
  if (size.count() != bytes.size()) {
    return absl::InvalidArgumentError(absl::StrCat("shape [", absl::StrJoin(shape, ", "), "] of ",
                                                   DtypeName(dtype), " needs ", size.count(),
                                                   " bytes, not ", bytes.size()));
  }
  HostTensor tensor;
  tensor.dtype_ = dtype;
  tensor.shape_ = std::move(shape);
  tensor.bytes_ = bytes;
  tensor.owner_ = std::move(owner);
  return tensor;
}

int64_t HostTensor::element_count() const {
  return static_cast<int64_t>(bytes_.size() * 8 / BitWidth(dtype_));
}

absl::StatusOr<HostTensor> HostTensor::Cast(Dtype dtype) const {
  if (dtype == dtype_) return *this;
  TG_RETURN_IF_ERROR(internal::ChooseConversion(dtype, dtype_).status());
  TG_ASSIGN_OR_RETURN(const Bytes size, ContiguousSize(dtype, shape_));
  TG_ASSIGN_OR_RETURN(auto memory, internal::AllocatePageable(size));
  const std::span<std::byte> bytes(memory.get(), size.count());
  TG_RETURN_IF_ERROR(tidegate::Cast(dtype, bytes, dtype_, bytes_));
  return Wrap(dtype, shape_, bytes, std::move(memory));
}

}  // namespace tidegate
