#include "tidegate/offload/tensor_provider.h"

#include <cstddef>
#include <vector>

#include "tidegate/base/status.h"
#include "tidegate/io/file.h"

namespace tidegate {

absl::StatusOr<HostTensor> TensorSource::Read() const {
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
