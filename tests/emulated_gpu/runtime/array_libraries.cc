// What CuPy and Numba call and PyTorch does not. Each is written with the runtime's other
// functions.
//
// emulated_gpu/_bindings.py finds these by name, and prefers them to the stand-in driver's own.

#include <string>

#include "tidegate/tests/emulated_gpu/runtime/entry.h"

namespace tidegate::emulated_gpu {
namespace {

// The two interfaces give the errors that they share the same numbers.
CUresult ToResult(cudaError_t error) { return static_cast<CUresult>(error); }

void* ToPointer(CUdeviceptr address) { return fake_cuda::ToHandle<void*>(address); }

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): the toolkit's are camelCase.
extern "C" {

cudaError_t cudaMemcpyPeer(void* to, int to_device, const void* from, int from_device,
                           size_t size) {
  return cudaMemcpyPeerAsync(to, to_device, from, from_device, size, nullptr);
}

CUresult cuCtxGetDevice(CUdevice* device) { return ToResult(cudaGetDevice(device)); }

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  return ToResult(cudaDeviceGetAttribute(value, static_cast<cudaDeviceAttr>(attribute), device));
}

CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice device) {
  cudaDeviceProp properties = {};
  const cudaError_t error = cudaGetDeviceProperties(&properties, device);
  *uuid = properties.uuid;
  return ToResult(error);
}

CUresult cuMemGetInfo(size_t* free, size_t* total) { return ToResult(cudaMemGetInfo(free, total)); }

// The runtime's pair, since its free waits for the device as the real driver's does.
CUresult cuMemAlloc(CUdeviceptr* address, size_t size) {
  void* pointer = nullptr;
  const cudaError_t error = cudaMalloc(&pointer, size);
  *address = ToAddress(pointer);
  return ToResult(error);
}
CUresult cuMemFree(CUdeviceptr address) { return ToResult(cudaFree(ToPointer(address))); }

CUresult cuMemHostAlloc(void** pointer, size_t size, unsigned int flags) {
  return ToResult(cudaHostAlloc(pointer, size, flags));
}
CUresult cuMemFreeHost(void* pointer) { return ToResult(cudaFreeHost(pointer)); }

CUresult cuMemcpyHtoD(CUdeviceptr to, const void* from, size_t size) {
  return ToResult(cudaMemcpy(ToPointer(to), from, size, cudaMemcpyDefault));
}
CUresult cuMemcpyDtoH(void* to, CUdeviceptr from, size_t size) {
  return ToResult(cudaMemcpy(to, ToPointer(from), size, cudaMemcpyDefault));
}
CUresult cuMemcpyDtoD(CUdeviceptr to, CUdeviceptr from, size_t size) {
  return cuMemcpyHtoD(to, ToPointer(from), size);
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t size, CUstream stream) {
  return ToResult(cudaMemcpyAsync(ToPointer(to), from, size, cudaMemcpyDefault, stream));
}
CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t size, CUstream stream) {
  return ToResult(cudaMemcpyAsync(to, ToPointer(from), size, cudaMemcpyDefault, stream));
}
CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
  return cuMemcpyHtoDAsync(to, ToPointer(from), size, stream);
}

CUresult cuMemsetD8(CUdeviceptr to, unsigned char value, size_t size) {
  return ToResult(cudaMemset(ToPointer(to), value, size));
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute attribute, CUdeviceptr address) {
  if (attribute != CU_POINTER_ATTRIBUTE_DEVICE_POINTER)
    return ToResult(Unsupported("pointer attribute " + std::to_string(attribute)));
  cudaPointerAttributes found = {};
  const cudaError_t error = cudaPointerGetAttributes(&found, ToPointer(address));
  if (error != cudaSuccess) return ToResult(error);
  *static_cast<CUdeviceptr*>(value) = ToAddress(found.devicePointer);
  return found.devicePointer != nullptr ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

}  // namespace tidegate::emulated_gpu
