// What a SwapSlot stands for: a home, and the copies that use it. Thread-safe.

#ifndef TIDEGATE_OFFLOAD_INTERNAL_SWAP_SLOT_STATE_H_
#define TIDEGATE_OFFLOAD_INTERNAL_SWAP_SLOT_STATE_H_

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "tidegate/base/internal/mutex.h"
#include "tidegate/offload/internal/swap/swap_channel.h"

namespace tidegate::internal {

class SlotState {
 public:
  SlotState(std::shared_ptr<SwapChannel> channel, std::string name, Bytes size, SlotHome home)
      : channel_(std::move(channel)), name_(std::move(name)), size_(size), home_(std::move(home)) {}
  SlotState(const SlotState&) = delete;
  SlotState& operator=(const SlotState&) = delete;
  ~SlotState();

  // As in SwapSlot.
  absl::Status Start(IoWorker::Direction direction, const SwapCopy& copy);
  absl::Status Wait(const std::optional<Stream>& stream);
  absl::StatusOr<bool> Query();
  std::byte* address();
  absl::StatusOr<bool> TakeWrites();

 private:
  absl::Status PrepareToStore(bool whole) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  absl::StatusOr<bool> TakeWritesLocked() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void GiveHomeBack() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  const std::shared_ptr<SwapChannel> channel_;
  const std::string name_;
  const Bytes size_;

  Mutex mu_;
  SlotHome home_ ABSL_GUARDED_BY(mu_);
  Fence copies_ ABSL_GUARDED_BY(mu_);
  // The copies that can fail, since the last Wait() that a copy has followed.
  std::vector<std::shared_ptr<const Transfer>> transfers_ ABSL_GUARDED_BY(mu_);
  bool waited_ ABSL_GUARDED_BY(mu_) = false;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_OFFLOAD_INTERNAL_SWAP_SLOT_STATE_H_
