// One device's primary context, and the failure that ended it if there was one. Thread-safe.

#ifndef TIDEGATE_DEVICE_CUDA_INTERNAL_CONTEXT_H_
#define TIDEGATE_DEVICE_CUDA_INTERNAL_CONTEXT_H_

#include <atomic>
#include <mutex>
#include <string>
#include <string_view>
#include <type_traits>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tidegate/base/internal/mutex.h"
#include "tidegate/base/status.h"
#include "tidegate/device/cuda/internal/driver.h"
#include "tidegate/device/cuda/internal/thread_guard.h"

namespace tidegate::internal {

class CudaContext {
 public:
  // `driver` must outlive the context. `name` starts every error message.
  CudaContext(const CudaDriver& driver, CUdevice device, std::string name);
  CudaContext(const CudaContext&) = delete;
  CudaContext& operator=(const CudaContext&) = delete;
  ~CudaContext();

  const CudaDriver& driver() const { return driver_; }
  CUdevice device() const { return device_; }
  const std::string& name() const { return name_; }
  bool started() const { return context_.load(std::memory_order_acquire) != nullptr; }

  // Returns the context, which is started on first use, or the reason why it may not be used.
  absl::StatusOr<CUcontext> Get();

  // Calls `work`, which returns a status, with the context current.
  template <typename Work>
  std::invoke_result_t<Work> Enter(Work work) {
    TG_ASSIGN_OR_RETURN(CUcontext context, Get());
    CudaThreadGuard guard(driver_);
    TG_RETURN_IF_ERROR(Check(guard.MakeCurrent(context)));
    return work();
  }

  // Like Enter(), but in the relaxed capture mode. Use it for queries and for calls that create or
  // free a resource: in the default mode those break a graph capture on any thread.
  template <typename Work>
  std::invoke_result_t<Work> EnterRelaxed(Work work) {
    return Enter([&] { return Relaxed(work); });
  }

  template <typename Pointer, typename... Arguments>
  absl::Status Call(const CudaFunction<Pointer>& function, Arguments... arguments) {
    return Check(function.name, function.call(arguments...));
  }

  // Converts a call's result to a status. If the error has destroyed the context, every later call
  // returns it too.
  absl::Status Check(const char* call, CUresult result) {
    return result == CUDA_SUCCESS ? absl::OkStatus() : Report(call, result);
  }

  // If the stream is capturing a graph, returns an error that says "cannot `action` a stream that
  // is capturing". REQUIRES: the context is current.
  absl::Status CheckNotCapturing(CUstream stream, std::string_view action);

  // Marks the device as failed for good, and returns the first failure that it had.
  absl::Status Fail(std::string_view reason);

 private:
  template <typename Work>
  std::invoke_result_t<Work> Relaxed(Work work) {
    CudaThreadGuard guard(driver_);
    TG_RETURN_IF_ERROR(Check(guard.Relax()));
    return work();
  }

  absl::Status Check(CudaThreadGuard::Result result) { return Check(result.call, result.code); }

  absl::Status Report(const char* call, CUresult result);

  const CudaDriver& driver_;
  const CUdevice device_;
  const std::string name_;

  Mutex start_mutex_;
  std::atomic<CUcontext> context_ = nullptr;  // Written once, under start_mutex_.

  std::once_flag fail_once_;
  std::string failure_;  // Written under fail_once_, and constant once failed_ is set.
  std::atomic<bool> failed_ = false;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_DEVICE_CUDA_INTERNAL_CONTEXT_H_
