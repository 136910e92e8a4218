#include "tidegate/offload/internal/swap/slot_state.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "tidegate/base/internal/quote.h"
#include "tidegate/base/status.h"
#include "tidegate/offload/internal/host/home_access.h"

namespace tidegate::internal {

SlotState::~SlotState() {
  const MutexLock lock(mu_);
  GiveHomeBack();
}

void SlotState::GiveHomeBack() {
  bool reusable = channel_->sync().IsComplete(copies_);
  if (reusable && home_.mapped != nullptr) {
    const absl::StatusOr<TouchedPages> touched = HomeAccess::Touched(*home_.mapped);
    reusable = touched.ok() && !touched->any;
  }
  channel_->homes().Put(std::exchange(home_, {}), copies_, reusable);
}

absl::Status SlotState::Start(IoWorker::Direction direction, const SwapCopy& copy) {
  const Bytes size(copy.memory.size());
  if (size == 0_B || copy.offset > size_ || size > size_ - copy.offset) {
    return absl::OutOfRangeError(absl::StrCat("cannot copy ", size.count(), " bytes at ",
                                              copy.offset.count(), " of ", Quote(name_),
                                              ", which has ", size_.count()));
  }
  const MutexLock lock(mu_);
  if (direction == IoWorker::Direction::kToHome) {
    TG_RETURN_IF_ERROR(PrepareToStore(size == size_));
  } else if (!home_.home.exists()) {
    return absl::FailedPreconditionError(absl::StrCat(Quote(name_), " has never been stored"));
  }
  Transfer transfer = {.home = home_.home,
                       .memory = copy.memory,
                       .label = name_,
                       .after = copies_,
                       .owns_last_page = copy.offset + size == size_};
  // The slot keeps the home alive until `copies_` is complete.
  transfer.home.owner = nullptr;
  if (transfer.home.memory != nullptr) transfer.home.memory += copy.offset.count();
  transfer.home.offset += copy.offset.count();
  if (copy.padded) {
    const Bytes start(reinterpret_cast<uintptr_t>(copy.memory.data()));
    transfer.block = {copy.memory.data(),
                      (RoundUp(start + size, File::kDirectAlignment) - start).count()};
  }
  for (const Stream& stream : copy.after) {
    TG_ASSIGN_OR_RETURN(const Point point, channel_->sync().Record(stream));
    transfer.after.Add(point);
  }
  TG_ASSIGN_OR_RETURN(SwapChannel::Started started,
                      channel_->Start(direction, std::move(transfer)));
  if (std::exchange(waited_, false)) transfers_.clear();
  copies_.Add(started.done);
  if (started.transfer != nullptr) transfers_.push_back(std::move(started.transfer));
  return absl::OkStatus();
}

absl::Status SlotState::PrepareToStore(bool whole) {
  const bool seen_by_child = home_.mapped != nullptr && HomeAccess::NeedsPreparing(*home_.mapped);
  if (whole && (!home_.home.writable || seen_by_child)) {
    TG_ASSIGN_OR_RETURN(SlotHome fresh, channel_->homes().Take(size_));
    GiveHomeBack();
    home_ = std::move(fresh);
    return absl::OkStatus();
  }
  if (!home_.home.writable)
    return absl::FailedPreconditionError(absl::StrCat(Quote(name_), " must first be stored whole"));
  // Pages that were written at the home's address would hide what is stored.
  TG_RETURN_IF_ERROR(TakeWritesLocked().status());
  if (seen_by_child) {
    TG_ASSIGN_OR_RETURN(home_.home, channel_->allocator().WritableHomeOf(home_.mapped, copies_));
  }
  return absl::OkStatus();
}

absl::Status SlotState::Wait(const std::optional<Stream>& stream) {
  SyncManager& sync = channel_->sync();
  MutexLock lock(mu_);
  const Fence copies = copies_;
  const std::vector<std::shared_ptr<const Transfer>> transfers = transfers_;
  waited_ = true;
  lock.Unlock();
  if (!(stream ? sync.IsOrdered(copies, *stream) : sync.IsComplete(copies))) {
    TG_RETURN_IF_ERROR(channel_->Stall(stream, [&]() -> absl::Status {
      for (const auto& transfer : transfers) TG_RETURN_IF_ERROR(sync.HostWait(transfer->done));
      return stream ? sync.Wait(*stream, copies) : sync.HostWait(copies);
    }));
  }
  for (const auto& transfer : transfers) {
    // An ordered point need not be complete, and only a complete one has a status.
    TG_RETURN_IF_ERROR(sync.HostWait(transfer->done));
    if (!transfer->status.ok())
      return WithContext(transfer->status, absl::StrCat("cannot move ", Quote(name_)));
  }
  return absl::OkStatus();
}

absl::StatusOr<bool> SlotState::Query() {
  MutexLock lock(mu_);
  Fence on_host;
  for (const auto& transfer : transfers_) on_host.Add(transfer->done);
  lock.Unlock();
  return channel_->sync().Query(on_host);
}

std::byte* SlotState::address() {
  const MutexLock lock(mu_);
  return home_.mapped != nullptr ? home_.mapped->bytes().data() : nullptr;
}

absl::StatusOr<bool> SlotState::TakeWrites() {
  const MutexLock lock(mu_);
  return TakeWritesLocked();
}

absl::StatusOr<bool> SlotState::TakeWritesLocked() {
  if (home_.mapped == nullptr) return false;
  TG_ASSIGN_OR_RETURN(const TouchedPages touched, HomeAccess::Touched(*home_.mapped));
  const bool written = !touched.written.empty();
  if (written) TG_RETURN_IF_ERROR(channel_->sync().HostWait(copies_));
  TG_RETURN_IF_ERROR(HomeAccess::Commit(*home_.mapped, touched));
  if (written) {
    TG_ASSIGN_OR_RETURN(home_.home, channel_->allocator().HomeOf(home_.mapped));
  }
  return written;
}

}  // namespace tidegate::internal
