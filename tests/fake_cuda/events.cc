// Events, and waits on them.

#include <cstdint>
#include <map>
#include <optional>

#include "tidegate/tests/fake_cuda/capture.h"
#include "tidegate/tests/fake_cuda/driver.h"
#include "tidegate/tests/fake_cuda/streams.h"

namespace tidegate::fake_cuda {
namespace {

struct Event {
  int device = 0;
  Position position;
  // Stands for `position` if the last record was captured.
  std::optional<CapturedPosition> captured;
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
  Require(flags == CU_EVENT_DISABLE_TIMING, "the stand-in has only untimed events");
  *handle = ToHandle<CUevent>(Shared<Events>().next_handle++);
  Shared<Events>().events[*handle] = {.device = CurrentDevice()};
  return CUDA_SUCCESS;
}
FAKE_CUDA_EXPORT(EventCreate, 2000, kRelaxed);

CUresult EventDestroy(CUevent handle) {
  FindOwn(handle);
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

void CountEvents(Usage& usage) { usage.events = static_cast<int>(Shared<Events>().events.size()); }

}  // namespace tidegate::fake_cuda
