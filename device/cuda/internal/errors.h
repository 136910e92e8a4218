// Turns the driver's results into statuses.

#ifndef TIDEGATE_DEVICE_CUDA_INTERNAL_ERRORS_H_
#define TIDEGATE_DEVICE_CUDA_INTERNAL_ERRORS_H_

#include <string_view>

#include "absl/status/status.h"
#include "tidegate/device/cuda/internal/driver.h"

namespace tidegate::internal {

// The code is kAborted exactly for CUDA's sticky errors, after which the context is unusable.
absl::Status CudaStatus(const CudaDriver& driver, std::string_view call, CUresult result);

// Makes a driver call that needs no context. Use CudaContext::Call() for those that do.
template <typename Pointer, typename... Arguments>
absl::Status CallCuda(const CudaDriver& driver, const CudaFunction<Pointer>& function,
                      Arguments... arguments) {
  return CudaStatus(driver, function.name, function.call(arguments...));
}

}  // namespace tidegate::internal

#endif  // TIDEGATE_DEVICE_CUDA_INTERNAL_ERRORS_H_
