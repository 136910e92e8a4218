// As much of NVML as PyTorch uses. It counts devices with NVML first, which on a machine with real
// GPUs would count those.

#include "tidegate/tests/emulated_gpu/runtime/entry.h"

namespace tidegate::emulated_gpu {
namespace {

// Values of nvmlReturn_t.
constexpr int kSuccess = 0;

const fake_cuda::Options& options() { return Shared<fake_cuda::Driver>().options; }

}  // namespace

// NOLINTBEGIN(misc-use-internal-linkage): the toolchain has no nvml.h to declare these.
extern "C" {

int nvmlInit() { return kSuccess; }
int nvmlInit_v2() { return kSuccess; }

int nvmlDeviceGetCount_v2(unsigned int* count) {
  *count = options().devices;
  return kSuccess;
}

int nvmlSystemGetCudaDriverVersion_v2(int* version) {
  *version = options().driver_version;
  return kSuccess;
}

// PyTorch's out-of-memory message lists the device's processes. That list is empty here, so one
// handle serves for every device.
int nvmlDeviceGetHandleByPciBusId_v2(const char* /*id*/, void** device) {
  *device = &Shared<fake_cuda::Driver>();
  return kSuccess;
}

int nvmlDeviceGetComputeRunningProcesses(void* /*device*/, unsigned int* count, void* /*list*/) {
  *count = 0;
  return kSuccess;
}

}  // extern "C"
// NOLINTEND(misc-use-internal-linkage)

}  // namespace tidegate::emulated_gpu
