#include "tidegate/memory/buffer.h"

#include "tidegate/base/status.h"
#include "tidegate/memory/internal/storage.h"

namespace tidegate {
namespace {

using internal::Access;

template <typename ViewType>
absl::StatusOr<ViewType> Open(const Buffer& buffer, const internal::Use& use) {
  TG_ASSIGN_OR_RETURN(internal::OpenUse open, internal::Storage::Open(buffer, use));
  return ViewType(std::move(open));
}

}  // namespace

Bytes Buffer::size() const { return storage_ ? storage_->size() : Bytes(); }

std::string_view Buffer::label() const { return storage_ ? storage_->label() : std::string_view(); }

const std::byte* Buffer::address() const { return storage_ ? storage_->address() : nullptr; }

Fence Buffer::ready() const { return storage_ ? storage_->ready() : Fence(); }

absl::StatusOr<ReadView> Buffer::Read(const Stream& stream, std::source_location where) const {
  return Open<ReadView>(*this, {stream, Access::kRead, where});
}

absl::StatusOr<WriteView> Buffer::Write(const Stream& stream, std::source_location where) const {
  return Open<WriteView>(*this, {stream, Access::kWrite, where});
}

absl::StatusOr<ReadView> Buffer::ReadOnHost(std::source_location where) const {
  return Open<ReadView>(*this, {std::nullopt, Access::kRead, where});
}

absl::StatusOr<WriteView> Buffer::WriteOnHost(std::source_location where) const {
  return Open<WriteView>(*this, {std::nullopt, Access::kWrite, where});
}

}  // namespace tidegate
