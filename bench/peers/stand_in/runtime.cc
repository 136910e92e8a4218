// The stand-in as the CUDA runtime, which the peers and PyTorch link.

#include <cuda.h>
#include <cuda_runtime_api.h>

#include "tidegate/bench/peers/stand_in/machine.h"

namespace {

namespace machine = tidegate::peers::machine;
using tidegate::peers::Call;

cudaError_t Counted(Call call) {
  machine::Count(call);
  return cudaSuccess;
}

// The runtime makes the device's context current in the first call of a thread that needs one.
void NeedContext() {
  if (machine::CurrentContext() == nullptr) machine::SetCurrentContext(machine::PrimaryContext());
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): NVIDIA's are not our style.

cudaError_t cudaDriverGetVersion(int* version) {
  *version = machine::kVersion;
  return Counted(Call::kOther);
}

cudaError_t cudaRuntimeGetVersion(int* version) { return cudaDriverGetVersion(version); }

cudaError_t cudaGetDriverEntryPointByVersion(
    const char* symbol, void** out, unsigned version,
    unsigned long long flags,  // NOLINT(google-runtime-int)
    cudaDriverEntryPointQueryResult* found) {
  if (found != nullptr) *found = cudaDriverEntryPointSuccess;
  return static_cast<cudaError_t>(cuGetProcAddress(symbol, out, version, flags, nullptr));
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = 1;
  return Counted(Call::kOther);
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
  *properties = {.name = "stand-in", .totalGlobalMem = machine::kMemory, .major = 9};
  return Counted(Call::kOther);
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  NeedContext();
  *free = *total = machine::kMemory;
  return Counted(Call::kOther);
}

cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return Counted(Call::kContext);
}

cudaError_t cudaSetDevice(int) {
  NeedContext();
  return Counted(Call::kContext);
}

cudaError_t cudaGetLastError() { return Counted(Call::kContext); }

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  *mode = static_cast<cudaStreamCaptureMode>(machine::ExchangeCaptureMode(*mode));
  return Counted(Call::kContext);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  *status = cudaStreamCaptureStatusNone;
  return Counted(Call::kContext);
}

cudaError_t cudaMalloc(void** pointer, size_t size) {
  NeedContext();
  *pointer = reinterpret_cast<void*>(machine::NewAddresses(size));
  return cudaSuccess;
}

cudaError_t cudaFree(void*) {
  NeedContext();
  return Counted(Call::kUnmap);
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return Counted(Call::kOther);
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  NeedContext();
  *stream = static_cast<cudaStream_t>(machine::NewStream());
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  machine::Wait(stream, event);
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  NeedContext();
  *event = static_cast<cudaEvent_t>(machine::NewEvent());
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  machine::DeleteEvent(event);
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  machine::Record(event, stream);
  return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  return machine::IsComplete(event) ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  // Time stands still while the benchmark's thread waits.
  if (!machine::IsComplete(event)) machine::Unsupported("way to wait for a stream that lags");
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  NeedContext();
  machine::Synchronize(stream);
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  NeedContext();
  machine::SynchronizeDevice();
  return cudaSuccess;
}

// PyTorch registers its kernels when it is loaded. The stand-in launches none.
extern "C" {
void** __cudaRegisterFatBinary(void*) {
  static void* handle = nullptr;
  return &handle;
}
void __cudaRegisterFatBinaryEnd() {}
void __cudaRegisterFunction() {}
void __cudaRegisterVar() {}
void __cudaUnregisterFatBinary() {}
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
