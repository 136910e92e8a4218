#include "tidegate/tests/emulated_gpu/runtime/entry.h"

#include <array>
#include <cstdio>
#include <string>

#include "tidegate/tests/fake_cuda/capture.h"
#include "tidegate/tests/fake_cuda/streams.h"

namespace tidegate::emulated_gpu {
namespace {

using fake_cuda::Driver;

struct Runtime {
  std::map<std::string_view, std::atomic<int64_t>> calls;
  std::array<CUcontext, fake_cuda::kMostDevices> contexts{};
};

}  // namespace

void* DriverBody(std::string_view name) { return Shared<Driver>().functions.at(name).body; }

std::atomic<int64_t>& CallCount(std::string_view name) {
  const auto lock = fake_cuda::Lock(name);
  return Shared<Runtime>().calls[name];
}

std::map<std::string_view, int64_t> CallCounts() {
  const auto lock = fake_cuda::Lock("CallCounts");
  std::map<std::string_view, int64_t> counts;
  for (const auto& [name, calls] : Shared<Runtime>().calls) counts[name] = calls;
  for (const auto& [name, function] : Shared<Driver>().functions) counts[name] = function.calls;
  return counts;
}

cudaError_t& LastError() {
  thread_local cudaError_t error = cudaSuccess;
  return error;
}

Substitute*& CurrentSubstitute() {
  thread_local Substitute* substitute = nullptr;
  return substitute;
}

cudaError_t Unsupported(std::string_view what) {
  std::fprintf(stderr, "emulated GPU: %s is not emulated\n", std::string(what).c_str());
  return LastError() = cudaErrorNotSupported;
}

cudaError_t Prepare(Needs needs) {
  const Driver& driver = Shared<Driver>();
  if (needs == Needs::kNothing) return cudaSuccess;
  if (driver.forked) return cudaErrorInitializationError;
  if (driver.exited) return cudaErrorCudartUnloading;
  fake_cuda::Require(!fake_cuda::OnStreamThread(), "a host function may not call CUDA");
  if (!driver.initialized) EMULATED_DRIVER(Init, 2000)(0);
  if (driver.options.devices == 0) return cudaErrorNoDevice;
  if (needs == Needs::kInit) return cudaSuccess;
  if (fake_cuda::CurrentContext() == nullptr)
    EMULATED_DRIVER(CtxSetCurrent, 4000)(PrimaryContext(0));
  if (needs == Needs::kRelaxed && fake_cuda::CaptureForbidsUnsafeCalls()) {
    fake_cuda::InvalidateForbiddingCaptures();
    return cudaErrorStreamCaptureUnsupported;
  }
  return DeviceFailure();
}

bool IsDevice(int device) { return device >= 0 && device < Shared<Driver>().options.devices; }

CUcontext PrimaryContext(int device) {
  CUcontext& context = Shared<Runtime>().contexts.at(device);
  if (context == nullptr) EMULATED_DRIVER(DevicePrimaryCtxRetain, 7000)(&context, device);
  return context;
}

DeviceScope::DeviceScope(int device) {
  EMULATED_DRIVER(CtxPushCurrent, 4000)(PrimaryContext(device));
}
DeviceScope::DeviceScope(cudaStream_t stream)
    : DeviceScope(fake_cuda::FindStream(stream)->device) {}

DeviceScope::~DeviceScope() {
  CUcontext context = nullptr;
  EMULATED_DRIVER(CtxPopCurrent, 4000)(&context);
}

cudaError_t DeviceFailure() {
  return ToError(Shared<Driver>().contexts[fake_cuda::CurrentDevice()].failure);
}

}  // namespace tidegate::emulated_gpu
