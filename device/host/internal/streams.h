// The streams and events of one host backend, and the handles that name them.
//
// The methods mean what Backend's do; the caller has checked the device numbers. A stream's handle
// is its id and is looked up, so a stale one is an error. An event's handle is its address, so that
// a query needs no table. Thread-safe.

#ifndef TIDEGATE_DEVICE_HOST_INTERNAL_STREAMS_H_
#define TIDEGATE_DEVICE_HOST_INTERNAL_STREAMS_H_

#include <cstdint>
#include <memory>
#include <mutex>
#include <string_view>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tidegate/base/internal/spin_lock.h"
#include "tidegate/device/backend.h"
#include "tidegate/device/host/internal/work_queue.h"

namespace tidegate::internal {

class HostStreams {
 public:
  ~HostStreams();

  absl::StatusOr<StreamHandle> CreateStream(int device, std::string_view name);
  absl::Status DestroyStream(StreamHandle stream);
  absl::StatusOr<StreamInfo> DescribeStream(StreamHandle stream);
  absl::Status Submit(StreamHandle stream, WorkQueue::Task task);

  EventHandle CreateEvent(int device);
  absl::Status DestroyEvent(EventHandle event);
  absl::Status RecordEvent(EventHandle event, StreamHandle stream);
  static absl::StatusOr<bool> QueryEvent(EventHandle event);
  absl::Status WaitEvent(StreamHandle stream, EventHandle event);

 private:
  struct Stream {
    int device = 0;
    std::shared_ptr<WorkQueue> queue;
  };

  // The first `count` tasks of `queue`.
  struct Position {
    bool reached() const { return queue == nullptr || queue->HasFinished(count); }

    std::shared_ptr<WorkQueue> queue;
    uint64_t count = 0;
  };

  struct Event {
    SpinLock lock;
    Position recorded;  // Guarded by lock.
  };

  absl::StatusOr<std::shared_ptr<WorkQueue>> Find(StreamHandle stream);
  static absl::StatusOr<Event*> Find(EventHandle event);

  std::mutex mutex_;
  absl::flat_hash_map<void*, Stream> streams_;                 // Guarded by mutex_.
  absl::flat_hash_map<void*, std::unique_ptr<Event>> events_;  // Guarded by mutex_.
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_DEVICE_HOST_INTERNAL_STREAMS_H_
