// The kernels that are loaded into one context. Thread-safe.

#ifndef TIDEGATE_DEVICE_CUDA_INTERNAL_KERNEL_CACHE_H_
#define TIDEGATE_DEVICE_CUDA_INTERNAL_KERNEL_CACHE_H_

#include <map>
#include <utility>

#include "absl/status/statusor.h"
#include "tidegate/base/internal/mutex.h"
#include "tidegate/device/cuda/internal/context.h"
#include "tidegate/device/cuda/internal/driver.h"
#include "tidegate/device/kernel.h"

namespace tidegate::internal {

class CudaKernelCache {
 public:
  // `context` must outlive the cache.
  explicit CudaKernelCache(CudaContext& context) : context_(context) {}
  CudaKernelCache(const CudaKernelCache&) = delete;
  CudaKernelCache& operator=(const CudaKernelCache&) = delete;
  ~CudaKernelCache();

  // Loads the kernel on first use. Getting a kernel that is loaded never waits for another's load.
  absl::StatusOr<CUfunction> Get(const Kernel& kernel);

 private:
  CUfunction Find(const Kernel& kernel);
  absl::StatusOr<CUfunction> Load(const Kernel& kernel);

  CudaContext& context_;

  // Held while the driver loads a module, which is slow. It is taken before mutex_.
  Mutex load_mutex_;
  // Keyed by the address of the kernel's image.
  std::map<const void*, CUmodule> modules_ ABSL_GUARDED_BY(load_mutex_);

  Mutex mutex_;
  // Keyed by the addresses of the kernel's image and name, which both have static lifetime.
  std::map<std::pair<const void*, const void*>, CUfunction> functions_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_DEVICE_CUDA_INTERNAL_KERNEL_CACHE_H_
