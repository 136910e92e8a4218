#include "tidegate/offload/tensor_provider.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "absl/strings/str_cat.h"
#include "tidegate/base/status.h"
#include "tidegate/io/file.h"

namespace tidegate {

TensorSource TensorSource::AsBytes() const {
  TensorSource bytes = *this;
  if (block_type_.empty() || shape_.empty()) return bytes;
  auto row = static_cast<int64_t>(range()->length.count());
  for (size_t i = 0; i + 1 < shape_.size() && row > 0; ++i) row /= std::max<int64_t>(shape_[i], 1);
  bytes.block_type_ = {};
  bytes.shape_.back() = row;
  return bytes;
}

absl::StatusOr<HostTensor> TensorSource::Read() const {
  if (!block_type_.empty()) {
    return absl::InvalidArgumentError(absl::StrCat("the tensor is quantised as ", block_type_,
                                                   ". Read its AsBytes(), and decode the blocks."));
  }
  if (range() == nullptr) return std::get<HostTensor>(bytes_);
  TG_RETURN_IF_ERROR(range()->Check());
  TG_ASSIGN_OR_RETURN(const auto file, internal::File::Reopen(*range()->file));
  std::vector<std::byte> bytes(range()->length.count());
  TG_RETURN_IF_ERROR(file->Read(range()->offset, bytes));
  return HostTensor::Adopt(dtype_, shape_, std::move(bytes));
}

absl::StatusOr<std::optional<TensorSource>> CheckpointProvider::Find(std::string_view name) const {
  const TensorInfo* const info = checkpoint_.Find(name);
  if (info == nullptr) return std::nullopt;
  return TensorSource(*info);
}

absl::StatusOr<std::optional<TensorSource>> MapProvider::Find(std::string_view name) const {
  const auto found = tensors_.find(name);
  if (found == tensors_.end()) return std::nullopt;
  return TensorSource(found->second);
}

}  // namespace tidegate
