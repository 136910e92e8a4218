#include "tidegate/device/cuda/internal/backend.h"

#include <array>
#include <bit>
#include <cstddef>
#include <optional>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "tidegate/base/bytes.h"
#include "tidegate/base/status.h"
#include "tidegate/device/cuda/internal/allocation_properties.h"
#include "tidegate/device/cuda/internal/errors.h"

namespace tidegate::internal {
namespace {

// The granule of a device that cannot map memory. There it only sets the size of the pool's
// segments.
constexpr Bytes kPlainGranule = 2_MiB;
constexpr Bytes kSmallestGranule = 256_B;

absl::StatusOr<DeviceInfo> Describe(const CudaDriver& driver, int ordinal, CUdevice device,
                                    std::optional<Bytes> granule,
                                    std::optional<Bytes> granularity) {
  std::array<char, 256> description{};
  size_t memory = 0;
  TG_RETURN_IF_ERROR(CallCuda(driver, driver.DeviceGetName, description.data(),
                              static_cast<int>(description.size() - 1), device));
  TG_RETURN_IF_ERROR(CallCuda(driver, driver.DeviceTotalMem, &memory, device));
  DeviceInfo info{.name = absl::StrCat("cuda:", ordinal),
                  .description = description.data(),
                  .memory = Bytes(memory),
                  .granule = granule.value_or(granularity.value_or(kPlainGranule)),
                  .can_map = granularity.has_value(),
                  .has_extents = granularity.has_value()};
  const Bytes unit = granularity.value_or(kSmallestGranule);
  if (!std::has_single_bit(info.granule.count()) || info.granule % unit != 0_B) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "%s cannot have a granule of %d bytes. Choose a power of two that is at least %v",
        info.name, info.granule.count(), unit));
  }
  return info;
}

}  // namespace

CudaBackend::Device::Device(const CudaDriver& driver, CUdevice device, DeviceInfo description)
    : info(std::move(description)),
      context(driver, device, info.name),
      kernels(context),
      waker(context) {}

absl::Status CudaBackend::FindDevices(std::optional<Bytes> granule) {
  for (int ordinal = 0; ordinal < device_count(); ++ordinal) {
    CUdevice device = 0;
    TG_RETURN_IF_ERROR(CallCuda(driver_, driver_.DeviceGet, &device, ordinal));
    TG_ASSIGN_OR_RETURN(const auto properties, QueryCudaAllocationProperties(driver_, device));
    std::optional<Bytes> granularity;
    if (properties) granularity = properties->granularity;
    TG_ASSIGN_OR_RETURN(DeviceInfo info, Describe(driver_, ordinal, device, granule, granularity));
    Device& added = devices_.emplace_back(driver_, device, std::move(info));
    if (properties)
      added.address_space.emplace(added.context, added.info.granule, properties->choices);
  }
  return absl::OkStatus();
}

absl::StatusOr<DeviceInfo> CudaBackend::DescribeDevice(int device) {
  TG_ASSIGN_OR_RETURN(const Device* const found, FindDevice(device));
  return found->info;
}

absl::Status CudaBackend::Batch(int device, absl::FunctionRef<absl::Status()> calls) {
  std::optional<absl::Status> result;
  if (const absl::StatusOr<CudaContext*> context = FindContext(device); context.ok())
    (*context)->Enter([&] { return result.emplace(calls()); }).IgnoreError();
  // If the context cannot be entered, the calls still run, and each one reports that error itself.
  return result ? *std::move(result) : calls();
}

absl::StatusOr<CudaBackend::Device*> CudaBackend::FindDevice(int device) {
  if (device < 0 || device >= device_count()) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "there is no device cuda:%d; the last is cuda:%d", device, device_count() - 1));
  }
  return &devices_[device];
}

absl::StatusOr<CudaContext*> CudaBackend::FindContext(int device) {
  TG_ASSIGN_OR_RETURN(Device* const found, FindDevice(device));
  return &found->context;
}

}  // namespace tidegate::internal
