// CudaBackend's streams and events.

#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_format.h"
#include "tidegate/base/status.h"
#include "tidegate/device/cuda/internal/backend.h"

namespace tidegate::internal {
namespace {

bool IsDefaultStream(CUstream stream) {
  return stream == nullptr || stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD;
}

// Calls `work` in the context, unless the stream is capturing a graph. Asking for its id or making
// it wait on outside work would break the capture, and an event recorded on it cannot be queried.
template <typename Work>
absl::Status UnlessCapturing(CudaContext& context, StreamHandle stream, std::string_view action,
                             Work work) {
  return context.Enter([&] {
    TG_RETURN_IF_ERROR(context.CheckNotCapturing(Native(stream), action));
    return work();
  });
}

}  // namespace

absl::StatusOr<StreamHandle> CudaBackend::CreateStream(int device, std::string_view /*name*/) {
  CUstream stream = nullptr;
  // Non-blocking, so that the host program's use of the legacy stream never holds up ours.
  TG_RETURN_IF_ERROR(CallRelaxed(device, driver_.StreamCreate, &stream, CU_STREAM_NON_BLOCKING));
  return StreamHandle{.native = stream, .device = device};
}

absl::Status CudaBackend::DestroyStream(StreamHandle stream) {
  if (IsDefaultStream(Native(stream))) {
    return absl::InvalidArgumentError("CUDA's default streams cannot be destroyed");
  }
  TG_ASSIGN_OR_RETURN(CudaContext* const context, FindContext(stream.device));
  return context->EnterRelaxed([&] {
    TG_RETURN_IF_ERROR(context->CheckNotCapturing(Native(stream), "destroy"));
    return context->Call(driver_.StreamDestroy, Native(stream));
  });
}

absl::StatusOr<StreamInfo> CudaBackend::DescribeStream(StreamHandle stream) {
  TG_ASSIGN_OR_RETURN(CudaContext* const context, FindContext(stream.device));
  TG_ASSIGN_OR_RETURN(CUcontext primary, context->Get());
  unsigned long long id = 0;  // NOLINT(google-runtime-int): the driver's type.
  TG_RETURN_IF_ERROR(UnlessCapturing(*context, stream, "identify", [&] {
    CUcontext owner = nullptr;
    TG_RETURN_IF_ERROR(context->Call(driver_.StreamGetCtx, Native(stream), &owner));
    if (owner != primary) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "stream %p is not in the primary context of %s. Name the device that it was created on",
          stream.native, context->name()));
    }
    return context->Call(driver_.StreamGetId, Native(stream), &id);
  }));
  return StreamInfo{.id = id, .thread_relative = IsDefaultStream(Native(stream))};
}

absl::StatusOr<EventHandle> CudaBackend::CreateEvent(int device) {
  CUevent event = nullptr;
  TG_RETURN_IF_ERROR(CallRelaxed(device, driver_.EventCreate, &event, CU_EVENT_DISABLE_TIMING));
  return EventHandle{.native = event, .device = device};
}

absl::Status CudaBackend::DestroyEvent(EventHandle event) {
  return CallRelaxed(event.device, driver_.EventDestroy, Native(event));
}

absl::Status CudaBackend::RecordEvent(EventHandle event, StreamHandle stream) {
  if (event.device != stream.device) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "an event of cuda:%d cannot be recorded on a stream of cuda:%d. Create it on that device",
        event.device, stream.device));
  }
  TG_ASSIGN_OR_RETURN(CudaContext* const context, FindContext(stream.device));
  return UnlessCapturing(*context, stream, "record an event on", [&] {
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
  TG_ASSIGN_OR_RETURN(CudaContext* const context, FindContext(stream.device));
  return UnlessCapturing(*context, stream, "add a wait to", [&] {
    return context->Call(driver_.StreamWaitEvent, Native(stream), Native(event),
                         CU_EVENT_WAIT_DEFAULT);
  });
}

absl::Status CudaBackend::Link(StreamHandle from, EventHandle via, StreamHandle to) {
  CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
  TG_RETURN_IF_ERROR(Call(from.device, driver_.StreamIsCapturing, Native(from), &capture));
  // This also keeps a capturing `to` from waiting on a stream that has not joined yet.
  if (capture == CU_STREAM_CAPTURE_STATUS_NONE) return Backend::Link(from, via, to);
  if (via.device != from.device) {
    return absl::InvalidArgumentError("the event must be on the device of the stream it follows");
  }
  if (Native(to) == nullptr || Native(to) == CU_STREAM_LEGACY) {
    return absl::FailedPreconditionError(
        "CUDA's legacy stream cannot join the capture of a graph. Use another stream");
  }
  TG_RETURN_IF_ERROR(Call(from.device, driver_.EventRecord, Native(via), Native(from)));
  return Call(to.device, driver_.StreamWaitEvent, Native(to), Native(via), CU_EVENT_WAIT_DEFAULT);
}

}  // namespace tidegate::internal
