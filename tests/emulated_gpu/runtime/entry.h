// What every function of the emulated CUDA runtime does on entry, and how it reaches the driver.
//
// The runtime is a layer over the stand-in driver, under the same mutex. As the real runtime does,
// it picks contexts by itself and returns errors for what it can foresee. Whatever else the driver
// takes for misuse still aborts.

#ifndef TIDEGATE_TESTS_EMULATED_GPU_RUNTIME_ENTRY_H_
#define TIDEGATE_TESTS_EMULATED_GPU_RUNTIME_ENTRY_H_

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <atomic>
#include <cstdint>
#include <map>
#include <mutex>
#include <string_view>

#include "tidegate/tests/emulated_gpu/launcher.h"
#include "tidegate/tests/fake_cuda/driver.h"

// The driver's function, for a caller that holds the mutex. Such a call is not counted.
#define EMULATED_DRIVER(name, version) \
  reinterpret_cast<PFN_cu##name##_v##version>(::tidegate::emulated_gpu::DriverBody("cu" #name))

namespace tidegate::emulated_gpu {

using fake_cuda::Needs;
using fake_cuda::Shared;

void* DriverBody(std::string_view name);

// The two interfaces give the errors that they share the same numbers.
inline cudaError_t ToError(CUresult result) { return static_cast<cudaError_t>(result); }
inline cudaError_t ToError(cudaError_t error) { return error; }

inline CUdeviceptr ToAddress(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

// The count of a runtime function's calls. REQUIRES: the mutex is not held.
std::atomic<int64_t>& CallCount(std::string_view name);
// Of the runtime and of the driver, by function. REQUIRES: the mutex is not held.
std::map<std::string_view, int64_t> CallCounts();

// What cudaGetLastError() would return on this thread.
cudaError_t& LastError();
// The calling thread's, or null.
Substitute*& CurrentSubstitute();

// Prints that the emulated GPU lacks this, and returns cudaErrorNotSupported.
cudaError_t Unsupported(std::string_view what);

// The rest REQUIRES that the mutex is held.

// Starts the driver and the thread's context as far as `needs` asks. Anything but success is the
// call's result.
cudaError_t Prepare(Needs needs);

bool IsDevice(int device);
// The device's primary context, which the runtime retains once and for good.
CUcontext PrimaryContext(int device);

// Makes a device current for a scope. The runtime takes most handles from any device.
class DeviceScope {
 public:
  explicit DeviceScope(int device);
  explicit DeviceScope(cudaStream_t stream);
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;
  ~DeviceScope();
};

// The current device's sticky error, if it has one.
cudaError_t DeviceFailure();

// Runs `body` as the runtime function `name`, with the mutex held. REQUIRES: it is not held yet.
template <typename Body>
cudaError_t Enter(const char* name, Needs needs, Body body) {
  static std::atomic<int64_t>& calls = CallCount(name);
  ++calls;
  const Substitute* substitute = CurrentSubstitute();
  const auto lock = fake_cuda::Lock(substitute == nullptr ? name : substitute->label);
  cudaError_t error = Prepare(needs);
  if (error == cudaSuccess) error = ToError(body());
  if (error != cudaSuccess && error != cudaErrorNotReady) LastError() = error;
  return error;
}

}  // namespace tidegate::emulated_gpu

#endif  // TIDEGATE_TESTS_EMULATED_GPU_RUNTIME_ENTRY_H_
