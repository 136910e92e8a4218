#include "tidegate/sync/internal/timeline.h"

#include <algorithm>
#include <mutex>
#include <utility>

#include "absl/strings/str_cat.h"
#include "tidegate/base/status.h"
#include "tidegate/sync/internal/timeline_table.h"

namespace tidegate::internal {
namespace {

Epoch Next(Epoch epoch) { return Epoch{static_cast<uint64_t>(epoch) + 1}; }

}  // namespace

Timeline::Timeline(TimelineTable& table, StreamId id) : table_(table), id_(id) {
  open = Point(id, Epoch{1});
}

uint64_t Timeline::Open(Tenant tenant) {
  const MutexLock lock(mu_);
  DropFinishedEvents();
  frontier.Clear();
  // Epochs that a failed record skipped were never handed out, and hold no work.
  const Epoch unused{static_cast<uint64_t>(open.load().epoch()) - 1};
  sealed_ = unused;
  CompleteThrough(unused);

  const uint64_t generation = ++generations_;
  unfinished_state_ =
      tenant.kind == Tenant::Kind::kHost ? PointState::kOnHost : PointState::kQueued;
  if (tenant.graph != nullptr) unfinished_state_ = PointState::kInGraph;
  device_default_ = tenant.info.device_default;
  generation_ = generation;
  tenant_ = tenant;
  {
    const MutexLock info_lock(info_mu_);
    tenant_info_ = std::move(tenant);
  }
  ResumeMarks();
  return generation;
}

absl::StatusOr<Tenant> Timeline::Retire(uint64_t generation) {
  const MutexLock lock(mu_);
  if (generation_ != generation) return Check(generation);
  TG_RETURN_IF_ERROR(CheckNotCapturing("be retired"));
  TG_RETURN_IF_ERROR(StopMarks());
  generation_ = 0;
  return tenant_;
}

absl::StatusOr<Tenant> Timeline::RetireDestroyed(uint64_t generation) {
  const MutexLock lock(mu_);
  if (generation_ != generation) return Check(generation);
  if (tenant_.lazy() || capturing())
    Fail(absl::FailedPreconditionError("it was destroyed without Retire()"));
  generation_ = 0;
  return tenant_;
}

absl::Status Timeline::StopMarks() {
  // From here on marks take the lock, so none can return the epoch after the last one.
  lazy_generation = 0;
  // No event can be recorded on another thread's per-thread stream.
  if (tenant_.kind != Tenant::Kind::kHost && !failed() &&
      !absl::IsFailedPrecondition(CheckIdentity())) {
    if (absl::Status sealed = SealUnlessCapturing(); !sealed.ok() && !failed()) {
      ResumeMarks();
      return sealed;
    }
  }
  // No event covers the last work of a failed stream, so its last point must never complete.
  open_is_issued_ = failed();
  return absl::OkStatus();
}

void Timeline::ResumeMarks() {
  open_is_issued_ = tenant_.lazy() || failed();
  lazy_generation = tenant_.lazy() ? generation() : 0;
  if (failed()) lazy_generation = 0;  // After the store, because Fail() does not take the lock.
}

absl::Status Timeline::BeginCapture(uint64_t generation, Point graph_point) {
  const MutexLock lock(mu_);
  TG_RETURN_IF_ERROR(Check(generation));
  TG_RETURN_IF_ERROR(CheckNotCapturing("join a second capture"));
  TG_RETURN_IF_ERROR(CheckIdentity());
  TG_RETURN_IF_ERROR(StopMarks());
  TG_RETURN_IF_ERROR(Check(generation));
  graph_point_ = graph_point;
  return absl::OkStatus();
}

Point Timeline::EndCapture() {
  const MutexLock lock(mu_);
  graph_point_ = Point();
  ResumeMarks();
  return MarkLocked();
}

std::shared_ptr<Graph> Timeline::GraphOf(Epoch epoch) const {
  if (unfinished_state() == PointState::kQueued) return nullptr;
  const MutexLock lock(info_mu_);
  // The epoch is compared under the lock: if the slot has a new tenant, the epoch is complete.
  return epoch > completed() ? tenant_info_.graph : nullptr;
}

absl::Status Timeline::CheckNotCapturing(std::string_view action) const {
  if (!capturing()) return absl::OkStatus();
  return absl::FailedPreconditionError(
      absl::StrCat(Describe(), " is capturing a graph, so it cannot ", action,
                   ". Do that before GraphCapture::Begin() or after End()."));
}

bool Timeline::Reusable() {
  const Epoch last = newest().epoch();
  if (last > completed()) TryRefresh(last);
  return !failed() && last <= completed();
}

bool Timeline::eager() const {
  const MutexLock lock(info_mu_);
  return tenant_info_.kind == Tenant::Kind::kEager;
}

absl::Status Timeline::Check(uint64_t generation) const {
  if (this->generation() != generation) {
    return absl::FailedPreconditionError("the stream or host timeline was retired");
  }
  return failed() ? failure() : absl::OkStatus();
}

Point Timeline::MarkSlowly(uint64_t generation) {
  const MutexLock lock(mu_);
  // The slot has had another tenant since, so all of this one's work is complete.
  if (generation != generations_) return {};
  if (generation_ == 0) return newest();
  return capturing() ? graph_point_.load() : MarkLocked();
}

Point Timeline::MarkUncaptured(uint64_t generation) {
  const MutexLock lock(mu_);
  if (generation != generations_) return {};
  return generation_ == 0 || capturing() ? newest() : MarkLocked();
}

Point Timeline::MarkLocked() {
  if (!tenant_.lazy() && !failed()) {
    const absl::StatusOr<Point> point = Seal();
    if (point.ok()) return *point;
    // An eager stream may not be touched after this call, so the end of this work can never be
    // known.
    Fail(point.status());
  }
  open_is_issued_ = true;
  return open;
}

absl::StatusOr<Point> Timeline::Record(uint64_t generation) {
  const MutexLock lock(mu_);
  TG_RETURN_IF_ERROR(Check(generation));
  if (capturing()) return graph_point_.load();
  return Seal();
}

absl::StatusOr<Point> Timeline::Issue(uint64_t generation) {
  const MutexLock lock(mu_);
  TG_RETURN_IF_ERROR(Check(generation));
  const Point point = Advance();
  sealed_ = point.epoch();
  return point;
}

absl::Status Timeline::Finish(Epoch epoch) {
  const MutexLock lock(mu_);
  if (tenant_.kind != Tenant::Kind::kHost || epoch <= completed() ||
      !finished_early_.insert(epoch).second) {
    return absl::InvalidArgumentError(
        "Complete() takes a point from Issue(), and takes it only once");
  }
  while (finished_early_.erase(Next(completed())) > 0) CompleteThrough(Next(completed()));
  if (waiters_.oldest() <= completed()) table_.alarm()->Nudge();
  return absl::OkStatus();
}

absl::StatusOr<std::shared_ptr<const SealedEvent>> Timeline::EventFor(Epoch epoch) {
  const MutexLock lock(mu_);
  if (epoch <= completed() || tenant_.kind == Tenant::Kind::kHost) return nullptr;
  if (failed()) return failure();
  if (epoch <= sealed_) return CoveringEvent(epoch);
  TG_RETURN_IF_ERROR(Seal().status());
  return events_.back();
}

const std::shared_ptr<const SealedEvent>& Timeline::CoveringEvent(Epoch epoch) const {
  return *std::ranges::lower_bound(events_, epoch, {},
                                   [](const auto& event) { return event->point.epoch(); });
}

absl::Status Timeline::Follow(uint64_t generation, const SealedEvent& event) {
  const MutexLock lock(mu_);
  TG_RETURN_IF_ERROR(Check(generation));
  TG_RETURN_IF_ERROR(CheckNotCapturing("wait for unfinished work outside the capture"));
  TG_RETURN_IF_ERROR(CheckIdentity());
  TG_RETURN_IF_ERROR(FailIfAborted(table_.backend().WaitEvent(tenant_.handle, event.handle)));
  ++table_.counters().waits_issued;
  // The frontier is updated only after the wait is queued, because readers take it to mean that the
  // wait is in the stream. It takes the event's snapshot and not the other stream's live frontier,
  // which may have grown since the record.
  frontier.Merge(event.point);
  for (const Point point : event.snapshot) {
    if (point.stream() != id_) frontier.Merge(point);
  }
  table_.SpreadFailures();
  return absl::OkStatus();
}

absl::Status Timeline::Refresh(Epoch wanted) {
  const MutexLock lock(mu_);
  return RefreshLocked(wanted);
}

void Timeline::SealDefaultStream(Epoch epoch) {
  const MutexLock lock(mu_);
  if (epoch <= sealed_ || failed()) return;
  // If a capture prevents the record, the poller tries again once the capture has ended.
  table_.backend()
      .Batch(tenant_.handle.device,
             [this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) { return SealUnlessCapturing(); })
      .IgnoreError();
}

void Timeline::TryRefresh(Epoch wanted) {
  if (!mu_.TryLock()) return;
  const MutexLock lock(mu_, std::adopt_lock);
  RefreshLocked(wanted).IgnoreError();
}

std::shared_ptr<const SealedEvent> Timeline::TryFindAwaitedEvent() {
  if (!mu_.TryLock()) return nullptr;
  const MutexLock lock(mu_, std::adopt_lock);
  const Epoch oldest = waiters_.oldest();
  if (tenant_.kind == Tenant::Kind::kHost || oldest <= completed() ||
      std::max(oldest, waiters_.newest()) > sealed_) {
    return nullptr;
  }
  return CoveringEvent(oldest);
}

void Timeline::Fail(const absl::Status& cause) {
  absl::Status failure = absl::AbortedError(absl::StrCat(Describe(), " failed: ", cause.message()));
  {
    const MutexLock lock(info_mu_);
    if (failed()) return;
    failure_ = std::move(failure);
    failed_ = true;
    lazy_generation = 0;  // Fast paths that only mark now find the failure.
  }
  table_.NoteFailure(*this);
}

absl::Status Timeline::failure() const {
  const MutexLock lock(info_mu_);
  return failure_;
}

std::string Timeline::Describe() const {
  const MutexLock lock(info_mu_);
  if (tenant_info_.graph != nullptr) return tenant_info_.name;
  return absl::StrCat(tenant_info_.kind == Tenant::Kind::kHost ? "host timeline" : "stream", " \"",
                      tenant_info_.name, "\"");
}

Snapshot Timeline::OldestDependencies() {
  if (!mu_.TryLock()) return {};
  const MutexLock lock(mu_, std::adopt_lock);
  DropFinishedEvents();
  return events_.empty() ? Snapshot() : events_.front()->snapshot;
}

absl::Status Timeline::CheckIdentity() {
  if (!tenant_.info.thread_relative) return absl::OkStatus();
  const absl::StatusOr<StreamInfo> info = table_.backend().DescribeStream(tenant_.handle);
  TG_RETURN_IF_ERROR(FailIfAborted(info.status()));
  if (info->id == tenant_.info.id) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat(
      Describe(),
      " is another thread's per-thread stream. Import it on each thread that uses it."));
}

absl::StatusOr<Point> Timeline::Seal() {
  // A program that only records and waits never polls, so its events would pile up. Polling
  // whenever their number has doubled keeps it bounded, and costs a fraction of a query for each
  // event.
  DropFinishedEvents();
  if (events_.size() > poll_at_size_) TG_RETURN_IF_ERROR(PollEvents());

  TG_RETURN_IF_ERROR(CheckIdentity());
  absl::StatusOr<std::shared_ptr<SealedEvent>> acquired =
      table_.events().Acquire(tenant_.handle.device);
  TG_RETURN_IF_ERROR(FailIfAborted(acquired.status()));
  const std::shared_ptr<SealedEvent>& event = *acquired;

  // The epoch advances first, so whoever saw the old one had submitted their work before the event.
  // If the record fails, the next seal covers this epoch too.
  event->point = Advance();
  event->snapshot = frontier.TakeSnapshot([this](Point p) { return table_.IsComplete(p); });
  TG_RETURN_IF_ERROR(FailIfAborted(table_.backend().RecordEvent(event->handle, tenant_.handle)));
  // An event that was never recorded queries as complete, so it is published last.
  events_.push_back(event);
  sealed_ = event->point.epoch();
  ++table_.counters().events_recorded;
  return event->point;
}

absl::Status Timeline::SealUnlessCapturing() {
  if (tenant_.info.device_default)
    TG_RETURN_IF_ERROR(FailIfAborted(table_.backend().DescribeStream(tenant_.handle).status()));
  return Seal().status();
}

absl::Status Timeline::RefreshLocked(Epoch wanted) {
  if (wanted <= completed()) return absl::OkStatus();
  if (failed()) return failure();
  if (tenant_.kind == Tenant::Kind::kHost) return absl::OkStatus();
  return table_.backend().Batch(tenant_.handle.device, [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) {
    // Earlier events can finish even while sealing fails.
    absl::Status sealed = wanted > sealed_ ? SealUnlessCapturing() : absl::OkStatus();
    if (!failed()) TG_RETURN_IF_ERROR(PollEvents());
    return sealed;
  });
}

absl::Status Timeline::PollEvents() {
  DropFinishedEvents();
  const absl::StatusOr<size_t> finished = CountFinishedEvents();
  if (!finished.ok()) {
    // Whatever the cause, a query that fails leaves the stream's progress unknown.
    Fail(finished.status());
    return failure();
  }
  if (*finished > 0) {
    // Frontiers only grow, so the newest snapshot holds all that the older ones do.
    const SealedEvent& newest = *events_[*finished - 1];
    for (const Point point : newest.snapshot) {
      table_.Find(point.stream())->CompleteThrough(point.epoch());
    }
    CompleteThrough(newest.point.epoch());
    DropFinishedEvents();
  }
  constexpr size_t kHarmlessBacklog = 64;
  poll_at_size_ = std::max(kHarmlessBacklog, 2 * events_.size());
  return absl::OkStatus();
}

absl::StatusOr<size_t> Timeline::CountFinishedEvents() {
  // Events before `low` are finished, and those from `high` on are not. Usually none or all are, so
  // the oldest and the newest are tried before bisecting.
  size_t low = 0;
  size_t high = events_.size();
  for (int probes = 0; low < high; ++probes) {
    size_t index = low + ((high - low) / 2);
    if (probes < 2) index = probes == 0 ? low : high - 1;
    ++table_.counters().queries;
    TG_ASSIGN_OR_RETURN(const bool finished, table_.backend().QueryEvent(events_[index]->handle));
    if (finished) {
      low = index + 1;
    } else {
      high = index;
    }
  }
  return low;
}

void Timeline::DropFinishedEvents() {
  const Epoch through = completed();
  while (!events_.empty() && events_.front()->point.epoch() <= through) events_.pop_front();
}

Point Timeline::Advance() {
  const Point closing = open.load(std::memory_order_relaxed);
  open = Point(id_, Next(closing.epoch()));
  return closing;
}

void Timeline::CompleteThrough(Epoch epoch) {
  Epoch known = completed();
  while (known < epoch && !completed_.compare_exchange_weak(known, epoch)) {
  }
}

absl::Status Timeline::FailIfAborted(absl::Status status) {
  if (!absl::IsAborted(status)) return status;
  Fail(status);
  return failure();
}

}  // namespace tidegate::internal
