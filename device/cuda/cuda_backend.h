// The backend for NVIDIA GPUs.
//
// It loads the driver at run time and works on each device's primary context. So one binary runs
// with and without a driver, and shares streams and memory with the host program's CUDA runtime:
// StreamHandle::native is a cudaStream_t. Every call leaves the calling thread's current context
// and capture mode as it found them.
//
// Opening touches no device. The first call that needs one starts its context, which is slow and
// takes device memory. Thread-safe.

#ifndef TIDEGATE_DEVICE_CUDA_CUDA_BACKEND_H_
#define TIDEGATE_DEVICE_CUDA_CUDA_BACKEND_H_

#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "tidegate/base/bytes.h"
#include "tidegate/device/backend.h"

namespace tidegate {

struct CudaOptions {
  // The unit of mapping: a power of two and a multiple of the driver's own, which is the default.
  // A larger one maps with fewer calls and gives memory back in larger pieces.
  std::optional<Bytes> granule;
  // The driver, as dlopen() takes it.
  std::string library = "libcuda.so.1";
  // Whether events are created with CU_EVENT_BLOCKING_SYNC, so that their completion can wake the
  // poller. If false, the poller predicts completion instead.
  bool blocking_events = true;
};

// kUnavailable, with the reason, if there is no driver for CUDA 12.0 or later, or no device.
absl::StatusOr<std::shared_ptr<Backend>> OpenCudaBackend(const CudaOptions& options = {});

}  // namespace tidegate

#endif  // TIDEGATE_DEVICE_CUDA_CUDA_BACKEND_H_
