#include "tidegate/device/cuda/internal/kernel_cache.h"

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_format.h"
#include "tidegate/base/status.h"
#include "tidegate/device/cuda/internal/driver.h"
#include "tidegate/device/kernel.h"

namespace tidegate::internal {
namespace {

// A driver runs the kernels of any toolkit up to its own major version.
constexpr int kToolkitMajor = CUDA_VERSION / 1000;

}  // namespace

CudaKernelCache::~CudaKernelCache() {
  if (modules_.empty()) return;
  const auto unload = [&] {
    const MutexLock lock(load_mutex_);
    absl::Status status;
    for (const auto& [image, module] : modules_) {
      status.Update(context_.Call(context_.driver().ModuleUnload, module));
    }
    return status;
  };
  context_.EnterRelaxed(unload).IgnoreError();
}

absl::StatusOr<CUfunction> CudaKernelCache::Get(const Kernel& kernel) {
  // This check comes first, so that the child of a fork takes no lock.
  TG_RETURN_IF_ERROR(context_.Get().status());
  if (CUfunction function = Find(kernel)) return function;
  if (kernel.name == nullptr) return absl::InvalidArgumentError("a kernel needs a name");
  absl::StatusOr<CUfunction> function = context_.EnterRelaxed([&] { return Load(kernel); });
  if (function.ok()) return function;
  return WithContext(function.status(), absl::StrFormat("cannot load kernel \"%s\"", kernel.name));
}

CUfunction CudaKernelCache::Find(const Kernel& kernel) {
  const MutexLock lock(mutex_);
  const auto found = functions_.find({kernel.cuda_image, kernel.name});
  return found == functions_.end() ? nullptr : found->second;
}

absl::StatusOr<CUfunction> CudaKernelCache::Load(const Kernel& kernel) {
  const CudaDriver& driver = context_.driver();
  if (kernel.cuda_image == nullptr) return absl::InvalidArgumentError("it has no CUDA form");
  if (driver.version / 1000 < kToolkitMajor) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "it was built with CUDA %d, and the driver supports CUDA %d.%d. Update the NVIDIA driver",
        kToolkitMajor, driver.version / 1000, driver.version % 1000 / 10));
  }
  const MutexLock load_lock(load_mutex_);
  if (!modules_.contains(kernel.cuda_image)) {
    CUmodule module = nullptr;
    TG_RETURN_IF_ERROR(context_.Call(driver.ModuleLoadData, &module, kernel.cuda_image));
    modules_[kernel.cuda_image] = module;
  }
  // Where modules load lazily, it is this call that brings the code onto the device.
  CUfunction function = nullptr;
  TG_RETURN_IF_ERROR(
      context_.Call(driver.ModuleGetFunction, &function, modules_[kernel.cuda_image], kernel.name));
  const MutexLock lock(mutex_);
  functions_[{kernel.cuda_image, kernel.name}] = function;
  return function;
}

}  // namespace tidegate::internal
