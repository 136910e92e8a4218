// The order of work in one slot: its epochs, its real events and its frontier.
//
// The stream or host timeline that occupies a slot is its "tenant". Tenants come and go, while the
// slot's epochs keep counting. A Timeline lives as long as its service, so a stale handle can
// always be checked.
//
// Thread-safe. mu_ is "the stream's lock": no thread ever holds two of them.

#ifndef TIDEGATE_SYNC_INTERNAL_TIMELINE_H_
#define TIDEGATE_SYNC_INTERNAL_TIMELINE_H_

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <set>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tidegate/base/internal/mutex.h"
#include "tidegate/device/backend.h"
#include "tidegate/sync/internal/event_pool.h"
#include "tidegate/sync/internal/frontier.h"
#include "tidegate/sync/internal/join.h"
#include "tidegate/sync/internal/waiter_queue.h"
#include "tidegate/sync/options.h"
#include "tidegate/sync/point.h"
#include "tidegate/sync/stream.h"

namespace tidegate::internal {

class Graph;
class TimelineTable;

// The stream or host timeline that occupies a slot.
struct Tenant {
  enum class Kind : uint8_t { kOwn, kLazy, kEager, kHost };

  bool lazy() const { return kind == Kind::kOwn || kind == Kind::kLazy; }

  Kind kind = Kind::kHost;
  std::string name;
  StreamHandle handle;
  StreamInfo info;
  // Set for a host timeline whose one point stands for captured work.
  std::shared_ptr<Graph> graph;
};

class Timeline : public InlineState {
 public:
  Timeline(TimelineTable& table, StreamId id);

  StreamId id() const { return id_; }

  // --- Tenants

  // Gives the slot to a new tenant, and returns its generation. REQUIRES: the slot is new, or
  // Reusable().
  uint64_t Open(Tenant tenant);
  // Seals a stream's last epoch; after that the stream is never touched again.
  absl::StatusOr<Tenant> Retire(uint64_t generation);
  // The same for a stream that no longer exists.
  absl::StatusOr<Tenant> RetireDestroyed(uint64_t generation);
  // Makes every handle fail its fast path from now on, after a fork or during exit. It takes no
  // lock.
  void Expire() {
    lazy_generation = 0;
    generation_ = 0;
  }
  // The present tenant's generation, or 0.
  uint64_t generation() const { return generation_.load(std::memory_order_acquire); }
  // Whether the last tenant's work is complete, so that the slot can get a new one. REQUIRES: that
  // tenant was retired.
  bool Reusable();

  bool eager() const;
  bool Usable(uint64_t generation) const { return this->generation() == generation && !failed(); }
  absl::Status Check(uint64_t generation) const;

  // --- Points

  // Marks under the lock, for a stream that is eager, capturing, retired or failed.
  Point MarkSlowly(uint64_t generation);
  // The same, except that it leaves out work that is being captured.
  Point MarkUncaptured(uint64_t generation);
  absl::StatusOr<Point> Record(uint64_t generation);

  // These start and end one piece of a host timeline's work.
  absl::StatusOr<Point> Issue(uint64_t generation);
  absl::Status Finish(Epoch epoch);

  // The newest point that a caller can hold.
  Point newest() const {
    // The flag is read first, because it is cleared only after the last seal.
    const bool lazy = open_is_issued_.load(std::memory_order_acquire);
    return lazy ? open.load(std::memory_order_acquire)
                : Point(id_, sealed_.load(std::memory_order_acquire));
  }

  // --- Graphs

  // Seals the open epoch. Until EndCapture(), marks return `graph_point` and no event is recorded
  // on the stream.
  absl::Status BeginCapture(uint64_t generation, Point graph_point);
  // Returns a point that covers all of the stream's work that was not captured.
  Point EndCapture();
  Point graph_point() const { return graph_point_.load(std::memory_order_acquire); }
  bool capturing() const { return graph_point() != Point(); }

  // Returns the graph that the unfinished `epoch` stands for, or null.
  std::shared_ptr<Graph> GraphOf(Epoch epoch) const;
  // The graph was released, so its point will complete as host work does.
  void LeaveGraph() { unfinished_state_ = PointState::kOnHost; }

  // --- Waiting

  // Returns the oldest event that covers `epoch`, and records one if there is none yet. Returns
  // null if the epoch is complete or belongs to a host timeline.
  absl::StatusOr<std::shared_ptr<const SealedEvent>> EventFor(Epoch epoch);
  // Makes this stream wait for another's event.
  absl::Status Follow(uint64_t generation, const SealedEvent& event);

  // --- Completion

  Epoch completed() const { return completed_.load(std::memory_order_acquire); }
  // The state of the tenant's points until they complete or fail.
  PointState unfinished_state() const { return unfinished_state_.load(std::memory_order_acquire); }
  // Seals if `wanted` is still open, and asks the driver what is complete.
  absl::Status Refresh(Epoch wanted);
  // Call it before queueing a callback for `epoch`. A default stream is sealed here, on the calling
  // thread, because a record by the poller could break a capture that the program begins in the
  // meantime.
  void SealForCallback(Epoch epoch) {
    if (device_default_.load(std::memory_order_relaxed) && epoch > sealed_) [[unlikely]]
      SealDefaultStream(epoch);
  }
  // Calls Refresh() unless another thread has the lock. Errors are dropped: each is either kept as
  // the timeline's failure, or goes away on a later try.
  void TryRefresh(Epoch wanted);
  // Returns the unfinished event that the oldest waiter needs. Returns null if there is none, if
  // some waiter's epoch is still open, or if another thread has the lock.
  std::shared_ptr<const SealedEvent> TryFindAwaitedEvent();

  // Marks the timeline as failed. Only the first cause is kept. It takes no stream's lock.
  void Fail(const absl::Status& cause);
  bool failed() const { return failed_.load(); }
  absl::Status failure() const;

  // Names the tenant for messages, as in `stream "copy"`.
  std::string Describe() const;
  // Returns the points that the oldest unfinished event waits for, or none if that is unknown.
  Snapshot OldestDependencies();

  WaiterQueue& waiters() { return waiters_; }
  OrderedJoins& ordered_joins() { return ordered_joins_; }

 private:
  void SealDefaultStream(Epoch epoch);

  // Returns an error if the tenant is another thread's per-thread stream.
  absl::Status CheckIdentity() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  absl::Status CheckNotCapturing(std::string_view action) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // StopMarks() seals the open epoch, and makes marks take the lock until ResumeMarks().
  absl::Status StopMarks() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void ResumeMarks() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  Point MarkLocked() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // Closes the open epoch with a real event, and returns the point that the event stands for.
  absl::StatusOr<Point> Seal() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // Seal() for an event that the caller did not ask for, which must never break a graph capture.
  absl::Status SealUnlessCapturing() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  absl::Status RefreshLocked(Epoch wanted) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // Asks the driver which events have finished, and completes their points.
  absl::Status PollEvents() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  absl::StatusOr<size_t> CountFinishedEvents() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // Returns the oldest event that covers `epoch`. REQUIRES: it is sealed, and was not complete when
  // the lock was taken.
  const std::shared_ptr<const SealedEvent>& CoveringEvent(Epoch epoch) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void DropFinishedEvents() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // Opens the next epoch, and returns the point of the one that it closed.
  Point Advance() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  void CompleteThrough(Epoch epoch);
  // Fails the timeline if the backend's status says that the device has failed.
  absl::Status FailIfAborted(absl::Status status);

  TimelineTable& table_;
  const StreamId id_;

  // These are read without a lock. They change only under mu_, except in Expire() and LeaveGraph().
  std::atomic<uint64_t> generation_ = 0;
  // Whether a mark may have handed out the open epoch.
  std::atomic<bool> open_is_issued_ = false;
  std::atomic<PointState> unfinished_state_ = PointState::kQueued;
  std::atomic<Point> graph_point_;
  std::atomic<bool> device_default_ = false;
  std::atomic<Epoch> sealed_{};

  // Any thread may change these two.
  std::atomic<bool> failed_ = false;
  std::atomic<Epoch> completed_{};

  Mutex mu_;
  Tenant tenant_ ABSL_GUARDED_BY(mu_);
  uint64_t generations_ ABSL_GUARDED_BY(mu_) = 0;
  // The events that are recorded and not known to be complete, oldest first.
  std::deque<std::shared_ptr<const SealedEvent>> events_ ABSL_GUARDED_BY(mu_);
  // Seal() polls when there are more events than this.
  size_t poll_at_size_ ABSL_GUARDED_BY(mu_) = 0;
  // Host work that finished before earlier work did.
  std::set<Epoch> finished_early_ ABSL_GUARDED_BY(mu_);

  // No other lock is taken under this one, so a message can be composed under any lock.
  mutable Mutex info_mu_;
  // A copy of tenant_, for readers that must not take the stream's lock.
  Tenant tenant_info_ ABSL_GUARDED_BY(info_mu_);
  absl::Status failure_ ABSL_GUARDED_BY(info_mu_);

  // It has a cache line of its own, because releases write it while other threads mark.
  alignas(64) WaiterQueue waiters_;
  OrderedJoins ordered_joins_;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_SYNC_INTERNAL_TIMELINE_H_
