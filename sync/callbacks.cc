// SyncManager's callbacks and deferred releases.

#include <memory>
#include <utility>

#include "tidegate/base/internal/leak.h"
#include "tidegate/base/status.h"
#include "tidegate/sync/internal/join.h"
#include "tidegate/sync/internal/service.h"
#include "tidegate/sync/sync_manager.h"

namespace tidegate {
namespace {

using internal::Callback;
using internal::Join;
using internal::Release;
using internal::Service;
using internal::Timeline;

absl::Status CheckRequest(Service& service, const Fence& fence, bool has_function) {
  TG_RETURN_IF_ERROR(service.process().Check());
  if (!has_function) return absl::InvalidArgumentError("the callback is null");
  for (const Point point : fence) {
    if (service.table().FindIssuer(point) == nullptr) return internal::NeverIssued(point);
  }
  return absl::OkStatus();
}

// Leaks a release that cannot be queued. Destroying it could free what it captured while work still
// uses that memory.
[[gnu::noinline]] absl::Status Refuse(Release release, absl::Status why) {
  if (release) internal::Leak(std::move(release));
  return why;
}

Callback RunOrLeak(Service& service, Release release) {
  internal::Counters& counters = service.table().counters();
  ++counters.joined_releases_added;
  return [&counters, release = std::move(release)](const absl::Status& status) mutable {
    if (status.ok()) {
      std::exchange(release, nullptr)();
      ++counters.releases_run;
    } else {
      internal::Leak(std::move(release));
      ++counters.releases_leaked;
    }
  };
}

// After shutdown there is no polling thread. The caller then polls, so that a blob which outlived
// the shutdown still gets its deleter run.
void PollIfShutDown(Service& service) {
  if (service.shut_down()) [[unlikely]] {
    service.poller().Drain();
  }
}

void WhenComplete(Service& service, Point point, Callback callback) {
  Timeline& timeline = *service.table().Find(point.stream());
  timeline.SealForCallback(point.epoch());
  service.poller().Add(timeline, point.epoch(), std::move(callback));
}

void WhenComplete(Service& service, const Fence& fence, Callback callback) {
  if (fence.size() <= 1) {
    WhenComplete(service, fence.empty() ? Point() : *fence.begin(), std::move(callback));
  } else {
    const auto join = std::make_shared<Join>(fence, std::move(callback));
    for (const Point point : fence) {
      WhenComplete(service, point,
                   [join, point](const absl::Status& status) { join->Arrive(point, status); });
    }
  }
  PollIfShutDown(service);
}

}  // namespace

absl::Status SyncManager::OnComplete(const Fence& fence, Callback callback) {
  TG_RETURN_IF_ERROR(CheckRequest(*service_, fence, callback != nullptr));
  WhenComplete(*service_, fence, std::move(callback));
  return absl::OkStatus();
}

absl::Status SyncManager::ReleaseWhenComplete(Point point, Release release) {
  Timeline* timeline = service_->table().FindIssuer(point);
  if (timeline == nullptr || !release || !service_->process().valid()) [[unlikely]] {
    absl::Status why = CheckRequest(*service_, point, release != nullptr);
    return Refuse(std::move(release), why.ok() ? internal::NeverIssued(point) : std::move(why));
  }
  timeline->SealForCallback(point.epoch());
  service_->poller().Add(*timeline, point.epoch(), std::move(release));
  PollIfShutDown(*service_);
  return absl::OkStatus();
}

absl::Status SyncManager::ReleaseWhenComplete(const Fence& fence, Release release) {
  if (fence.size() <= 1) {
    return ReleaseWhenComplete(fence.empty() ? Point() : *fence.begin(), std::move(release));
  }
  if (absl::Status status = CheckRequest(*service_, fence, release != nullptr); !status.ok()) {
    return Refuse(std::move(release), std::move(status));
  }
  WhenComplete(*service_, fence, RunOrLeak(*service_, std::move(release)));
  return absl::OkStatus();
}

absl::Status SyncManager::ReleaseWhenOrdered(const Fence& fence, const Stream& stream,
                                             Release release) {
  Timeline* const waiting = service_->Find(stream.slot_ref_);
  absl::Status status = CheckRequest(*service_, fence, release != nullptr);
  if (waiting == nullptr) status.Update(internal::NeverIssued(internal::kInvalidPoint));
  if (!status.ok()) return Refuse(std::move(release), std::move(status));

  Fence missing = fence;
  missing.RemoveIf([&](Point point) { return IsOrdered(point, stream); });
  if (missing.empty()) return ReleaseWhenComplete(Point(), std::move(release));

  // Each point counts as reached when `stream` waits for it or when it completes, whichever comes
  // first.
  const auto join = std::make_shared<Join>(missing, RunOrLeak(*service_, std::move(release)));
  for (const Point point : missing) {
    const internal::OrderedJoins::Entry entry = {stream.slot_ref_.generation, point, join};
    waiting->ordered_joins().Add(entry);
    WhenComplete(*service_, IsOrdered(point, stream) ? Point() : point,
                 [waiting, entry](const absl::Status& arrival) {
                   waiting->ordered_joins().Remove(entry);
                   entry.join->Arrive(entry.point, arrival);
                 });
  }
  PollIfShutDown(*service_);
  return absl::OkStatus();
}

void SyncManager::Poll() {
  if (service_->process().valid()) service_->poller().Round();
}

}  // namespace tidegate
