// The runtime's devices: their properties, the current one, and peer access.

#include <cstdio>

#include "tidegate/tests/emulated_gpu/runtime/entry.h"
#include "tidegate/tests/fake_cuda/streams.h"

namespace tidegate::emulated_gpu {
namespace {

const fake_cuda::Options& options() { return Shared<fake_cuda::Driver>().options; }

// Those of compute capability 8.0, for which PyTorch takes its usual paths and allows bfloat16.
cudaDeviceProp Properties(int device) {
  cudaDeviceProp properties = {};
  std::snprintf(properties.name, sizeof(properties.name), "Emulated GPU");
  properties.uuid.bytes[0] = static_cast<char>(device + 1);
  properties.pciBusID = device + 1;
  properties.totalGlobalMem = options().device_memory;
  properties.major = 8;
  properties.multiProcessorCount = 16;
  properties.warpSize = 32;
  properties.maxThreadsPerBlock = 1024;
  properties.maxThreadsPerMultiProcessor = 2048;
  properties.maxBlocksPerMultiProcessor = 32;
  properties.regsPerMultiprocessor = 65536;
  properties.sharedMemPerBlock = 48 << 10;
  properties.unifiedAddressing = 1;
  for (int& threads : properties.maxThreadsDim) threads = 1024;
  for (int& blocks : properties.maxGridSize) blocks = 65535;
  return properties;
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): the toolkit's are camelCase.
extern "C" {

cudaError_t cudaDriverGetVersion(int* version) {
  return Enter(__func__, Needs::kNothing,
               [&] { return EMULATED_DRIVER(DriverGetVersion, 2020)(version); });
}

cudaError_t cudaRuntimeGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  return Enter(__func__, Needs::kInit,
               [&] { return EMULATED_DRIVER(DeviceGetCount, 2000)(count); });
}

cudaError_t cudaGetDevice(int* device) {
  return Enter(__func__, Needs::kInit, [&] {
    *device = fake_cuda::CurrentContext() == nullptr ? 0 : fake_cuda::CurrentDevice();
    return cudaSuccess;
  });
}

cudaError_t cudaSetDevice(int device) {
  return Enter(__func__, Needs::kInit, [&] {
    if (!IsDevice(device)) return CUDA_ERROR_INVALID_DEVICE;
    return EMULATED_DRIVER(CtxSetCurrent, 4000)(PrimaryContext(device));
  });
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  return Enter(__func__, Needs::kInit, [&] {
    if (!IsDevice(device)) return cudaErrorInvalidDevice;
    *properties = Properties(device);
    return cudaSuccess;
  });
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  return Enter(__func__, Needs::kInit, [&] {
    if (!IsDevice(device)) return cudaErrorInvalidDevice;
    switch (attribute) {
      case cudaDevAttrComputeCapabilityMajor:
        *value = Properties(device).major;
        return cudaSuccess;
      case cudaDevAttrComputeCapabilityMinor:
        *value = Properties(device).minor;
        return cudaSuccess;
      case cudaDevAttrMultiProcessorCount:
        *value = Properties(device).multiProcessorCount;
        return cudaSuccess;
      case cudaDevAttrClockRate:
      case cudaDevAttrMemoryClockRate:
        *value = 1'000'000;  // In kHz.
        return cudaSuccess;
      default:
        return Unsupported("device attribute " + std::to_string(attribute));
    }
  });
}

cudaError_t cudaDeviceGetPCIBusId(char* id, int length, int device) {
  return Enter(__func__, Needs::kInit, [&] {
    if (!IsDevice(device)) return cudaErrorInvalidDevice;
    std::snprintf(id, length, "0000:%02x:00.0", Properties(device).pciBusID);
    return cudaSuccess;
  });
}

cudaError_t cudaDeviceSynchronize() {
  return Enter(__func__, Needs::kRelaxed, [] {
    fake_cuda::DrainStreams(fake_cuda::CurrentDevice());
    return DeviceFailure();
  });
}

cudaError_t cudaDeviceCanAccessPeer(int* possible, int device, int peer) {
  return Enter(__func__, Needs::kInit, [&] {
    if (!IsDevice(device) || !IsDevice(peer)) return CUDA_ERROR_INVALID_DEVICE;
    return EMULATED_DRIVER(DeviceCanAccessPeer, 4000)(possible, device, peer);
  });
}

cudaError_t cudaDeviceEnablePeerAccess(int peer, unsigned int flags) {
  return Enter(__func__, Needs::kContext, [&] {
    if (!IsDevice(peer) || peer == fake_cuda::CurrentDevice()) return CUDA_ERROR_INVALID_DEVICE;
    return EMULATED_DRIVER(CtxEnablePeerAccess, 4000)(PrimaryContext(peer), flags);
  });
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

}  // namespace tidegate::emulated_gpu
