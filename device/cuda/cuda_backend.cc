#include "tidegate/device/cuda/cuda_backend.h"

#include <memory>

#include "absl/status/statusor.h"
#include "tidegate/base/status.h"
#include "tidegate/device/backend.h"
#include "tidegate/device/cuda/internal/backend.h"
#include "tidegate/device/cuda/internal/driver.h"

namespace tidegate {

absl::StatusOr<std::shared_ptr<Backend>> OpenCudaBackend(const CudaOptions& options) {
  TG_ASSIGN_OR_RETURN(const internal::CudaDriver driver, internal::LoadCudaDriver(options.library));
  auto backend = std::make_shared<internal::CudaBackend>(driver, options.blocking_events);
  TG_RETURN_IF_ERROR(backend->FindDevices(options.granule));
  return backend;
}

}  // namespace tidegate
