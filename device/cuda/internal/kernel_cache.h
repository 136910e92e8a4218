// The kernels that are loaded into one context. Thread-safe.

#ifndef TIDEGATE_DEVICE_CUDA_INTERNAL_KERNEL_CACHE_H_
#define TIDEGATE_DEVICE_CUDA_INTERNAL_KERNEL_CACHE_H_

#include <map>
#include <mutex>
#include <utility>

#include "absl/status/statusor.h"
#include "tidegate/device/cuda/internal/context.h"
#include "tidegate/device/cuda/internal/driver.h"
#include "tidegate/device/kernel.h"

namespace tidegate::internal {

class CudaKernelCache {
 public:
  // `context` must outlive it.
  explicit CudaKernelCache(CudaContext& context) : context_(context) {}
  CudaKernelCache(const CudaKernelCache&) = delete;
  CudaKernelCache& operator=(const CudaKernelCache&) = delete;
  ~CudaKernelCache();

  // Loads the kernel on first use. One that is loaded never waits for another's load.
  absl::StatusOr<CUfunction> Get(const Kernel& kernel);

 private:
  CUfunction Find(const Kernel& kernel);
  absl::StatusOr<CUfunction> Load(const Kernel& kernel);

  CudaContext& context_;

  std::mutex load_mutex_;                    // Taken before mutex_.
  std::map<const void*, CUmodule> modules_;  // By image. Guarded by load_mutex_.

  std::mutex mutex_;
  // By image and name, both of which have static lifetime. Guarded by mutex_.
  std::map<std::pair<const void*, const void*>, CUfunction> functions_;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_DEVICE_CUDA_INTERNAL_KERNEL_CACHE_H_
