// Sets the calling thread up for driver calls, and leaves it as it was found.
//
// Guards nest, and an inner one does only what the outer ones have not done. So a batch of calls
// asks for the current context once, and switches the capture mode at most once. A context or a
// mode that is right already is left alone.

#ifndef TIDEGATE_DEVICE_CUDA_INTERNAL_THREAD_GUARD_H_
#define TIDEGATE_DEVICE_CUDA_INTERNAL_THREAD_GUARD_H_

#include "tidegate/device/cuda/internal/driver.h"

namespace tidegate::internal {

class CudaThreadGuard {
 public:
  // The result of the one call that failed, or success.
  struct Result {
    const char* call = nullptr;
    CUresult code = CUDA_SUCCESS;
  };

  explicit CudaThreadGuard(const CudaDriver& driver);
  CudaThreadGuard(const CudaThreadGuard&) = delete;
  CudaThreadGuard& operator=(const CudaThreadGuard&) = delete;
  ~CudaThreadGuard();

  // Makes `context` current until this guard ends. Call it at most once for each guard.
  Result MakeCurrent(CUcontext context);
  // Switches to the relaxed capture mode, until the outermost guard ends.
  Result Relax();

 private:
  const CudaDriver& driver_;
  // The thread's innermost guard before this one, which may be for another driver.
  CudaThreadGuard* const enclosing_;
  // The outermost of this driver's guards, which owns the capture mode. It may be this one.
  CudaThreadGuard* outermost_ = this;
  // The thread's current context. Null until this guard or an outer one has asked the driver for
  // it.
  CUcontext current_ = nullptr;
  bool pushed_ = false;
  bool relaxed_ = false;
  CUstreamCaptureMode earlier_mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_DEVICE_CUDA_INTERNAL_THREAD_GUARD_H_
