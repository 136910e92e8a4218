// CudaBackend's streams and events.

#include <string_view>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_format.h"
#include "tidegate/base/status.h"
#include "tidegate/device/cuda/internal/backend.h"
#include "tidegate/device/internal/event_checks.h"

namespace tidegate::internal {
namespace {

bool IsLegacy(StreamHandle stream) {
  return Native(stream) == nullptr || Native(stream) == CU_STREAM_LEGACY;
}

bool IsPerThread(StreamHandle stream) { return Native(stream) == CU_STREAM_PER_THREAD; }

}  // namespace

absl::StatusOr<StreamHandle> CudaBackend::CreateStream(int device, std::string_view /*name*/) {
  CUstream stream = nullptr;
  // The stream is non-blocking, so that the program's work on the legacy stream never holds it up.
  TG_RETURN_IF_ERROR(CallRelaxed(device, driver_.StreamCreate, &stream, CU_STREAM_NON_BLOCKING));
  return StreamHandle{.native = stream, .device = device};
}

absl::Status CudaBackend::DestroyStream(StreamHandle stream) {
  if (IsLegacy(stream) || IsPerThread(stream)) {
    return absl::InvalidArgumentError("CUDA's default streams cannot be destroyed");
  }
  TG_ASSIGN_OR_RETURN(CudaContext* const context, FindContext(stream.device));
  return context->EnterRelaxed([&] {
    TG_RETURN_IF_ERROR(context->CheckNotCapturing(Native(stream), "destroy"));
    return context->Call(driver_.StreamDestroy, Native(stream));
  });
}

absl::StatusOr<StreamInfo> CudaBackend::DescribeStream(StreamHandle stream) {
  TG_ASSIGN_OR_RETURN(Device* const device, FindDevice(stream.device));
  CudaContext& context = device->context;
  TG_ASSIGN_OR_RETURN(CUcontext primary, context.Get());
  // NOLINTNEXTLINE(google-runtime-int): the driver's type.
  unsigned long long id = IsLegacy(stream) ? device->legacy_stream_id.load() : 0;
  TG_RETURN_IF_ERROR(context.Enter([&] {
    // Asking a capturing stream for its id would break the capture.
    TG_RETURN_IF_ERROR(context.CheckNotCapturing(Native(stream), "identify"));
    if (id != 0) return absl::OkStatus();
    CUcontext owner = nullptr;
    TG_RETURN_IF_ERROR(context.Call(driver_.StreamGetCtx, Native(stream), &owner));
    if (owner != primary) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "stream %p is not in the primary context of %s. Name the device that it was created on",
          stream.native, context.name()));
    }
    return context.Call(driver_.StreamGetId, Native(stream), &id);
  }));
  if (IsLegacy(stream)) device->legacy_stream_id = id;
  return StreamInfo{
      .id = id, .thread_relative = IsPerThread(stream), .device_default = IsLegacy(stream)};
}

absl::StatusOr<EventHandle> CudaBackend::CreateEvent(int device) {
  CUevent event = nullptr;
  const unsigned int flags =
      CU_EVENT_DISABLE_TIMING | (blocking_events_ ? CU_EVENT_BLOCKING_SYNC : CU_EVENT_DEFAULT);
  TG_RETURN_IF_ERROR(CallRelaxed(device, driver_.EventCreate, &event, flags));
  return EventHandle{.native = event, .device = device};
}

absl::StatusOr<EventHandle> CudaBackend::CreateTimedEvent(int device) {
  CUevent event = nullptr;
  TG_RETURN_IF_ERROR(CallRelaxed(device, driver_.EventCreate, &event, CU_EVENT_DEFAULT));
  return EventHandle{.native = event, .device = device};
}

absl::StatusOr<absl::Duration> CudaBackend::ElapsedTime(EventHandle from, EventHandle to) {
  TG_RETURN_IF_ERROR(CheckSameClock(from, to));
  float milliseconds = 0;
  // The call asks whether the events are complete, so like a query it could break a graph capture.
  TG_RETURN_IF_ERROR(
      CallRelaxed(from.device, driver_.EventElapsedTime, &milliseconds, Native(from), Native(to)));
  return absl::Milliseconds(static_cast<double>(milliseconds));
}

absl::Status CudaBackend::DestroyEvent(EventHandle event) {
  TG_ASSIGN_OR_RETURN(Device* const device, FindDevice(event.device));
  if (device->waker.DeferDestruction(Native(event))) return absl::OkStatus();
  return CallRelaxed(event.device, driver_.EventDestroy, Native(event));
}

absl::Status CudaBackend::RecordEvent(EventHandle event, StreamHandle stream) {
  if (event.device != stream.device) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "an event of cuda:%d cannot be recorded on a stream of cuda:%d. Create it on that device",
        event.device, stream.device));
  }
  TG_ASSIGN_OR_RETURN(CudaContext* const context, FindContext(stream.device));
  return context->Enter([&] {
    // During a capture the driver would accept the record, but the event could never be queried.
    // The legacy stream cannot capture, so it needs no check.
    if (!IsLegacy(stream))
      TG_RETURN_IF_ERROR(context->CheckNotCapturing(Native(stream), "record an event on"));
    return context->Call(driver_.EventRecord, Native(event), Native(stream));
  });
}

absl::StatusOr<bool> CudaBackend::QueryEvent(EventHandle event) {
  TG_ASSIGN_OR_RETURN(CudaContext* const context, FindContext(event.device));
  return context->EnterRelaxed([&]() -> absl::StatusOr<bool> {
    const CUresult result = driver_.EventQuery.call(Native(event));
    if (result == CUDA_ERROR_NOT_READY) return false;
    TG_RETURN_IF_ERROR(context->Check(driver_.EventQuery.name, result));
    return true;
  });
}

absl::Status CudaBackend::WaitEvent(StreamHandle stream, EventHandle event) {
  // Nothing can be ordered after a failed device's work.
  TG_ASSIGN_OR_RETURN(CudaContext* const source, FindContext(event.device));
  TG_RETURN_IF_ERROR(source->Get().status());
  // The driver itself refuses to make a capturing stream wait for outside work.
  return Call(stream.device, driver_.StreamWaitEvent, Native(stream), Native(event),
              CU_EVENT_WAIT_DEFAULT);
}

absl::Status CudaBackend::Link(StreamHandle from, EventHandle via, StreamHandle to) {
  CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
  TG_RETURN_IF_ERROR(Call(from.device, driver_.StreamIsCapturing, Native(from), &capture));
  if (capture == CU_STREAM_CAPTURE_STATUS_NONE) {
    // `from` is not capturing. If `to` is, waiting for work outside its capture would break that.
    TG_ASSIGN_OR_RETURN(CudaContext* const context, FindContext(to.device));
    TG_RETURN_IF_ERROR(
        context->Enter([&] { return context->CheckNotCapturing(Native(to), "add a wait to"); }));
    return Backend::Link(from, via, to);
  }
  if (via.device != from.device) {
    return absl::InvalidArgumentError("the event must be on the device of the stream it follows");
  }
  if (IsLegacy(to)) {
    return absl::FailedPreconditionError(
        "CUDA's legacy stream cannot join the capture of a graph. Use another stream");
  }
  TG_RETURN_IF_ERROR(Call(from.device, driver_.EventRecord, Native(via), Native(from)));
  return Call(to.device, driver_.StreamWaitEvent, Native(to), Native(via), CU_EVENT_WAIT_DEFAULT);
}

bool CudaBackend::WakeOnCompletion(EventHandle event, absl::AnyInvocable<void() &&> wake) {
  const absl::StatusOr<Device*> device = FindDevice(event.device);
  return blocking_events_ && device.ok() && (*device)->waker.Add(Native(event), std::move(wake));
}

}  // namespace tidegate::internal
