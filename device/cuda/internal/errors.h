// Turns the driver's results into statuses.

#ifndef TIDEGATE_DEVICE_CUDA_INTERNAL_ERRORS_H_
#define TIDEGATE_DEVICE_CUDA_INTERNAL_ERRORS_H_

#include <string_view>

#include "absl/status/status.h"
#include "tidegate/device/cuda/internal/driver.h"

namespace tidegate::internal {

// kAborted is for the errors after which a context is lost, and for no others.
absl::Status CudaStatus(const CudaDriver& driver, std::string_view call, CUresult result);

// For calls that need no context. CudaContext::Call() is for the others.
template <typename Pointer, typename... Arguments>
absl::Status CallCuda(const CudaDriver& driver, const CudaFunction<Pointer>& function,
                      Arguments... arguments) {
  return CudaStatus(driver, function.name, function.call(arguments...));
}

}  // namespace tidegate::internal

#endif  // TIDEGATE_DEVICE_CUDA_INTERNAL_ERRORS_H_
