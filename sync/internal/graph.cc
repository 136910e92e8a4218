#include "tidegate/sync/internal/graph.h"

#include <algorithm>
#include <utility>

#include "tidegate/base/status.h"
#include "tidegate/sync/internal/service.h"
#include "tidegate/sync/sync_manager.h"

namespace tidegate::internal {
namespace {

absl::Status StillCapturing() {
  return absl::FailedPreconditionError(
      "the work is being captured into a graph, so only streams in that capture can wait for it. "
      "Name every such stream in GraphCapture::Begin(), or call End() first.");
}

}  // namespace

absl::Status Graph::BeginCapture() {
  const MutexLock lock(mu_);
  if (std::exchange(phase_, Phase::kCapturing) == Phase::kCapturing) {
    return absl::FailedPreconditionError(
        "graphs that share memory are captured one at a time. Call End() first.");
  }
  ++captures_;
  return absl::OkStatus();
}

absl::Status Graph::Announce(const Stream& stream) {
  TG_RETURN_IF_ERROR(sync_.Check(stream));
  Timeline& timeline = *service_.table().Find(stream.id());
  const MutexLock lock(mu_);
  auto member = std::ranges::find(members_, stream, &Member::stream);
  if (member == members_.end()) {
    TG_ASSIGN_OR_RETURN(
        const Point point,
        service_.NewGraphPoint("the graph captured on " + timeline.Describe(), shared_from_this()));
    member = members_.insert(member, {stream, point});
  }
  if (member->capturing) return absl::OkStatus();
  TG_RETURN_IF_ERROR(timeline.BeginCapture(Service::SlotRefOf(stream).generation, member->point));
  member->capturing = true;
  return absl::OkStatus();
}

absl::StatusOr<Point> Graph::AddPoint() {
  const MutexLock lock(mu_);
  TG_ASSIGN_OR_RETURN(const Point point,
                      service_.NewGraphPoint("untracked work", shared_from_this()));
  members_.push_back({Stream(), point});
  return point;
}

void Graph::EndCapture() {
  const MutexLock lock(mu_);
  phase_ = Phase::kEnded;
  for (Member& member : members_) {
    if (std::exchange(member.capturing, false))
      work_.Add(service_.table().Find(member.stream.id())->EndCapture());
  }
}

absl::Status Graph::Use(const Stream& stream) {
  MutexLock lock(mu_);
  if (phase_ == Phase::kCapturing) {
    return absl::FailedPreconditionError("the graph is still being captured. Call End() first.");
  }
  const Fence before = work_;
  lock.Unlock();
  TG_RETURN_IF_ERROR(sync_.Wait(stream, before));
  lock.Lock();
  // An earlier stream in the same slot has finished all its work, so it can be dropped.
  std::erase_if(launchers_, [&](const Stream& earlier) { return earlier.id() == stream.id(); });
  launchers_.push_back(stream);
  return absl::OkStatus();
}

void Graph::Release() {
  if (const MutexLock lock(mu_); --captures_ > 0) return;
  const Fence launches = *Launches();
  {
    const MutexLock lock(mu_);
    phase_ = Phase::kReleased;
    work_ = launches;
    launchers_.clear();
    for (const Member& member : members_)
      service_.table().Find(member.point.stream())->LeaveGraph();
  }
  // OnComplete() fails only while the process exits.
  sync_
      .OnComplete(launches,
                  [graph = shared_from_this()](const absl::Status& end) { graph->Finish(end); })
      .IgnoreError();
}

absl::Status Graph::Wait(const Stream& stream, Point point) {
  MutexLock lock(mu_);
  if (phase_ != Phase::kCapturing) {
    lock.Unlock();
    // A capture cannot wait for outside work, but its graph's launches can.
    const Point captured = service_.table().Find(stream.id())->graph_point();
    const auto later = service_.table().Find(captured.stream())->GraphOf(captured.epoch());
    if (later == nullptr) return sync_.Wait(stream, *Launches());
    later->Require(*Launches());
    return absl::OkStatus();
  }
  const auto waiter = std::ranges::find(members_, stream, &Member::stream);
  if (waiter == members_.end() || !waiter->capturing) return StillCapturing();
  const Member& member = *std::ranges::find(members_, point, &Member::point);
  const Stream& source = member.stream;
  // A stream outside this capture has work only in the other graphs, whose launches the caller
  // orders.
  if (source == stream || !member.capturing) return absl::OkStatus();
  // The event only becomes an edge of the graph. It is never published, and no frontier moves.
  TG_ASSIGN_OR_RETURN(const auto event, service_.table().link_events().Acquire(source.device()));
  return service_.backend().Link(source.handle(), event->handle, stream.handle());
}

absl::StatusOr<Fence> Graph::Launches() {
  const MutexLock lock(mu_);
  if (phase_ == Phase::kCapturing) return StillCapturing();
  Fence launches = work_;
  for (const Stream& launcher : launchers_) {
    launches.Add(service_.table()
                     .Find(launcher.id())
                     ->MarkUncaptured(Service::SlotRefOf(launcher).generation));
  }
  return launches;
}

absl::Status Graph::Refresh() {
  MutexLock lock(mu_);
  if (phase_ != Phase::kReleased) return absl::OkStatus();
  const Fence launches = work_;
  lock.Unlock();
  const absl::StatusOr<bool> finished = sync_.Query(launches);
  if (finished.value_or(false) || absl::IsAborted(finished.status())) Finish(finished.status());
  return finished.status();
}

void Graph::Require(const Fence& work) {
  const MutexLock lock(mu_);
  work_.Add(work);
}

void Graph::Finish(const absl::Status& status) {
  const MutexLock lock(mu_);
  if (std::exchange(phase_, Phase::kFinished) == Phase::kFinished) return;
  for (const Member& member : members_) {
    Timeline& timeline = *service_.table().Find(member.point.stream());
    const absl::Status finished = status.ok() ? timeline.Finish(member.point.epoch()) : status;
    if (!finished.ok()) timeline.Fail(finished);
  }
  service_.table().notifier().Notify();
}

}  // namespace tidegate::internal
