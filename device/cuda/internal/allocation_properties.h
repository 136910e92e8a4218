// The properties with which a device's physical memory is created.
//
// Network cards can reach mapped memory (GPUDirect RDMA), and other processes can import it, only
// if that was asked for at its creation. Both are asked for where the device's attributes offer
// them. Some drivers offer what they then refuse, so each lesser combination is kept as a fallback.

#ifndef TIDEGATE_DEVICE_CUDA_INTERNAL_ALLOCATION_PROPERTIES_H_
#define TIDEGATE_DEVICE_CUDA_INTERNAL_ALLOCATION_PROPERTIES_H_

#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "tidegate/base/bytes.h"
#include "tidegate/device/cuda/internal/driver.h"

namespace tidegate::internal {

struct CudaAllocationProperties {
  // The most capable first. The last is plain memory.
  std::vector<CUmemAllocationProp> choices;
  // The smallest unit of mapping that suits every choice.
  Bytes granularity;
};

// Returns nothing if the device cannot map. It starts no context.
absl::StatusOr<std::optional<CudaAllocationProperties>> QueryCudaAllocationProperties(
    const CudaDriver& driver, CUdevice device);

}  // namespace tidegate::internal

#endif  // TIDEGATE_DEVICE_CUDA_INTERNAL_ALLOCATION_PROPERTIES_H_
