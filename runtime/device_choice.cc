#include "tidegate/runtime/device_choice.h"

#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "tidegate/base/status.h"
#include "tidegate/device/cuda/cuda_backend.h"
#include "tidegate/device/host/host_backend.h"
#include "tidegate/runtime/internal/environment.h"

namespace tidegate {
namespace {

absl::StatusOr<DeviceChoice> ChooseHost(std::optional<Bytes> granule, std::string note) {
  HostOptions options;
  options.granule = granule.value_or(options.granule);
  TG_ASSIGN_OR_RETURN(auto backend, OpenHostBackend(options));
  return DeviceChoice{std::move(backend), 0, std::move(note)};
}

absl::StatusOr<DeviceChoice> ChooseCuda(int device, std::optional<Bytes> granule) {
  CudaOptions options{.granule = granule};
  TG_ASSIGN_OR_RETURN(
      options.blocking_events,
      internal::EnvironmentSwitch("TIDEGATE_CUDA_WAKE_UPS", options.blocking_events));
  TG_ASSIGN_OR_RETURN(auto backend, OpenCudaBackend(options));
  if (device >= backend->device_count()) {
    return absl::InvalidArgumentError(absl::StrCat(
        "there is no cuda:", device, ": the last is cuda:", backend->device_count() - 1));
  }
  return DeviceChoice{std::move(backend), device};
}

}  // namespace

absl::StatusOr<DeviceChoice> ChooseDevice(std::string_view name, std::optional<Bytes> granule) {
  const std::string lower = absl::AsciiStrToLower(name);
  if (lower == "host") return ChooseHost(granule, "");
  if (lower == "auto") {
    absl::StatusOr<DeviceChoice> cuda = ChooseCuda(0, granule);
    if (!absl::IsUnavailable(cuda.status())) return cuda;
    return ChooseHost(granule, std::string(cuda.status().message()));
  }
  std::string_view number = lower;
  int device = 0;
  if (lower == "cuda" ||
      (absl::ConsumePrefix(&number, "cuda:") && absl::SimpleAtoi(number, &device) && device >= 0)) {
    return ChooseCuda(device, granule);
  }
  return absl::InvalidArgumentError(
      absl::StrCat("\"", name, "\" is not a device. Use auto, host or cuda:N."));
}

}  // namespace tidegate
