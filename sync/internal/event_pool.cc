#include "tidegate/sync/internal/event_pool.h"

#include "tidegate/base/status.h"

namespace tidegate::internal {

SealedEvent::~SealedEvent() { pool.Return(handle); }

EventPool::~EventPool() {
  for (const std::vector<EventHandle>& events : idle_) {
    for (const EventHandle event : events) backend_.DestroyEvent(event).IgnoreError();
  }
}

absl::StatusOr<std::shared_ptr<SealedEvent>> EventPool::Acquire(int device) {
  {
    const MutexLock lock(mu_);
    if (std::vector<EventHandle>& idle = idle_[device]; !idle.empty()) {
      const EventHandle event = idle.back();
      idle.pop_back();
      return std::make_shared<SealedEvent>(*this, event);
    }
  }
  TG_ASSIGN_OR_RETURN(const EventHandle event, backend_.CreateEvent(device));
  return std::make_shared<SealedEvent>(*this, event);
}

void EventPool::Return(EventHandle event) {
  const MutexLock lock(mu_);
  idle_[event.device].push_back(event);
}

}  // namespace tidegate::internal
