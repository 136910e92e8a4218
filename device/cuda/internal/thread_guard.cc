#include "tidegate/device/cuda/internal/thread_guard.h"

#include <utility>

namespace tidegate::internal {
namespace {

constinit thread_local CudaThreadGuard* innermost = nullptr;

}  // namespace

CudaThreadGuard::CudaThreadGuard(const CudaDriver& driver)
    : driver_(driver), enclosing_(std::exchange(innermost, this)) {
  if (enclosing_ == nullptr || &enclosing_->driver_ != &driver) return;
  outermost_ = enclosing_->outermost_;
  current_ = enclosing_->current_;
}

CudaThreadGuard::~CudaThreadGuard() {
  if (earlier_mode_ != CU_STREAM_CAPTURE_MODE_RELAXED)
    driver_.ThreadExchangeStreamCaptureMode.call(&earlier_mode_);
  if (pushed_) driver_.CtxPopCurrent.call(&current_);
  innermost = enclosing_;
}

CudaThreadGuard::Result CudaThreadGuard::MakeCurrent(CUcontext context) {
  if (current_ == nullptr) {
    const CUresult asked = driver_.CtxGetCurrent.call(&current_);
    if (asked != CUDA_SUCCESS) return {driver_.CtxGetCurrent.name, asked};
  }
  if (current_ == context) return {};
  const CUresult pushed = driver_.CtxPushCurrent.call(context);
  if (pushed != CUDA_SUCCESS) return {driver_.CtxPushCurrent.name, pushed};
  pushed_ = true;
  current_ = context;
  return {};
}

CudaThreadGuard::Result CudaThreadGuard::Relax() {
  if (outermost_->relaxed_) return {};
  const CUresult result = driver_.ThreadExchangeStreamCaptureMode.call(&outermost_->earlier_mode_);
  outermost_->relaxed_ = result == CUDA_SUCCESS;
  return {driver_.ThreadExchangeStreamCaptureMode.name, result};
}

}  // namespace tidegate::internal
