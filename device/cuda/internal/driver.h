// The driver's functions, each at the exact version whose signature we call it with.

#ifndef TIDEGATE_DEVICE_CUDA_INTERNAL_DRIVER_H_
#define TIDEGATE_DEVICE_CUDA_INTERNAL_DRIVER_H_

#include <cuda.h>
#include <cudaTypedefs.h>

#include <cstddef>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

// No function here is newer than CUDA 12.0. The names omit "cu" because cuda.h defines the full
// names as macros.
#define TG_CUDA_REQUIRED_FUNCTIONS(X) \
  X(CtxEnablePeerAccess, 4000)        \
  X(CtxGetCurrent, 4000)              \
  X(CtxPopCurrent, 4000)              \
  X(CtxPushCurrent, 4000)             \
  X(DeviceCanAccessPeer, 4000)        \
  X(DeviceGet, 2000)                  \
  X(DeviceGetAttribute, 2000)         \
  X(DeviceGetCount, 2000)             \
  X(DeviceGetName, 2000)              \
  X(DevicePrimaryCtxRelease, 11000)   \
  X(DevicePrimaryCtxRetain, 7000)     \
  X(DeviceTotalMem, 3020)             \
  X(DriverGetVersion, 2020)           \
  X(EventCreate, 2000)                \
  X(EventDestroy, 4000)               \
  X(EventElapsedTime, 2000)           \
  X(EventQuery, 2000)                 \
  X(EventRecord, 2000)                \
  X(EventSynchronize, 2000)           \
  X(GetErrorName, 6000)               \
  X(GetErrorString, 6000)             \
  X(Init, 2000)                       \
  X(LaunchHostFunc, 10000)            \
  X(LaunchKernel, 4000)               \
  X(MemAlloc, 3020)                   \
  X(MemFree, 3020)                    \
  X(MemHostRegister, 6050)            \
  X(MemHostUnregister, 4000)          \
  X(MemcpyAsync, 4000)                \
  X(MemcpyPeerAsync, 4000)            \
  X(MemsetD8Async, 3020)              \
  X(ModuleGetFunction, 2000)          \
  X(ModuleLoadData, 2000)             \
  X(ModuleUnload, 2000)               \
  X(PointerGetAttributes, 7000)       \
  X(StreamCreate, 2000)               \
  X(StreamDestroy, 4000)              \
  X(StreamGetCtx, 9020)               \
  X(StreamGetId, 12000)               \
  X(StreamIsCapturing, 10000)         \
  X(StreamWaitEvent, 3020)            \
  X(ThreadExchangeStreamCaptureMode, 10010)

// Virtual memory management, which a platform may lack.
#define TG_CUDA_MAPPING_FUNCTIONS(X)    \
  X(MemAddressFree, 10020)              \
  X(MemAddressReserve, 10020)           \
  X(MemCreate, 10020)                   \
  X(MemGetAllocationGranularity, 10020) \
  X(MemMap, 10020)                      \
  X(MemRelease, 10020)                  \
  X(MemSetAccess, 10020)                \
  X(MemUnmap, 10020)

namespace tidegate::internal {

template <typename Pointer>
struct CudaFunction {
  const char* name;
  Pointer call = nullptr;
};

// The table of the driver's functions. It does not change once it is loaded.
struct CudaDriver {
// NOLINTNEXTLINE(bugprone-macro-parentheses): `name` is being declared.
#define TG_CUDA_DECLARE(name, version) CudaFunction<PFN_cu##name##_v##version> name{"cu" #name};
  TG_CUDA_REQUIRED_FUNCTIONS(TG_CUDA_DECLARE)
  TG_CUDA_MAPPING_FUNCTIONS(TG_CUDA_DECLARE)
#undef TG_CUDA_DECLARE

  // The CUDA version that the driver supports, as 1000 * major + 10 * minor.
  int version = 0;
  int device_count = 0;
  bool has_mapping_functions = true;
};

// Loads and initialises the driver, which then stays loaded. Every failure is kUnavailable.
absl::StatusOr<CudaDriver> LoadCudaDriver(const std::string& library);

// Returns an error if the driver must not be called: in the child of a fork, and while the process
// exits. It takes no lock.
absl::Status CheckProcessMayUseCuda();

inline CUdeviceptr ToDevicePointer(const void* address) {
  return reinterpret_cast<CUdeviceptr>(address);
}
inline std::byte* FromDevicePointer(CUdeviceptr address) {
  return reinterpret_cast<std::byte*>(address);  // NOLINT(performance-no-int-to-ptr)
}

}  // namespace tidegate::internal

#endif  // TIDEGATE_DEVICE_CUDA_INTERNAL_DRIVER_H_
