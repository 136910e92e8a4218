#include "tidegate/offload/internal/swap/swap_channel.h"

#include <algorithm>
#include <utility>

#include "tidegate/base/status.h"
#include "tidegate/offload/internal/host/forks.h"

namespace tidegate::internal {

absl::StatusOr<std::shared_ptr<SwapChannel>> SwapChannel::Create(Runtime& runtime,
                                                                 const MappedHomes& homes) {
  const bool on_host = runtime.device_info().host_accessible;
  // Half of the host's limit is staging, which only checkpoints and small buffers need there. On a
  // GPU the limit that counts is that of `homes`.
  const Bytes pinned_limit = on_host ? 16_MiB : Bytes::Unlimited();
  TG_ASSIGN_OR_RETURN(auto allocator, HomeAllocator::Create(
                                          runtime, {.pinned_limit = pinned_limit, .homes = homes}));
  auto channel = ShareInThisProcess(std::make_unique<SwapChannel>(runtime, homes, allocator));
  if (on_host) return channel;
  TG_ASSIGN_OR_RETURN(channel->load_stream_, runtime.NewStream("swap in"));
  TG_ASSIGN_OR_RETURN(channel->store_stream_, runtime.NewStream("swap out"));
  return channel;
}

SwapChannel::SwapChannel(Runtime& runtime, const MappedHomes& homes,
                         std::shared_ptr<HomeAllocator> allocator)
    : sync_(runtime.shared_sync()),
      on_host_(runtime.device_info().host_accessible),
      mapped_(homes),
      allocator_(std::move(allocator)),
      cache_(allocator_, on_host_ ? std::optional(homes) : std::nullopt),
      loader_(*sync_, runtime.pool().device(), allocator_->staging(),
              IoWorker::Direction::kFromHome),
      storer_(*sync_, runtime.pool().device(), allocator_->staging(), IoWorker::Direction::kToHome),
      timer_(*sync_) {}

SwapChannel::~SwapChannel() {
  sync_->Retire(load_stream_).IgnoreError();
  sync_->Retire(store_stream_).IgnoreError();
}

absl::StatusOr<SwapChannel::Started> SwapChannel::Start(IoWorker::Direction direction,
                                                        Transfer transfer) {
  const bool to_home = direction == IoWorker::Direction::kToHome;
  const auto is_on_host = [this](Point p) { return sync_->StateOf(p) == PointState::kOnHost; };
  if (on_host_ || !transfer.home.pinned || std::ranges::any_of(transfer.after, is_on_host)) {
    transfer.accessible = on_host_;
    TG_ASSIGN_OR_RETURN(auto started, (to_home ? storer_ : loader_).Start(std::move(transfer)));
    return Started{started->done, started};
  }
  const Stream& stream = to_home ? store_stream_ : load_stream_;
  std::byte* const home = transfer.home.memory;
  std::byte* const device = transfer.memory.data();
  const Bytes size(transfer.memory.size());
  TG_RETURN_IF_ERROR(sync_->Wait(stream, transfer.after));
  sync_->backend().Annotate({to_home ? Annotation::What::kRead : Annotation::What::kWrite, device,
                             size, stream.handle(), transfer.label,
                             std::source_location::current()});
  TG_RETURN_IF_ERROR(sync_->backend().Copy(stream.handle(), to_home ? home : device,
                                           to_home ? device : home, size));
  // The copy has begun, so the caller must get a point for it even if the record fails.
  const absl::StatusOr<Point> recorded = sync_->Record(stream);
  return Started{recorded.ok() ? *recorded : sync_->Mark(stream)};
}

absl::Status SwapChannel::Stall(const std::optional<Stream>& stream,
                                absl::FunctionRef<absl::Status()> wait) {
  MutexLock lock(mu_);
  const StallTimer::Wait stall = timer_.BeginWait(stream);
  lock.Unlock();
  absl::Status status = wait();
  lock.Lock();
  timer_.EndWait(stream, stall);
  return status;
}

void SwapChannel::NextPass(const std::optional<Stream>& stream) {
  const MutexLock lock(mu_);
  if (timer_.in_pass()) {
    timer_.Extend(stream);
    timer_.EndPass();
  }
  timer_.NoteLease(stream, /*steps=*/1);
}

SwapStats SwapChannel::stats() const {
  OffloadStats own;
  allocator_->AddTo(own);
  const MutexLock lock(mu_);
  const StallTimer::Totals times = timer_.totals();
  return {.in_memory = own.pinned + mapped_.in_memory(),
          .spilled = own.spilled + mapped_.spilled(),
          .first = times.first,
          .steady = times.steady};
}

}  // namespace tidegate::internal
