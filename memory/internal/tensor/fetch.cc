#include "tidegate/memory/internal/tensor/fetch.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "tidegate/base/status.h"
#include "tidegate/memory/internal/tensor/host_memory.h"

namespace tidegate::internal {

absl::Status Fetch::Start(const TensorBuffer& from, Bytes offset, const Stream& stream,
                          std::source_location where) {
  const TensorDevice& device = *from.device();
  sync_ = device.sync();
  TG_ASSIGN_OR_RETURN(const Bytes size, ContiguousSize(dtype_, shape_));
  TG_ASSIGN_OR_RETURN(std::optional<HostBuffer> staging, device.Staging(size));
  MutexLock lock(mu_);
  if (staging) {
    target_ = *std::move(staging);
  } else {
    TG_ASSIGN_OR_RETURN(pageable_, AllocatePageable(size));
    TG_ASSIGN_OR_RETURN(target_,
                        HostBuffer::Wrap(sync_, pageable_.get(), size, [memory = pageable_] {}));
  }
  const HostBuffer target = target_;
  lock.Unlock();  // The transfer calls the observer.
  TG_RETURN_IF_ERROR(
      device.Transfer(TransferEvent::Kind::kFetch, target, from.blob(), offset, stream, where));
  done_ = target.ready();
  return absl::OkStatus();
}

absl::StatusOr<HostTensor> Fetch::Take() {
  // Wait outside the lock, because a caller that must not block may need the lock meanwhile.
  if (!taken_ && !sync_->IsComplete(done_)) TG_RETURN_IF_ERROR(sync_->HostWait(done_));
  const MutexLock lock(mu_);
  if (taken_) return value_;
  TG_ASSIGN_OR_RETURN(const ReadView view, target_.ReadOnHost());
  if (pageable_ == nullptr) {
    // The caller may keep the value for ever, and pinned memory is scarce.
    TG_ASSIGN_OR_RETURN(pageable_, AllocatePageable(view.size()));
    std::ranges::copy(view.bytes(), pageable_.get());
  }
  TG_ASSIGN_OR_RETURN(
      value_, HostTensor::Wrap(dtype_, shape_, {pageable_.get(), view.size().count()}, pageable_));
  target_ = {};
  taken_ = true;
  return value_;
}

}  // namespace tidegate::internal
