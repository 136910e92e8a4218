// Every slot's timeline, and what the timelines share. Thread-safe; lookups take no lock.

#ifndef TIDEGATE_SYNC_INTERNAL_TIMELINE_TABLE_H_
#define TIDEGATE_SYNC_INTERNAL_TIMELINE_TABLE_H_

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tidegate/base/internal/blocking.h"
#include "tidegate/base/internal/mutex.h"
#include "tidegate/device/backend.h"
#include "tidegate/sync/internal/alarm.h"
#include "tidegate/sync/internal/event_pool.h"
#include "tidegate/sync/internal/timeline.h"
#include "tidegate/sync/point.h"

namespace tidegate::internal {

// Stands in for the mark of a stream that the service does not know. No slot has its number, so it
// is never complete and every call refuses it.
inline constexpr Point kInvalidPoint(StreamId{0xFFFF}, Epoch{1});

struct Counters {
  std::atomic<uint64_t> events_recorded = 0;
  std::atomic<uint64_t> queries = 0;
  std::atomic<uint64_t> waits_issued = 0;
  // Releases on one point are counted by their queue instead.
  std::atomic<uint64_t> joined_releases_added = 0;
  std::atomic<uint64_t> releases_run = 0;
  std::atomic<uint64_t> releases_leaked = 0;
  std::atomic<uint64_t> poll_rounds = 0;
};

class TimelineTable {
 public:
  explicit TimelineTable(Backend& backend);

  // Null if the slot was never used.
  Timeline* Find(StreamId id) const {
    const auto slot = static_cast<size_t>(id);
    const Page* page = directory_[slot / kPageSize].load(std::memory_order_acquire);
    return page == nullptr ? nullptr : (*page)[slot % kPageSize].load(std::memory_order_acquire);
  }

  // Returns the timeline that issued `point`, or null if none did.
  Timeline* FindIssuer(Point point) const {
    Timeline* timeline = Find(point.stream());
    return timeline != nullptr && point <= timeline->newest() ? timeline : nullptr;
  }

  bool IsComplete(Point point) const {
    const Timeline* timeline = Find(point.stream());
    return timeline != nullptr && point.epoch() <= timeline->completed();
  }

  // The timeline of slot 0, which never has a stream. A callback that is queued on it runs in the
  // poller's next round.
  Timeline& null_timeline() const { return *Find(StreamId{0}); }

  void ForEach(absl::FunctionRef<void(Timeline&)> visit) const;

  // Returns a slot that has no stream, and whose earlier work is all complete.
  absl::StatusOr<Timeline*> AcquireSlot();
  // Offers a slot for reuse. REQUIRES: its stream was retired.
  void ReturnSlot(Timeline& timeline);

  // These fail every stream that waits for unfinished work of a failed one. Neither takes a
  // stream's lock.
  void NoteFailure(Timeline& failed);
  void SpreadFailures();

  Backend& backend() const { return backend_; }
  EventPool& events() { return events_; }
  // The events for Backend::Link(), which may not be ones that a wake-up has watched.
  EventPool& link_events() { return link_events_; }
  Counters& counters() { return counters_; }
  // Is notified when host work finishes or a stream fails. Polling the driver would show neither.
  Notifier& notifier() { return notifier_; }
  // Wakes the polling thread. It is shared with the backend's wake-ups, which may outlive the
  // table.
  const std::shared_ptr<Alarm>& alarm() const { return alarm_; }

 private:
  static constexpr size_t kPageSize = 256;
  using Page = std::array<std::atomic<Timeline*>, kPageSize>;

  Timeline* AddSlot() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void FailFollowers(const Timeline& failed) const;

  Backend& backend_;
  std::array<std::atomic<Page*>, kPageSize> directory_{};
  std::atomic<size_t> size_ = 0;
  EventPool events_;
  EventPool link_events_;
  Counters counters_;
  Notifier notifier_;
  const std::shared_ptr<Alarm> alarm_ = std::make_shared<Alarm>();

  Mutex mu_;
  std::vector<std::unique_ptr<Page>> pages_ ABSL_GUARDED_BY(mu_);
  std::vector<std::unique_ptr<Timeline>> timelines_ ABSL_GUARDED_BY(mu_);
  std::deque<Timeline*> retired_ ABSL_GUARDED_BY(mu_);

  std::atomic<uint64_t> failures_ = 0;
};

absl::Status NeverIssued(Point point);

}  // namespace tidegate::internal

#endif  // TIDEGATE_SYNC_INTERNAL_TIMELINE_TABLE_H_
