#include "tidegate/device/cuda/internal/context.h"

#include <atomic>
#include <mutex>
#include <string>
#include <string_view>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "tidegate/base/status.h"
#include "tidegate/device/cuda/internal/driver.h"
#include "tidegate/device/cuda/internal/errors.h"

namespace tidegate::internal {

CudaContext::CudaContext(const CudaDriver& driver, CUdevice device, std::string name)
    : driver_(driver), device_(device), name_(std::move(name)) {}

CudaContext::~CudaContext() {
  if (!started() || !CheckProcessMayUseCuda().ok()) return;
  Relaxed([&] { return Call(driver_.DevicePrimaryCtxRelease, device_); }).IgnoreError();
}

absl::StatusOr<CUcontext> CudaContext::Get() {
  TG_RETURN_IF_ERROR(CheckProcessMayUseCuda());
  if (failed_.load(std::memory_order_acquire)) return absl::AbortedError(failure_);
  if (!started()) [[unlikely]] {
    const MutexLock lock(start_mutex_);
    if (!started()) {
      CUcontext context = nullptr;
      TG_RETURN_IF_ERROR(
          Relaxed([&] { return Call(driver_.DevicePrimaryCtxRetain, &context, device_); }));
      context_.store(context, std::memory_order_release);
    }
  }
  return context_.load(std::memory_order_relaxed);
}

absl::Status CudaContext::CheckNotCapturing(CUstream stream, std::string_view action) {
  CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
  TG_RETURN_IF_ERROR(Call(driver_.StreamIsCapturing, stream, &capture));
  if (capture == CU_STREAM_CAPTURE_STATUS_NONE) return absl::OkStatus();
  return absl::FailedPreconditionError(
      absl::StrCat(name_, ": cannot ", action,
                   " a stream that is capturing a graph. Do it outside the capture"));
}

absl::Status CudaContext::Fail(std::string_view reason) {
  std::call_once(fail_once_, [&] {
    failure_ = absl::StrCat(name_, " has failed: ", reason);
    failed_.store(true, std::memory_order_release);
  });
  return absl::AbortedError(failure_);
}

absl::Status CudaContext::Report(const char* call, CUresult result) {
  const absl::Status status = CudaStatus(driver_, call, result);
  return absl::IsAborted(status) ? Fail(status.message()) : WithContext(status, name_);
}

}  // namespace tidegate::internal
