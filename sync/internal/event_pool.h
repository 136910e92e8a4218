// Real events, kept for reuse because creating one is a slow driver call. Thread-safe.

#ifndef TIDEGATE_SYNC_INTERNAL_EVENT_POOL_H_
#define TIDEGATE_SYNC_INTERNAL_EVENT_POOL_H_

#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "tidegate/base/internal/mutex.h"
#include "tidegate/device/backend.h"
#include "tidegate/sync/internal/frontier.h"
#include "tidegate/sync/point.h"

namespace tidegate::internal {

class EventPool;

// The driver's event that closed an epoch. It is immutable once published. Recording the event
// again would overwrite it, so it returns to the pool only when the last reference is gone.
struct SealedEvent {
  SealedEvent(EventPool& pool, EventHandle handle) : pool(pool), handle(handle) {}
  SealedEvent(const SealedEvent&) = delete;
  SealedEvent& operator=(const SealedEvent&) = delete;
  ~SealedEvent();

  EventPool& pool;
  const EventHandle handle;
  Point point;
  // The frontier of the event's stream at the moment of the record.
  Snapshot snapshot;
};

class EventPool {
 public:
  explicit EventPool(Backend& backend) : backend_(backend), idle_(backend.device_count()) {}
  EventPool(const EventPool&) = delete;
  EventPool& operator=(const EventPool&) = delete;
  // REQUIRES: every event has come back.
  ~EventPool();

  absl::StatusOr<std::shared_ptr<SealedEvent>> Acquire(int device);

 private:
  friend struct SealedEvent;

  void Return(EventHandle event);

  Backend& backend_;
  Mutex mu_;
  std::vector<std::vector<EventHandle>> idle_ ABSL_GUARDED_BY(mu_);  // By device.
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_SYNC_INTERNAL_EVENT_POOL_H_
