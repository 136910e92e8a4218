#include "tidegate/device/cuda/internal/driver.h"

#include <dlfcn.h>

#include <atomic>
#include <mutex>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "tidegate/base/internal/process.h"
#include "tidegate/base/status.h"
#include "tidegate/device/cuda/internal/errors.h"

namespace tidegate::internal {
namespace {

// The process that started the driver, or null. A forked child of that process cannot use CUDA,
// even through a new backend.
std::atomic<const ProcessStamp*> driver_process = nullptr;

void NoteDriverStarted() {
  static std::once_flag once;
  std::call_once(once, [] {
    static const ProcessStamp kProcess;
    ExpireBeforeEarlierExitHandlers();
    driver_process.store(&kProcess, std::memory_order_release);
  });
}

template <typename Pointer>
absl::Status Resolve(const CudaDriver& driver, PFN_cuGetProcAddress_v12000 lookup, int version,
                     CudaFunction<Pointer>& function) {
  void* address = nullptr;
  const CUresult result =
      lookup(function.name, &address, version, CU_GET_PROC_ADDRESS_LEGACY_STREAM, nullptr);
  TG_RETURN_IF_ERROR(CudaStatus(driver, "cuGetProcAddress", result));
  if (address == nullptr) return absl::NotFoundError(absl::StrCat("it lacks ", function.name));
  function.call = reinterpret_cast<Pointer>(address);
  return absl::OkStatus();
}

absl::Status ResolveAll(PFN_cuGetProcAddress_v12000 lookup, CudaDriver& driver) {
  absl::Status required;
  absl::Status mapping;
#define TG_REQUIRED(name, version) required.Update(Resolve(driver, lookup, version, driver.name));
#define TG_MAPPING(name, version) mapping.Update(Resolve(driver, lookup, version, driver.name));
  TG_CUDA_REQUIRED_FUNCTIONS(TG_REQUIRED)
  TG_CUDA_MAPPING_FUNCTIONS(TG_MAPPING)
#undef TG_REQUIRED
#undef TG_MAPPING
  driver.has_mapping_functions = mapping.ok();
  return required;
}

absl::Status Load(const std::string& library, CudaDriver& driver) {
  TG_RETURN_IF_ERROR(CheckProcessMayUseCuda());
  // The library is never closed, because the driver has threads and exit handlers of its own.
  void* handle = dlopen(library.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (handle == nullptr) {
    // NOLINTNEXTLINE(concurrency-mt-unsafe): glibc keeps the message per thread.
    return absl::NotFoundError(absl::StrCat("no driver was found (", dlerror(), ")"));
  }
  auto lookup = reinterpret_cast<PFN_cuGetProcAddress_v12000>(dlsym(handle, "cuGetProcAddress_v2"));
  if (lookup == nullptr) {
    return absl::NotFoundError(
        absl::StrCat(library, " is not a driver for CUDA 12.0 or later. Update the NVIDIA driver"));
  }
  TG_RETURN_IF_ERROR(WithContext(ResolveAll(lookup, driver), library));
  TG_RETURN_IF_ERROR(CallCuda(driver, driver.Init, 0));
  NoteDriverStarted();
  TG_RETURN_IF_ERROR(CallCuda(driver, driver.DriverGetVersion, &driver.version));
  TG_RETURN_IF_ERROR(CallCuda(driver, driver.DeviceGetCount, &driver.device_count));
  if (driver.device_count == 0) return absl::NotFoundError("the driver reports no device");
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<CudaDriver> LoadCudaDriver(const std::string& library) {
  CudaDriver driver;
  if (const absl::Status status = Load(library, driver); !status.ok()) {
    return absl::UnavailableError(absl::StrCat("CUDA is not available: ", status.message()));
  }
  return driver;
}

absl::Status CheckProcessMayUseCuda() {
  const ProcessStamp* process = driver_process.load(std::memory_order_acquire);
  if (process == nullptr || process->valid()) return absl::OkStatus();
  return WithContext(process->Check(), "cannot call the CUDA driver");
}

}  // namespace tidegate::internal
