#include "tidegate/sync/internal/service.h"

#include <string>

#include "absl/strings/str_cat.h"
#include "tidegate/base/internal/blocking.h"
#include "tidegate/base/status.h"
#include "tidegate/sync/internal/diagnosis.h"

namespace tidegate::internal {
namespace {

std::atomic<uint64_t> services_created = 0;

}  // namespace

Service::Service(std::shared_ptr<Backend> backend, SyncOptions options)
    : serial_(++services_created),
      backend_(std::move(backend)),
      options_(std::move(options)),
      table_(*backend_),
      poller_(table_, options_.polling) {
  // Without its thread the service starts out shut down: it takes no streams, and callers poll.
  shut_down_ = !poller_.start_status().ok();
  Watch(*this);
}

absl::Status Service::CheckRunning() const {
  TG_RETURN_IF_ERROR(process_.Check());
  TG_RETURN_IF_ERROR(poller_.start_status());
  if (shut_down()) return absl::FailedPreconditionError("the SyncManager has been shut down");
  return absl::OkStatus();
}

void Service::OnExpiry() {
  table_.ForEach([](Timeline& timeline) { timeline.Expire(); });
}

absl::StatusOr<Timeline*> Service::Resolve(const SlotRef& slot_ref) const {
  TG_RETURN_IF_ERROR(process_.Check());
  Timeline* timeline = Find(slot_ref);
  if (timeline == nullptr) return NeverIssued(kInvalidPoint);
  TG_RETURN_IF_ERROR(timeline->Check(slot_ref.generation));
  return timeline;
}

absl::StatusOr<Stream> Service::NewStream(std::string_view name, int device) {
  TG_RETURN_IF_ERROR(process_.Check());
  TG_ASSIGN_OR_RETURN(const StreamHandle handle, backend_->CreateStream(device, name));
  const auto admit = [&]() -> absl::StatusOr<Stream> {
    TG_ASSIGN_OR_RETURN(const StreamInfo info, backend_->DescribeStream(handle));
    const MutexLock lock(mu_);
    return AdmitStream({Tenant::Kind::kOwn, std::string(name), handle, info});
  };
  absl::StatusOr<Stream> stream = admit();
  if (!stream.ok()) backend_->DestroyStream(handle).IgnoreError();
  return stream;
}

absl::StatusOr<Stream> Service::ImportStream(StreamHandle handle, Import mode,
                                             std::string_view name) {
  TG_RETURN_IF_ERROR(process_.Check());
  {
    const MutexLock lock(mu_);
    const auto is_default = default_streams_.find({handle.native, handle.device});
    if (is_default != default_streams_.end()) return is_default->second;
    const auto known = by_handle_.find(handle.native);
    if (known != by_handle_.end() && known->second.handle() == handle) {
      // Asking a capturing stream for its identity would break the capture.
      const Timeline& timeline = *Find(known->second.slot_ref_);
      if (!timeline.eager() || timeline.capturing()) return known->second;
    }
  }
  TG_ASSIGN_OR_RETURN(const StreamInfo info, backend_->DescribeStream(handle));
  const MutexLock lock(mu_);
  if (const auto known = by_id_.find(info.id); known != by_id_.end()) return known->second;
  const bool lazy = info.device_default || (mode == Import::kLazy && !info.thread_relative);
  return AdmitStream(
      {lazy ? Tenant::Kind::kLazy : Tenant::Kind::kEager, std::string(name), handle, info});
}

absl::StatusOr<HostTimeline> Service::NewHostTimeline(std::string_view name) {
  TG_RETURN_IF_ERROR(process_.Check());
  const MutexLock lock(mu_);
  HostTimeline timeline;
  TG_ASSIGN_OR_RETURN(timeline.slot_ref_,
                      Admit({.kind = Tenant::Kind::kHost, .name = std::string(name)}));
  return timeline;
}

absl::StatusOr<Point> Service::NewGraphPoint(std::string name, std::shared_ptr<Graph> graph) {
  MutexLock lock(mu_);
  TG_ASSIGN_OR_RETURN(const SlotRef slot_ref,
                      Admit({.name = std::move(name), .graph = std::move(graph)}));
  lock.Unlock();
  TG_ASSIGN_OR_RETURN(const Point point, Find(slot_ref)->Issue(slot_ref.generation));
  Retire(slot_ref).IgnoreError();  // Only a shutdown can have been quicker.
  return point;
}

absl::StatusOr<SlotRef> Service::Admit(Tenant tenant) {
  TG_RETURN_IF_ERROR(CheckRunning());
  TG_ASSIGN_OR_RETURN(Timeline* const timeline, table_.AcquireSlot());
  return SlotRef{serial_, timeline, timeline->Open(std::move(tenant))};
}

absl::StatusOr<Stream> Service::AdmitStream(Tenant tenant) {
  const StreamInfo info = tenant.info;
  // The driver has given the handle to a new stream, so the one that had it is gone.
  if (const auto known = by_handle_.find(tenant.handle.native); known != by_handle_.end()) {
    Timeline& timeline = *Find(known->second.slot_ref_);
    const absl::StatusOr<Tenant> gone =
        timeline.RetireDestroyed(known->second.slot_ref_.generation);
    if (gone.ok()) Forget(timeline, *gone);
  }
  Stream stream;
  stream.handle_ = tenant.handle;
  TG_ASSIGN_OR_RETURN(stream.slot_ref_, Admit(std::move(tenant)));
  stream.id_ = Find(stream.slot_ref_)->id();
  by_id_[info.id] = stream;
  if (info.device_default) {
    default_streams_[{stream.native(), stream.device()}] = stream;
  } else if (!info.thread_relative) {
    by_handle_[stream.native()] = stream;
  }
  return stream;
}

void Service::Forget(Timeline& timeline, const Tenant& tenant) {
  if (tenant.kind != Tenant::Kind::kHost) by_id_.erase(tenant.info.id);
  if (tenant.info.device_default)
    default_streams_.erase({tenant.handle.native, tenant.handle.device});
  const auto known = by_handle_.find(tenant.handle.native);
  if (known != by_handle_.end() && known->second.id() == timeline.id()) by_handle_.erase(known);
  table_.ReturnSlot(timeline);
}

absl::Status Service::Retire(const SlotRef& slot_ref) {
  TG_RETURN_IF_ERROR(process_.Check());
  Timeline* timeline = Find(slot_ref);
  if (timeline == nullptr) return NeverIssued(kInvalidPoint);
  TG_ASSIGN_OR_RETURN(const Tenant tenant, timeline->Retire(slot_ref.generation));
  const bool failed = timeline->failed();
  {
    const MutexLock lock(mu_);
    Forget(*timeline, tenant);
  }
  if (tenant.kind != Tenant::Kind::kOwn) return absl::OkStatus();
  const absl::Status destroyed = backend_->DestroyStream(tenant.handle);
  return failed ? absl::OkStatus() : destroyed;
}

absl::Status Service::Shutdown(absl::Duration timeout) {
  TG_RETURN_IF_ERROR(process_.Check());
  if (CallbackScope::active()) {
    return absl::FailedPreconditionError("Shutdown() would block inside a callback");
  }
  {
    const MutexLock lock(mu_);
    shut_down_ = true;
  }
  Backoff backoff(*options_.clock, table_.notifier(), timeout);
  if (!poller_.StopThread(timeout)) {
    return absl::DeadlineExceededError(
        absl::StrCat("shutdown gave up after ", absl::FormatDuration(timeout),
                     ", and leaks the memory that is still in use: a callback has not returned"));
  }
  while (true) {
    // Streams are retired on every pass, because a retirement whose record failed may succeed
    // later.
    table_.ForEach([this](Timeline& timeline) {
      // An eager stream may be gone, so it cannot be sealed here. Its marks go on recording.
      if (const uint64_t generation = timeline.generation(); generation != 0 && !timeline.eager()) {
        Retire({serial_, &timeline, generation}).IgnoreError();
      }
    });
    Timeline* const busy = FindBusy();
    const bool drained = poller_.Drain();
    if (busy == nullptr && drained) break;
    if (backoff.Pause()) continue;
    const std::string cause = busy == nullptr ? "callbacks keep queueing more callbacks"
                                              : DescribeStall(table_, busy->newest());
    return absl::DeadlineExceededError(
        absl::StrCat("shutdown gave up after ", absl::FormatDuration(timeout),
                     ", and leaks the memory that is still in use: ", cause));
  }
  absl::Status failure;
  table_.ForEach([&failure](const Timeline& timeline) { failure.Update(timeline.failure()); });
  return WithContext(failure, "shutdown leaks the memory that failed work was using");
}

Timeline* Service::FindBusy() {
  Timeline* busy = nullptr;
  table_.ForEach([&busy](Timeline& timeline) {
    const Epoch last = timeline.newest().epoch();
    timeline.TryRefresh(last);
    const bool finished =
        (timeline.generation() == 0 || timeline.eager()) && last <= timeline.completed();
    // A graph's point is not waited for. Its GraphCapture releases the memory, and its launches are
    // on streams that are checked here too.
    if (timeline.unfinished_state() == PointState::kInGraph) return;
    if (busy == nullptr && !finished && !timeline.failed()) busy = &timeline;
  });
  return busy;
}

}  // namespace tidegate::internal
