// The stand-in as the CUDA runtime, which the peers link.

#include <cuda_runtime_api.h>

#include "tidegate/bench/peers/stand_in/machine.h"

namespace {

namespace machine = tidegate::peers::machine;
using tidegate::peers::Call;

cudaError_t Counted(Call call) {
  machine::Count(call);
  return cudaSuccess;
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): NVIDIA's are not our style.

cudaError_t cudaDriverGetVersion(int* version) {
  *version = machine::kVersion;
  return Counted(Call::kOther);
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = 1;
  return Counted(Call::kOther);
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
  *properties = {.name = "stand-in", .totalGlobalMem = machine::kMemory};
  return Counted(Call::kOther);
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *free = *total = machine::kMemory;
  return Counted(Call::kOther);
}

cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return Counted(Call::kContext);
}

cudaError_t cudaSetDevice(int) { return Counted(Call::kContext); }
cudaError_t cudaGetLastError() { return Counted(Call::kContext); }
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) {
  return Counted(Call::kContext);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  *status = cudaStreamCaptureStatusNone;
  return Counted(Call::kContext);
}

cudaError_t cudaMalloc(void** pointer, size_t size) {
  *pointer = reinterpret_cast<void*>(machine::NewAddresses(size));
  return cudaSuccess;
}

cudaError_t cudaFree(void*) { return Counted(Call::kUnmap); }

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return Counted(Call::kOther);
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  *stream = static_cast<cudaStream_t>(machine::NewStream());
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  machine::Wait(stream, event);
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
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

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
