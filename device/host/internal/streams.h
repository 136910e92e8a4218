// The streams and events of one host backend, and the handles that name them.
//
// The methods behave as Backend's do, except that the caller checks device numbers. A stream's
// handle is an id that is looked up in a table, so a stale one is an error. An event's handle is
// its address, so that a query needs no lookup. Thread-safe.

#ifndef TIDEGATE_DEVICE_HOST_INTERNAL_STREAMS_H_
#define TIDEGATE_DEVICE_HOST_INTERNAL_STREAMS_H_

#include <cstdint>
#include <memory>
#include <string_view>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "tidegate/base/clock.h"
#include "tidegate/base/internal/mutex.h"
#include "tidegate/device/backend.h"
#include "tidegate/device/host/internal/work_queue.h"

namespace tidegate::internal {

class HostStreams {
 public:
  // Timed events read `clock`.
  explicit HostStreams(Clock& clock) : clock_(clock) {}
  ~HostStreams();

  absl::StatusOr<StreamHandle> CreateStream(int device, std::string_view name);
  absl::Status DestroyStream(StreamHandle stream);
  absl::StatusOr<StreamInfo> DescribeStream(StreamHandle stream);
  absl::Status Submit(StreamHandle stream, WorkQueue::Task task);

  EventHandle CreateEvent(int device, bool timed);
  absl::Status DestroyEvent(EventHandle event);
  absl::Status RecordEvent(EventHandle event, StreamHandle stream);
  static absl::StatusOr<bool> QueryEvent(EventHandle event);
  static absl::StatusOr<absl::Duration> ElapsedTime(EventHandle from, EventHandle to);
  absl::Status WaitEvent(StreamHandle stream, EventHandle event);
  static bool WakeOnCompletion(EventHandle event, WorkQueue::Task wake);

 private:
  struct Stream {
    int device = 0;
    std::shared_ptr<WorkQueue> queue;
  };

  // A place in a stream, which is reached when the first `count` tasks of `queue` have finished.
  struct Position {
    bool reached() const { return queue == nullptr || queue->HasFinished(count); }

    std::shared_ptr<WorkQueue> queue;
    uint64_t count = 0;
  };

  struct Event {
    bool timed = false;
    Mutex mutex;
    Position recorded ABSL_GUARDED_BY(mutex);
    // For a timed event that was recorded: when the stream reached `recorded`. The stream's thread
    // may write the value until then.
    std::shared_ptr<absl::Duration> time ABSL_GUARDED_BY(mutex);
  };

  absl::StatusOr<std::shared_ptr<WorkQueue>> Find(StreamHandle stream);
  static absl::StatusOr<Event*> Find(EventHandle event);
  static absl::StatusOr<absl::Duration> TimeOf(EventHandle event);

  Clock& clock_;
  Mutex mutex_;
  absl::flat_hash_map<void*, Stream> streams_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_map<void*, std::unique_ptr<Event>> events_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_DEVICE_HOST_INTERNAL_STREAMS_H_
