// Devices, their primary contexts, and each thread's context stack and capture mode.

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <utility>

#include "tidegate/tests/fake_cuda/driver.h"
#include "tidegate/tests/fake_cuda/kernels.h"
#include "tidegate/tests/fake_cuda/memory.h"
#include "tidegate/tests/fake_cuda/streams.h"

namespace tidegate::fake_cuda {
namespace {

constexpr uintptr_t kFirstContext = 0x100;

// Trivially destructible, because static destructors call the driver after thread-locals are gone.
struct ThreadState {
  std::array<CUcontext, 16> stack;
  size_t depth = 0;
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
};
thread_local ThreadState this_thread;

const Options& options() { return Shared<Driver>().options; }

Context& StateOf(int device) {
  RequireDevice(device);
  return Shared<Driver>().contexts[device];
}

CUresult DeviceGetCount(int* count) {
  *count = options().devices;
  return CUDA_SUCCESS;
}
FAKE_CUDA_EXPORT(DeviceGetCount, 2000, kInit);

CUresult DeviceGet(CUdevice* device, int ordinal) {
  RequireDevice(ordinal);
  *device = ordinal;
  return CUDA_SUCCESS;
}
FAKE_CUDA_EXPORT(DeviceGet, 2000, kInit);

CUresult DeviceGetName(char* name, int length, CUdevice device) {
  RequireDevice(device);
  std::snprintf(name, length, "Stand-in for a GPU");
  return CUDA_SUCCESS;
}
FAKE_CUDA_EXPORT(DeviceGetName, 2000, kInit);

CUresult DeviceTotalMem(size_t* bytes, CUdevice device) {
  RequireDevice(device);
  *bytes = options().device_memory;
  return CUDA_SUCCESS;
}
FAKE_CUDA_EXPORT(DeviceTotalMem, 3020, kInit);

CUresult DeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  RequireDevice(device);
  if (attribute == CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED) {
    *value = options().has_rdma ? 1 : 0;
    return CUDA_SUCCESS;
  }
  if (attribute == CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED) {
    *value = options().has_export ? 1 : 0;
    return CUDA_SUCCESS;
  }
  Require(attribute == CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED,
          "the attribute is not in the stand-in");
  *value = options().can_map ? 1 : 0;
  return CUDA_SUCCESS;
}
FAKE_CUDA_EXPORT(DeviceGetAttribute, 2000, kInit);

CUresult DeviceCanAccessPeer(int* possible, CUdevice device, CUdevice peer) {
  RequireDevice(device);
  RequireDevice(peer);
  *possible = device != peer && options().can_access_peers ? 1 : 0;
  return CUDA_SUCCESS;
}
FAKE_CUDA_EXPORT(DeviceCanAccessPeer, 4000, kInit);

CUresult DevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  ++StateOf(device).references;
  *context = ContextOf(device);
  return CUDA_SUCCESS;
}
FAKE_CUDA_EXPORT(DevicePrimaryCtxRetain, 7000, kInit);

CUresult DevicePrimaryCtxRelease(CUdevice device) {
  Context& context = StateOf(device);
  Require(context.references > 0, "the context was not retained");
  // Draining lets go of the mutex, so another thread may retain the context meanwhile.
  if (context.references == 1) DrainStreams(device);
  if (--context.references > 0) return CUDA_SUCCESS;
  ResetStreams(device);
  ResetEvents(device);
  ResetMemory(device);
  ResetModules(device);
  context = {};
  for (Context& other : Shared<Driver>().contexts) other.peers.erase(device);
  return CUDA_SUCCESS;
}
FAKE_CUDA_EXPORT(DevicePrimaryCtxRelease, 11000, kInit);

CUresult DevicePrimaryCtxGetState(CUdevice device, unsigned int* flags, int* active) {
  *flags = 0;
  *active = StateOf(device).references > 0 ? 1 : 0;
  return CUDA_SUCCESS;
}
FAKE_CUDA_EXPORT(DevicePrimaryCtxGetState, 7000, kInit);

CUresult CtxPushCurrent(CUcontext context) {
  DeviceOf(context);
  Require(this_thread.depth < this_thread.stack.size(), "contexts are pushed and never popped");
  this_thread.stack[this_thread.depth++] = context;
  return CUDA_SUCCESS;
}
FAKE_CUDA_EXPORT(CtxPushCurrent, 4000, kInit);

CUresult CtxPopCurrent(CUcontext* context) {
  *context = ContextOf(CurrentDevice());
  --this_thread.depth;
  return CUDA_SUCCESS;
}
FAKE_CUDA_EXPORT(CtxPopCurrent, 4000, kInit);

CUresult CtxGetCurrent(CUcontext* context) {
  *context = CurrentContext();
  return CUDA_SUCCESS;
}
FAKE_CUDA_EXPORT(CtxGetCurrent, 4000, kInit);

// Replaces the top of the stack. Null only pops it.
CUresult CtxSetCurrent(CUcontext context) {
  if (this_thread.depth > 0) --this_thread.depth;
  return context == nullptr ? CUDA_SUCCESS : CtxPushCurrent(context);
}
FAKE_CUDA_EXPORT(CtxSetCurrent, 4000, kInit);

CUresult CtxEnablePeerAccess(CUcontext peer, unsigned int flags) {
  Require(flags == 0, "the flags must be 0");
  Require(DeviceOf(peer) != CurrentDevice(), "a context is not its own peer");
  if (!options().can_access_peers) return CUDA_ERROR_PEER_ACCESS_UNSUPPORTED;
  const bool added = StateOf(CurrentDevice()).peers.insert(DeviceOf(peer)).second;
  return added ? CUDA_SUCCESS : CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED;
}
FAKE_CUDA_EXPORT(CtxEnablePeerAccess, 4000, kRelaxed);

CUresult ThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  std::swap(*mode, this_thread.mode);
  return CUDA_SUCCESS;
}
FAKE_CUDA_EXPORT(ThreadExchangeStreamCaptureMode, 10010, kInit);

}  // namespace

void RequireDevice(int device) {
  Require(device >= 0 && device < options().devices, "there is no such device");
}

CUcontext ContextOf(int device) { return ToHandle<CUcontext>(kFirstContext + device); }

int DeviceOf(CUcontext context) {
  const uintptr_t device = reinterpret_cast<uintptr_t>(context) - kFirstContext;
  Require(device < kMostDevices && Shared<Driver>().contexts[device].references > 0,
          "the context is not one that is retained");
  return static_cast<int>(device);
}

CUcontext CurrentContext() {
  return this_thread.depth == 0 ? nullptr : this_thread.stack[this_thread.depth - 1];
}

int CurrentDevice() {
  Require(this_thread.depth > 0, "no context is current on this thread");
  return DeviceOf(this_thread.stack[this_thread.depth - 1]);
}

CUstreamCaptureMode ThreadCaptureMode() { return this_thread.mode; }

bool ThreadIsUntouched() {
  return this_thread.depth == 0 && this_thread.mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
}

}  // namespace tidegate::fake_cuda
