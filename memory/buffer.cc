#include "tidegate/memory/buffer.h"

#include "tidegate/base/status.h"
#include "tidegate/memory/internal/blob/buffer_state.h"

namespace tidegate {
namespace {

using internal::Access;

template <typename ViewType>
absl::StatusOr<ViewType> Open(const Buffer& buffer, const internal::Use& use) {
  TG_ASSIGN_OR_RETURN(internal::OpenUse open, internal::BufferState::Open(buffer, use));
  return ViewType(std::move(open));
}

}  // namespace

Bytes Buffer::size() const { return state_ ? state_->size() : Bytes(); }

std::string_view Buffer::label() const { return state_ ? state_->label() : std::string_view(); }

const std::byte* Buffer::address() const { return state_ ? state_->address() : nullptr; }

Fence Buffer::ready() const { return state_ ? state_->ready() : Fence(); }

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

absl::Status Buffer::Barrier(const Stream& stream) const {
  // A copy announces its own range to the checker, so a use that is marked as one announces
  // nothing.
  return Open<WriteView>(*this, {.stream = stream, .access = Access::kWrite, .is_copy = true})
      .status();
}

SyncManager* Buffer::sync() const { return state_ ? &state_->sync() : nullptr; }

}  // namespace tidegate
