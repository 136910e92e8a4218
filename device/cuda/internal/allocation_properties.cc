#include "tidegate/device/cuda/internal/allocation_properties.h"

#include <algorithm>
#include <cstddef>

#include "absl/status/status.h"
#include "tidegate/base/status.h"
#include "tidegate/device/cuda/internal/errors.h"

namespace tidegate::internal {

absl::StatusOr<std::optional<CudaAllocationProperties>> QueryCudaAllocationProperties(
    const CudaDriver& driver, CUdevice device) {
  int can_map = 0;
  TG_RETURN_IF_ERROR(CallCuda(driver, driver.DeviceGetAttribute, &can_map,
                              CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, device));
  if (can_map == 0 || !driver.has_mapping_functions) return std::nullopt;
  const auto has = [&](CUdevice_attribute attribute) {
    int value = 0;
    return driver.DeviceGetAttribute.call(&value, attribute, device) == CUDA_SUCCESS && value != 0;
  };
  const bool has_rdma = has(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED);
  const bool has_export = has(CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED);

  CudaAllocationProperties properties;
  const auto add = [&](bool rdma, bool exportable) {
    CUmemAllocationProp choice = {.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                  .location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = device}};
    if (exportable) choice.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
    if (rdma) choice.allocFlags.gpuDirectRDMACapable = 1;
    size_t granularity = 0;
    TG_RETURN_IF_ERROR(CallCuda(driver, driver.MemGetAllocationGranularity, &granularity, &choice,
                                CU_MEM_ALLOC_GRANULARITY_MINIMUM));
    properties.choices.push_back(choice);
    // Granularities are powers of two, so the largest is a multiple of the others.
    properties.granularity = std::max(properties.granularity, Bytes(granularity));
    return absl::OkStatus();
  };
  if (has_rdma && has_export) add(/*rdma=*/true, /*exportable=*/true).IgnoreError();
  if (has_export) add(/*rdma=*/false, /*exportable=*/true).IgnoreError();
  if (has_rdma) add(/*rdma=*/true, /*exportable=*/false).IgnoreError();
  TG_RETURN_IF_ERROR(add(/*rdma=*/false, /*exportable=*/false));
  return properties;
}

}  // namespace tidegate::internal
