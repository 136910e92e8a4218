#include "tidegate/offload/swap_space.h"

#include <utility>

#include "tidegate/base/status.h"
#include "tidegate/offload/internal/host/forks.h"
#include "tidegate/offload/internal/swap/slot_state.h"

namespace tidegate {

using internal::IoWorker;
using internal::SlotState;

absl::Status SwapSlot::Load(const SwapCopy& copy) const {
  return state_->Start(IoWorker::Direction::kFromHome, copy);
}

absl::Status SwapSlot::Store(const SwapCopy& copy) const {
  return state_->Start(IoWorker::Direction::kToHome, copy);
}

absl::Status SwapSlot::Wait(const std::optional<Stream>& stream) const {
  return state_->Wait(stream);
}

absl::StatusOr<bool> SwapSlot::Query() const { return state_->Query(); }

std::byte* SwapSlot::address() const { return state_->address(); }

absl::StatusOr<bool> SwapSlot::TakeWrites() const { return state_->TakeWrites(); }

absl::StatusOr<SwapSpace> SwapSpace::Create(Runtime& runtime, const MappedHomes& homes) {
  TG_ASSIGN_OR_RETURN(auto channel, internal::SwapChannel::Create(runtime, homes));
  return SwapSpace(std::move(channel));
}

absl::StatusOr<SwapSlot> SwapSpace::NewSlot(std::string name, Bytes size) const {
  if (size == 0_B) return absl::InvalidArgumentError("a slot cannot have a size of zero");
  return SwapSlot(internal::ShareInThisProcess(
      std::make_unique<SlotState>(channel_, std::move(name), size, internal::SlotHome())));
}

absl::StatusOr<SwapSlot> SwapSpace::NewSlot(std::string name, const FileRange& contents) const {
  TG_ASSIGN_OR_RETURN(internal::SlotHome home, channel_->homes().Of(contents));
  return SwapSlot(internal::ShareInThisProcess(
      std::make_unique<SlotState>(channel_, std::move(name), contents.length, std::move(home))));
}

void SwapSpace::NextPass(const std::optional<Stream>& stream) const { channel_->NextPass(stream); }

void SwapSpace::Trim() const { channel_->homes().Trim(); }

SwapStats SwapSpace::stats() const { return channel_->stats(); }

}  // namespace tidegate
