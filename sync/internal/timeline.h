// The order of work in one slot: its epochs, its real events and its frontier.
//
// Streams and host timelines come and go as the slot's tenants; its epochs keep counting. A
// timeline lives as long as its service, so a stale handle can always be checked.
//
// Thread-safe. mu_ is "the stream's lock": no thread ever holds two of them.

#ifndef TIDEGATE_SYNC_INTERNAL_TIMELINE_H_
#define TIDEGATE_SYNC_INTERNAL_TIMELINE_H_

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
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

  // --- SlotRef

  // Returns the tenant's generation. REQUIRES: the slot is new, or Reusable().
  uint64_t Open(Tenant tenant);
  // Seals a stream's last epoch; after that the stream is never touched again.
  absl::StatusOr<Tenant> Retire(uint64_t generation);
  // The same for a stream that no longer exists.
  absl::StatusOr<Tenant> RetireDestroyed(uint64_t generation);
  // Turns every handle away from the fast paths, for good. It takes no lock.
  void Expire() {
    lazy_generation = 0;
    generation_ = 0;
  }
  // The present tenant's generation, or 0.
  uint64_t generation() const { return generation_.load(std::memory_order_acquire); }
  // REQUIRES: it was retired.
  bool Reusable();

  bool eager() const;
  bool Usable(uint64_t generation) const { return this->generation() == generation && !failed(); }
  absl::Status Check(uint64_t generation) const;

  // --- Points

  Point MarkSlowly(uint64_t generation);
  // The same, except that it leaves out work that is being captured.
  Point MarkUncaptured(uint64_t generation);
  absl::StatusOr<Point> Record(uint64_t generation);

  // For a host timeline.
  absl::StatusOr<Point> Issue(uint64_t generation);
  absl::Status Finish(Epoch epoch);

  // The newest point that a caller can hold.
  Point newest() const {
    // In this order: the flag is cleared only after the last seal.
    const bool lazy = open_is_issued_.load(std::memory_order_acquire);
    return lazy ? open.load(std::memory_order_acquire)
                : Point(id_, sealed_.load(std::memory_order_acquire));
  }

  // --- Graphs

  // Seals. Until EndCapture() marks give `graph_point`, and the stream is not touched.
  absl::Status BeginCapture(uint64_t generation, Point graph_point);
  // Returns a point that covers all of the stream's work that was not captured.
  Point EndCapture();
  Point graph_point() const { return graph_point_.load(std::memory_order_acquire); }
  bool capturing() const { return graph_point() != Point(); }

  // The graph for which the unfinished `epoch` stands, or null.
  std::shared_ptr<Graph> GraphOf(Epoch epoch) const;
  // The graph was released, so its point will complete as host work does.
  void LeaveGraph() { unfinished_state_ = PointState::kOnHost; }

  // --- Waiting

  // The oldest event that covers `epoch`, sealing if there is none. Null if no event stands for the
  // epoch, because it is complete or the host's.
  absl::StatusOr<std::shared_ptr<const SealedEvent>> EventFor(Epoch epoch);
  // Makes this stream wait for another's event.
  absl::Status Follow(uint64_t generation, const SealedEvent& event);

  // --- Completion

  Epoch completed() const { return completed_.load(std::memory_order_acquire); }
  // What the tenant's points are until they complete or fail.
  PointState unfinished_state() const { return unfinished_state_.load(std::memory_order_acquire); }
  // Seals if `wanted` is still open, and asks the driver what is complete.
  absl::Status Refresh(Epoch wanted);
  // Call it before giving `epoch` a callback. It seals a default stream on the calling thread,
  // since the poller cannot know when the program begins a capture that a record there would break.
  void SealForCallback(Epoch epoch) {
    if (device_default_.load(std::memory_order_relaxed) && epoch > sealed_) [[unlikely]]
      SealDefaultStream(epoch);
  }
  // The same as Refresh() unless the lock is taken. An error is either remembered as a failure or
  // worth a retry.
  void TryRefresh(Epoch wanted);

  // Takes no stream's lock. The first failure stays.
  void Fail(const absl::Status& cause);
  bool failed() const { return failed_.load(); }
  absl::Status failure() const;

  // `stream "copy"`, for messages.
  std::string Describe() const;
  // What the oldest unfinished work follows. Empty if that is unknown.
  Snapshot OldestDependencies();

  WaiterQueue& waiters() { return waiters_; }
  OrderedJoins& ordered_joins() { return ordered_joins_; }

 private:
  void SealDefaultStream(Epoch epoch);

  // These REQUIRE mu_.
  absl::Status CheckIdentity();
  // Seals for the service's own sake, which unlike the caller's edge must never break a capture.
  absl::Status SealUnasked();
  absl::Status CheckNotCapturing(std::string_view action) const;
  // Seals the open epoch, and hands out no more marks without the lock.
  absl::Status StopMarks();
  void ResumeMarks();
  Point MarkLocked();
  absl::StatusOr<Point> Seal();
  absl::Status RefreshLocked(Epoch wanted);
  absl::Status PollEvents();
  absl::StatusOr<size_t> CountFinishedEvents();
  void DropFinishedEvents();

  Point Advance();
  void CompleteThrough(Epoch epoch);
  // Fails the timeline if the backend's status says that the device has failed.
  absl::Status Screen(absl::Status status);

  TimelineTable& table_;
  const StreamId id_;

  std::atomic<uint64_t> generation_ = 0;                            // Written under mu_.
  std::atomic<bool> open_is_issued_ = false;                        // Written under mu_.
  std::atomic<PointState> unfinished_state_ = PointState::kQueued;  // Written under mu_.
  std::atomic<Point> graph_point_;                                  // Written under mu_.
  std::atomic<bool> device_default_ = false;                        // Written under mu_.
  std::atomic<bool> failed_ = false;
  std::atomic<Epoch> sealed_{};  // Written under mu_.
  std::atomic<Epoch> completed_{};

  std::mutex mu_;
  uint64_t generations_ = 0;  // Guarded by mu_.
  // Recorded and not known to be complete, oldest first. Guarded by mu_.
  std::deque<std::shared_ptr<const SealedEvent>> events_;
  size_t poll_at_size_ = 0;  // Guarded by mu_.
  // Host work that finished before earlier work did. Guarded by mu_.
  std::set<Epoch> finished_early_;

  // A leaf lock, so that messages can be written under any other.
  mutable std::mutex info_mu_;
  Tenant tenant_;         // Written under mu_ and info_mu_; read under either.
  absl::Status failure_;  // Guarded by info_mu_.

  // On a line of its own: releases write it while other threads mark.
  alignas(64) WaiterQueue waiters_;
  OrderedJoins ordered_joins_;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_SYNC_INTERNAL_TIMELINE_H_
