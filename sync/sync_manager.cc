// The life of a SyncManager, its streams and its points. Its callbacks are in callbacks.cc.

#include "tidegate/sync/sync_manager.h"

#include <algorithm>
#include <thread>
#include <utility>

#include "absl/strings/str_cat.h"
#include "tidegate/base/internal/blocking.h"
#include "tidegate/base/internal/leak.h"
#include "tidegate/base/internal/thread.h"
#include "tidegate/base/status.h"
#include "tidegate/sync/internal/diagnosis.h"
#include "tidegate/sync/internal/graph.h"
#include "tidegate/sync/internal/service.h"

namespace tidegate {
namespace {

using internal::Service;
using internal::Timeline;

bool Follows(Service& service, const Timeline& timeline, Point point) {
  if (point.stream() == timeline.id()) return point <= timeline.newest();
  // The frontier is read first, because it drops a point only after that point is complete.
  return timeline.frontier.Covers(point) || service.table().IsComplete(point);
}

absl::Status IssueWait(SyncManager& sync, Service& service, const Stream& stream, Point point) {
  const internal::SlotRef& slot_ref = Service::SlotRefOf(stream);
  TG_ASSIGN_OR_RETURN(Timeline* const waiting, service.Resolve(slot_ref));
  Timeline* const source = service.table().FindIssuer(point);
  if (source == nullptr) return internal::NeverIssued(point);
  if (const auto graph = source->GraphOf(point.epoch())) return graph->Wait(stream, point);
  // A capturing stream cannot wait for work outside the capture, so that work must have finished
  // already.
  if (waiting->capturing() && sync.Query(point).value_or(false)) return absl::OkStatus();
  std::shared_ptr<const internal::SealedEvent> event;
  const auto add_edge = [&] {
    TG_ASSIGN_OR_RETURN(event, source->EventFor(point.epoch()));
    return event != nullptr ? waiting->Follow(slot_ref.generation, *event) : absl::OkStatus();
  };
  TG_RETURN_IF_ERROR(service.backend().Batch(stream.device(), add_edge));
  if (event == nullptr) return sync.HostWait(point);

  // The releases that this wait has made safe are handed to the poller rather than run here,
  // because the caller may hold locks of its own.
  for (auto& entry :
       waiting->ordered_joins().Take(slot_ref.generation, event->point, event->snapshot)) {
    service.poller().Add(service.table().null_timeline(), Epoch{0},
                         internal::Callback([entry = std::move(entry)](const absl::Status& status) {
                           entry.join->Arrive(entry.point, status);
                         }));
  }
  return waiting->Check(slot_ref.generation);
}

// Replaces each point of a graph with the launches of that graph so far.
absl::StatusOr<Fence> WithoutGraphs(Service& service, const Fence& fence) {
  Fence plain;
  for (const Point point : fence) {
    const Timeline* timeline = service.table().FindIssuer(point);
    const auto graph = timeline != nullptr ? timeline->GraphOf(point.epoch()) : nullptr;
    TG_ASSIGN_OR_RETURN(const Fence work, graph != nullptr ? graph->Launches() : Fence(point));
    plain.Add(work);
  }
  return plain;
}

}  // namespace

std::shared_ptr<SyncManager> SyncManager::Create(std::shared_ptr<Backend> backend,
                                                 SyncOptions options) {
  // A callback's captures may be the last owners. The poller cannot wait for itself, so another
  // thread then destroys the manager.
  const auto destroy = [](SyncManager* sync) {
    std::unique_ptr<SyncManager> owned(sync);
    if (!internal::CallbackScope::active()) return;
    absl::StatusOr<std::thread> thread = internal::StartThread(
        "tidegate-close", [sync = owned.release()] { std::default_delete<SyncManager>()(sync); });
    if (thread.ok()) {
      thread->detach();
    } else {
      // Its poller goes on, so the releases that are queued still run.
      sync->options().warn(absl::StrCat("a SyncManager is leaked: ", thread.status().message()));
      internal::Leak(sync);
    }
  };
  return {new SyncManager(std::make_unique<Service>(std::move(backend), std::move(options))),
          destroy};
}

SyncManager::SyncManager(std::unique_ptr<Service> service)
    : serial_(service->serial()), service_(std::move(service)) {}

SyncManager::~SyncManager() {
  Close();
  // A callback that is stuck keeps its thread, and so all that the thread uses.
  if (!service_->process().valid() || !service_->poller().StopThread(absl::ZeroDuration())) {
    internal::Leak(std::move(service_));
    return;
  }
  service_->poller().Drain();
  service_->poller().Abandon(absl::CancelledError("the SyncManager was destroyed first"));
}

absl::Status SyncManager::CheckRunning() const { return service_->CheckRunning(); }

absl::Status SyncManager::Shutdown(absl::Duration timeout) { return service_->Shutdown(timeout); }

void SyncManager::Close() {
  if (!service_->process().valid() || service_->shut_down() || internal::CallbackScope::active())
    return;
  const absl::Status status = Shutdown(options().shutdown_timeout);
  if (!status.ok()) options().warn(status.message());
}

Backend& SyncManager::backend() const { return service_->backend(); }

const SyncOptions& SyncManager::options() const { return service_->options(); }

SyncStats SyncManager::stats() const {
  if (!service_->process().valid()) return {};
  const internal::Counters& counters = service_->table().counters();
  SyncStats stats = {.events_recorded = counters.events_recorded,
                     .queries = counters.queries,
                     .waits_issued = counters.waits_issued,
                     .releases_leaked = counters.releases_leaked,
                     .poll_rounds = counters.poll_rounds};
  // The finished releases are counted before the added ones, so the difference is never negative.
  const uint64_t ended = counters.releases_run + stats.releases_leaked;
  uint64_t started = counters.joined_releases_added;
  service_->table().ForEach([&](Timeline& timeline) {
    started += timeline.waiters().releases_added();
    stats.waits_skipped += timeline.waits_skipped;
  });
  stats.releases_pending = started - ended;
  return stats;
}

absl::StatusOr<Stream> SyncManager::NewStream(std::string_view name, int device) {
  return service_->NewStream(name, device);
}

absl::StatusOr<Stream> SyncManager::ImportStream(StreamHandle handle, Import mode,
                                                 std::string_view name) {
  return service_->ImportStream(handle, mode, name);
}

absl::Status SyncManager::Retire(const Stream& stream) {
  return service_->Retire(stream.slot_ref_);
}

absl::Status SyncManager::Check(const Stream& stream) const {
  const Timeline* timeline = service_->Find(stream.slot_ref_);
  if (timeline != nullptr && timeline->Usable(stream.slot_ref_.generation)) [[likely]] {
    return absl::OkStatus();
  }
  return service_->Resolve(stream.slot_ref_).status();
}

bool SyncManager::IsCapturing(const Stream& stream) const {
  const Timeline* timeline = service_->Find(stream.slot_ref_);
  return timeline != nullptr && timeline->capturing() &&
         timeline->generation() == stream.slot_ref_.generation;
}

Point SyncManager::MarkSlowly(const Stream& stream) {
  Timeline* timeline = service_->Find(stream.slot_ref_);
  return timeline == nullptr || !service_->process().valid()
             ? internal::kInvalidPoint
             : timeline->MarkSlowly(stream.slot_ref_.generation);
}

absl::StatusOr<Point> SyncManager::Record(const Stream& stream) {
  TG_ASSIGN_OR_RETURN(Timeline* const timeline, service_->Resolve(stream.slot_ref_));
  return timeline->Record(stream.slot_ref_.generation);
}

absl::Status SyncManager::WaitSlowly(const Stream& stream, Point point) {
  Timeline* timeline = service_->Find(stream.slot_ref_);
  if (timeline != nullptr && Follows(*service_, *timeline, point) &&
      timeline->Usable(stream.slot_ref_.generation)) [[likely]] {
    timeline->CountSkippedWait();
    return absl::OkStatus();
  }
  return IssueWait(*this, *service_, stream, point);
}

absl::Status SyncManager::Wait(const Stream& stream, const Fence& fence) {
  if (fence.empty()) return Check(stream);
  for (const Point point : fence) TG_RETURN_IF_ERROR(Wait(stream, point));
  return absl::OkStatus();
}

PointState SyncManager::StateOf(Point point) const {
  const Timeline* timeline = service_->table().FindIssuer(point);
  if (timeline == nullptr) return PointState::kNeverIssued;
  const PointState unfinished =
      timeline->failed() ? PointState::kFailed : timeline->unfinished_state();
  // Completion is checked last. If a new stream has taken the slot, the state above is that
  // stream's, but then the point is complete.
  return IsComplete(point) ? PointState::kComplete : unfinished;
}

bool SyncManager::IsComplete(Point point) const { return service_->table().IsComplete(point); }

bool SyncManager::IsComplete(const Fence& fence) const {
  return std::ranges::all_of(fence, [this](Point point) { return IsComplete(point); });
}

bool SyncManager::IsOrdered(Point point, const Stream& stream) const {
  const Timeline* timeline = service_->Find(stream.slot_ref_);
  // The generation is read last, because the frontier may belong to a newer stream in the same
  // slot.
  return (timeline != nullptr && Follows(*service_, *timeline, point) &&
          timeline->Usable(stream.slot_ref_.generation)) ||
         IsComplete(point);
}

bool SyncManager::IsOrdered(const Fence& fence, const Stream& stream) const {
  return std::ranges::all_of(fence, [&](Point point) { return IsOrdered(point, stream); });
}

absl::StatusOr<bool> SyncManager::Query(const Fence& fence) {
  TG_RETURN_IF_ERROR(service_->process().Check());
  for (const Point point : fence) {
    if (IsComplete(point)) continue;
    Timeline* timeline = service_->table().FindIssuer(point);
    if (timeline == nullptr) return internal::NeverIssued(point);
    if (const auto graph = timeline->GraphOf(point.epoch())) TG_RETURN_IF_ERROR(graph->Refresh());
    TG_RETURN_IF_ERROR(timeline->Refresh(point.epoch()));
  }
  return IsComplete(fence);
}

absl::Status SyncManager::HostWait(const Fence& fence, absl::Duration timeout) {
  TG_RETURN_IF_ERROR(service_->process().Check());
  if (IsComplete(fence)) return absl::OkStatus();
  TG_ASSIGN_OR_RETURN(const Fence work, WithoutGraphs(*service_, fence));
  // The caller polls for itself, so a slow callback on the poller cannot hold it up.
  internal::Backoff backoff(*options().clock, service_->table().notifier(), timeout);
  while (true) {
    TG_ASSIGN_OR_RETURN(const bool complete, Query(work));
    if (complete) return absl::OkStatus();
    if (internal::CallbackScope::active()) {
      return absl::FailedPreconditionError(
          "a callback or evictor may not wait for unfinished work. Use OnComplete() instead.");
    }
    const auto needs_polling = [this](Point point) {
      return StateOf(point) == PointState::kQueued;
    };
    const auto on_host = [this](Point point) { return StateOf(point) == PointState::kOnHost; };
    if (!backoff.Pause(std::ranges::none_of(work, needs_polling) &&
                       std::ranges::any_of(work, on_host)))
      break;
  }
  for (const Point point : work) {
    if (IsComplete(point)) continue;
    return absl::DeadlineExceededError(
        absl::StrCat("after ", absl::FormatDuration(timeout), ", ",
                     internal::DescribeStall(service_->table(), point)));
  }
  return absl::OkStatus();
}

absl::Status SyncManager::HostWait(const Stream& stream, absl::Duration timeout) {
  return HostWait(Mark(stream), timeout);
}

absl::StatusOr<HostTimeline> SyncManager::NewHostTimeline(std::string_view name) {
  return service_->NewHostTimeline(name);
}

absl::StatusOr<Point> SyncManager::Issue(const HostTimeline& timeline) {
  TG_ASSIGN_OR_RETURN(Timeline* const resolved, service_->Resolve(timeline.slot_ref_));
  return resolved->Issue(timeline.slot_ref_.generation);
}

absl::Status SyncManager::Complete(Point point) {
  TG_RETURN_IF_ERROR(service_->process().Check());
  Timeline* timeline = service_->table().FindIssuer(point);
  if (timeline == nullptr) return internal::NeverIssued(point);
  if (timeline->GraphOf(point.epoch()) != nullptr)
    return absl::InvalidArgumentError("Complete() takes a point from Issue(), not a graph's");
  TG_RETURN_IF_ERROR(timeline->Finish(point.epoch()));
  service_->table().notifier().Notify();
  return absl::OkStatus();
}

absl::Status SyncManager::Fail(const HostTimeline& timeline, const absl::Status& cause) {
  TG_ASSIGN_OR_RETURN(Timeline* const resolved, service_->Resolve(timeline.slot_ref_));
  resolved->Fail(cause);
  return absl::OkStatus();
}

absl::Status SyncManager::Retire(const HostTimeline& timeline) {
  return service_->Retire(timeline.slot_ref_);
}

}  // namespace tidegate
