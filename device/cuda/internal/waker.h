// Turns the completion of one device's events into wake-ups. Thread-safe.
//
// A thread named tidegate-waker sleeps in cuEventSynchronize() for each event, so one stuck stream
// delays no other's wake-up. Nothing is queued on the device: a host function would hold up its
// stream, and a wait on a private stream can hold up any stream that shares its hardware queue.
//
// The threads start on demand. They cannot be interrupted, so they share ownership of all that they
// use, with a reference of their own to the context, and may outlive the waker.

#ifndef TIDEGATE_DEVICE_CUDA_INTERNAL_WAKER_H_
#define TIDEGATE_DEVICE_CUDA_INTERNAL_WAKER_H_

#include <memory>

#include "absl/functional/any_invocable.h"
#include "tidegate/base/internal/process.h"
#include "tidegate/device/cuda/internal/context.h"
#include "tidegate/device/cuda/internal/driver.h"

namespace tidegate::internal {

class CudaWaker final : private ProcessWatcher {
 public:
  explicit CudaWaker(const CudaContext& context);
  CudaWaker(const CudaWaker&) = delete;
  CudaWaker& operator=(const CudaWaker&) = delete;
  ~CudaWaker();

  // Calls `wake` once the event is complete or the wait for it has failed. Returns false if no
  // thread is free to wait. The thread spins unless the event is a blocking one.
  bool Add(CUevent event, absl::AnyInvocable<void() &&> wake);

  // Returns true if a thread still uses the event. That thread then destroys it.
  bool DeferDestruction(CUevent event);

 private:
  class Threads;

  void OnExpiry() override {}
  void OnExit() override;

  const ProcessStamp process_;
  std::shared_ptr<Threads> threads_;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_DEVICE_CUDA_INTERNAL_WAKER_H_
