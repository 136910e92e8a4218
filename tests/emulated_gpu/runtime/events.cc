// The runtime's events. They are the driver's, and can also be shared between processes.

#include <sys/mman.h>

#include <atomic>
#include <chrono>
#include <map>
#include <memory>
#include <optional>
#include <thread>

#include "tidegate/tests/emulated_gpu/runtime/entry.h"
#include "tidegate/tests/emulated_gpu/runtime/shared_file.h"
#include "tidegate/tests/fake_cuda/capture.h"
#include "tidegate/tests/fake_cuda/streams.h"

namespace tidegate::emulated_gpu {
namespace {

using fake_cuda::Position;

// What all processes know of a shared event: how many records were submitted, and the number of
// the latest that is complete.
struct Progress {
  std::atomic<uint64_t> recorded;
  std::atomic<uint64_t> completed;
};

struct Event {
  // Null unless the event is shared.
  std::shared_ptr<Progress> progress;
  SharedRange range;
};

struct Events {
  std::map<cudaEvent_t, Event> events;
  // In the shared file. A page is never reused, since another process may still hold its event.
  uint64_t next_offset = 0;
};

// An event that the driver created is not shared.
Event& Find(cudaEvent_t handle) { return Shared<Events>().events[handle]; }

cudaError_t Create(cudaEvent_t* handle, Event event,
                   CUevent_flags flags = CU_EVENT_DISABLE_TIMING) {
  if (event.range.size != 0) {
    void* page = MapShared(event.range, nullptr);
    if (page == nullptr) return cudaErrorMapBufferObjectFailed;
    event.progress = {static_cast<Progress*>(page),
                      [size = event.range.size](Progress* start) { munmap(start, size); }};
  }
  const CUresult result = EMULATED_DRIVER(EventCreate, 2000)(handle, flags);
  Find(*handle) = std::move(event);
  return ToError(result);
}

// Work that ends once the shared event's last record, as of now, is complete.
std::function<void()> WaitForRecord(const std::shared_ptr<Progress>& progress) {
  return [progress, record = progress->recorded.load()] {
    while (progress->completed < record)
      std::this_thread::sleep_for(std::chrono::microseconds(100));
  };
}

cudaError_t Record(cudaEvent_t handle, cudaStream_t stream) {
  const DeviceScope scope(stream);
  if (fake_cuda::DeviceOf(handle) != fake_cuda::CurrentDevice())
    return cudaErrorInvalidResourceHandle;
  const CUresult result = EMULATED_DRIVER(EventRecord, 2000)(handle, stream);
  Event& event = Find(handle);
  if (result != CUDA_SUCCESS || !fake_cuda::RecordedPosition(handle)) return ToError(result);
  if (event.progress == nullptr) return cudaSuccess;
  fake_cuda::Enqueue(
      stream, {.work = [progress = event.progress, record = ++event.progress->recorded] {
        uint64_t seen = progress->completed;
        while (seen < record && !progress->completed.compare_exchange_weak(seen, record)) {
        }
      }});
  // Another process may be waiting, which this one cannot see.
  fake_cuda::Demand(fake_cuda::End(stream));
  // Again, so that the event is complete only after that work.
  return ToError(EMULATED_DRIVER(EventRecord, 2000)(handle, stream));
}

cudaError_t Query(cudaEvent_t handle) {
  const std::optional<Position> position = fake_cuda::RecordedPosition(handle);
  if (!position) return cudaErrorCapturedEvent;
  const std::shared_ptr<Progress>& progress = Find(handle).progress;
  if (progress != nullptr && progress->completed < progress->recorded) return cudaErrorNotReady;
  const DeviceScope scope(fake_cuda::DeviceOf(handle));
  return fake_cuda::Query(*position) ? DeviceFailure() : cudaErrorNotReady;
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): the toolkit's are camelCase.
extern "C" {

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned int flags) {
  return Enter(__func__, Needs::kContext, [&] {
    const bool timed = (flags & cudaEventDisableTiming) == 0;
    if ((flags & cudaEventInterprocess) == 0)
      return Create(event, {}, timed ? CU_EVENT_DEFAULT : CU_EVENT_DISABLE_TIMING);
    if (timed) return cudaErrorInvalidValue;
    const SharedRange range = OwnRange(Shared<Events>().next_offset, sizeof(Progress));
    Shared<Events>().next_offset += range.size;
    return Create(event, {.range = range});
  });
}

cudaError_t cudaEventCreate(cudaEvent_t* event) {
  return cudaEventCreateWithFlags(event, cudaEventDefault);
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  return Enter(__func__, Needs::kInit, [&] {
    const DeviceScope scope(fake_cuda::DeviceOf(event));
    Shared<Events>().events.erase(event);
    return EMULATED_DRIVER(EventDestroy, 4000)(event);
  });
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return Enter(__func__, Needs::kContext, [&] { return Record(event, stream); });
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned int flags) {
  return flags == cudaEventRecordDefault ? cudaEventRecord(event, stream)
                                         : Unsupported("an external event in a graph");
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned int flags) {
  return Enter(__func__, Needs::kContext, [&] {
    if (flags != cudaEventWaitDefault) return Unsupported("an external event in a graph");
    const DeviceScope scope(stream);
    const CUresult result = EMULATED_DRIVER(StreamWaitEvent, 3020)(stream, event, flags);
    if (result != CUDA_SUCCESS || Find(event).progress == nullptr) return ToError(result);
    return ToError(fake_cuda::Enqueue(stream, {.work = WaitForRecord(Find(event).progress)}));
  });
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  return Enter(__func__, Needs::kRelaxed, [&] { return Query(event); });
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  std::function<void()> wait_for_other_process;
  const cudaError_t error = Enter(__func__, Needs::kRelaxed, [&] {
    const std::optional<Position> position = fake_cuda::RecordedPosition(event);
    if (!position) return cudaErrorCapturedEvent;
    if (Find(event).progress != nullptr)
      wait_for_other_process = WaitForRecord(Find(event).progress);
    const DeviceScope scope(fake_cuda::DeviceOf(event));
    fake_cuda::Synchronize(*position);
    return DeviceFailure();
  });
  if (error == cudaSuccess && wait_for_other_process) wait_for_other_process();
  return error;
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  return Enter(__func__, Needs::kRelaxed, [&] {
    const DeviceScope scope(fake_cuda::DeviceOf(start));
    if (const cudaError_t failure = DeviceFailure(); failure != cudaSuccess) return failure;
    return ToError(EMULATED_DRIVER(EventElapsedTime, 2000)(milliseconds, start, end));
  });
}

cudaError_t cudaIpcGetEventHandle(cudaIpcEventHandle_t* handle, cudaEvent_t event) {
  return Enter(__func__, Needs::kContext, [&] {
    if (Find(event).progress == nullptr) return cudaErrorInvalidResourceHandle;
    *handle = ToIpcHandle<cudaIpcEventHandle_t>(Find(event).range);
    return cudaSuccess;
  });
}

cudaError_t cudaIpcOpenEventHandle(cudaEvent_t* event, cudaIpcEventHandle_t handle) {
  return Enter(__func__, Needs::kContext, [&] {
    const SharedRange range = FromIpcHandle(handle);
    if (range.size == 0) return cudaErrorInvalidValue;
    return IsOwn(range) ? cudaErrorDeviceUninitialized : Create(event, {.range = range});
  });
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

}  // namespace tidegate::emulated_gpu
