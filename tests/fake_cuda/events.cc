// Events, and waits on them.

#include <chrono>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>

#include "tidegate/tests/fake_cuda/capture.h"
#include "tidegate/tests/fake_cuda/driver.h"
#include "tidegate/tests/fake_cuda/streams.h"

namespace tidegate::fake_cuda {
namespace {

using Clock = std::chrono::steady_clock;

struct Event {
  int device = 0;
  bool timed = false;
  bool blocking = false;
  // The threads that are inside cuEventSynchronize for it.
  int waiters = 0;
  Position position;
  // Stands for `position` if the last record was captured.
  std::optional<CapturedPosition> captured;
  // For a timed event that was recorded. The stream sets the value when it reaches the record.
  std::shared_ptr<Clock::time_point> time;
};

struct Events {
  std::map<CUevent, Event> events;
  uintptr_t next_handle = 0x10000;
};

Event& Find(CUevent handle) {
  const auto found = Shared<Events>().events.find(handle);
  Require(found != Shared<Events>().events.end(), "the event was destroyed or never created");
  return found->second;
}

Event& FindOwn(CUevent handle) {
  Event& event = Find(handle);
  Require(event.device == CurrentDevice(), "the event is not in the current context");
  return event;
}

CUresult EventCreate(CUevent* handle, unsigned int flags) {
  Require((flags & ~(CU_EVENT_DISABLE_TIMING | CU_EVENT_BLOCKING_SYNC)) == 0,
          "the stand-in has no interprocess events");
  *handle = ToHandle<CUevent>(Shared<Events>().next_handle++);
  Shared<Events>().events[*handle] = {.device = CurrentDevice(),
                                      .timed = (flags & CU_EVENT_DISABLE_TIMING) == 0,
                                      .blocking = (flags & CU_EVENT_BLOCKING_SYNC) != 0};
  return CUDA_SUCCESS;
}
FAKE_CUDA_EXPORT(EventCreate, 2000, kRelaxed);

CUresult EventDestroy(CUevent handle) {
  Require(FindOwn(handle).waiters == 0, "another thread is waiting for the event");
  Shared<Events>().events.erase(handle);
  return CUDA_SUCCESS;
}
FAKE_CUDA_EXPORT(EventDestroy, 4000, kRelaxed);

CUresult EventRecord(CUevent handle, CUstream stream) {
  Event& event = FindOwn(handle);
  if (FindStream(stream)->kind == Stream::Kind::kLegacy &&
      BlockingStreamIsCapturing(event.device)) {
    InvalidateBlockingCaptures(event.device);
    return CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
  }
  if (CaptureIsInvalidated(*UseStream(stream))) return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
  event.captured = CapturedEnd(*UseStream(stream));
  if (event.timed && !event.captured) {
    event.time = std::make_shared<Clock::time_point>();
    Enqueue(stream, {.work = [time = event.time] { *time = Clock::now(); }});
  }
  event.position = event.captured ? Position{} : End(stream);
  return CUDA_SUCCESS;
}
FAKE_CUDA_EXPORT(EventRecord, 2000, kContext);

CUresult EventQuery(CUevent handle) {
  const Event& event = FindOwn(handle);
  Require(!event.captured, "an event recorded during a capture may not be queried");
  return Query(event.position) ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}
FAKE_CUDA_EXPORT(EventQuery, 2000, kRelaxed);

CUresult EventSynchronize(CUevent handle) {
  Event& event = FindOwn(handle);
  Require(!event.captured, "an event recorded during a capture may not be waited for");
  const Position position = event.position;  // The event may be recorded again during the wait.
  ++event.waiters;
  Synchronize(position);
  --Find(handle).waiters;
  return Shared<Driver>().contexts[CurrentDevice()].failure;
}
FAKE_CUDA_EXPORT(EventSynchronize, 2000, kRelaxed);

CUresult EventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
  const Event& first = Find(start);
  const Event& last = Find(end);
  if (first.captured || last.captured) return CUDA_ERROR_CAPTURED_EVENT;
  if (first.time == nullptr || last.time == nullptr || first.device != last.device)
    return CUDA_ERROR_INVALID_HANDLE;
  FindOwn(start);
  if (!Query(first.position) || !Query(last.position)) return CUDA_ERROR_NOT_READY;
  *milliseconds = std::chrono::duration<float, std::milli>(*last.time - *first.time).count();
  return CUDA_SUCCESS;
}
FAKE_CUDA_EXPORT(EventElapsedTime, 2000, kRelaxed);

CUresult StreamWaitEvent(CUstream stream, CUevent handle, unsigned int flags) {
  Require(flags == CU_EVENT_WAIT_DEFAULT, "external events are not in the stand-in");
  const Event& event = Find(handle);
  const std::shared_ptr<Stream> waiter = UseStream(stream);
  if (CaptureIsInvalidated(*waiter)) return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
  if (event.captured) {
    CaptureWait(*waiter, *event.captured);
    return CUDA_SUCCESS;
  }
  if (IsCapturing(*waiter)) {
    InvalidateCapture(*waiter);
    return CUDA_ERROR_STREAM_CAPTURE_ISOLATION;
  }
  return Enqueue(stream, {.after = {event.position}});
}
FAKE_CUDA_EXPORT(StreamWaitEvent, 3020, kContext);

}  // namespace

int DeviceOf(CUevent handle) { return Find(handle).device; }

std::optional<Position> RecordedPosition(CUevent handle) {
  const Event& event = Find(handle);
  return event.captured ? std::nullopt : std::optional(event.position);
}

void ResetEvents(int device) {
  std::erase_if(Shared<Events>().events,
                [&](const auto& entry) { return entry.second.device == device; });
}

void CountEvents(Usage& usage) {
  for (const auto& [handle, event] : Shared<Events>().events) {
    ++usage.events;
    (event.blocking ? usage.sleeping_threads : usage.spinning_threads) += event.waiters;
  }
}

}  // namespace tidegate::fake_cuda
