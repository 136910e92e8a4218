// The stand-in as the CUDA driver, which its users reach through cuGetProcAddress().

#include <cuda.h>
#include <cudaTypedefs.h>

#include <cstdio>
#include <map>
#include <string_view>

#include "tidegate/bench/peers/stand_in/machine.h"

namespace tidegate::peers::machine {
namespace {

CUresult Counted(Call call) {
  Count(call);
  return CUDA_SUCCESS;
}

template <typename Out, typename Value>
CUresult Answer(Out* out, Value value, Call call = Call::kOther) {
  *out = static_cast<Out>(value);
  return Counted(call);
}

bool HasAttribute(CUdevice_attribute which) {
  return which == CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED ||
         which == CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED ||
         which == CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED;
}

constexpr auto kCountUnmap = [](auto...) { return Counted(Call::kUnmap); };
constexpr auto kCountOther = [](auto...) { return Counted(Call::kOther); };

// The cast checks the function against the driver's own signature.
#define TG_FUNCTION(name, version, ...) \
  {"cu" #name, reinterpret_cast<void*>(static_cast<PFN_cu##name##_v##version>(__VA_ARGS__))}

const std::map<std::string_view, void*>& Functions() {
  static const std::map<std::string_view, void*> kFunctions = {
      TG_FUNCTION(Init, 2000, kCountOther),
      TG_FUNCTION(DriverGetVersion, 2020, [](int* out) { return Answer(out, kVersion); }),
      TG_FUNCTION(DeviceGetCount, 2000, [](int* out) { return Answer(out, 1); }),
      TG_FUNCTION(DeviceGet, 2000, [](CUdevice* out, int) { return Answer(out, 0); }),
      TG_FUNCTION(DeviceGetName, 2000,
                  [](char* out, int size, CUdevice) {
                    std::snprintf(out, size, "stand-in");
                    return Counted(Call::kOther);
                  }),
      TG_FUNCTION(DeviceTotalMem, 3020, [](size_t* out, CUdevice) { return Answer(out, kMemory); }),
      TG_FUNCTION(DeviceGetAttribute, 2000,
                  [](int* out, CUdevice_attribute which, CUdevice) {
                    return Answer(out, HasAttribute(which));
                  }),
      TG_FUNCTION(DevicePrimaryCtxRetain, 7000,
                  [](CUcontext* out, CUdevice) { return Answer(out, PrimaryContext()); }),
      TG_FUNCTION(DevicePrimaryCtxRelease, 11000, kCountOther),
      TG_FUNCTION(CtxPushCurrent, 4000,
                  [](CUcontext context) {
                    PushContext(context);
                    return Counted(Call::kContext);
                  }),
      TG_FUNCTION(CtxPopCurrent, 4000,
                  [](CUcontext* out) { return Answer(out, PopContext(), Call::kContext); }),
      TG_FUNCTION(CtxSetCurrent, 4000,
                  [](CUcontext context) {
                    SetCurrentContext(context);
                    return Counted(Call::kContext);
                  }),
      TG_FUNCTION(CtxGetCurrent, 4000,
                  [](CUcontext* out) { return Answer(out, CurrentContext(), Call::kContext); }),
      TG_FUNCTION(ThreadExchangeStreamCaptureMode, 10010,
                  [](CUstreamCaptureMode* mode) {
                    return Answer(mode, ExchangeCaptureMode(*mode), Call::kContext);
                  }),
      TG_FUNCTION(StreamIsCapturing, 10000,
                  [](CUstream, CUstreamCaptureStatus* out) {
                    return Answer(out, CU_STREAM_CAPTURE_STATUS_NONE, Call::kContext);
                  }),
      TG_FUNCTION(StreamCreate, 2000,
                  [](CUstream* out, unsigned) {
                    *out = static_cast<CUstream>(NewStream());
                    return CUDA_SUCCESS;
                  }),
      TG_FUNCTION(StreamDestroy, 4000, kCountOther),
      TG_FUNCTION(StreamGetCtx, 9020,
                  [](CUstream, CUcontext* out) { return Answer(out, PrimaryContext()); }),
      TG_FUNCTION(StreamGetId, 12000,
                  [](CUstream stream, auto* out) {
                    // The null and legacy handles name one stream.
                    return Answer(out,
                                  reinterpret_cast<uintptr_t>(stream ? stream : CU_STREAM_LEGACY));
                  }),
      TG_FUNCTION(StreamWaitEvent, 3020,
                  [](CUstream stream, CUevent event, unsigned) {
                    Wait(stream, event);
                    return CUDA_SUCCESS;
                  }),
      TG_FUNCTION(EventCreate, 2000,
                  [](CUevent* out, unsigned) {
                    *out = static_cast<CUevent>(NewEvent());
                    return CUDA_SUCCESS;
                  }),
      TG_FUNCTION(EventDestroy, 4000,
                  [](CUevent event) {
                    DeleteEvent(event);
                    return CUDA_SUCCESS;
                  }),
      TG_FUNCTION(EventRecord, 2000,
                  [](CUevent event, CUstream stream) {
                    Record(event, stream);
                    return CUDA_SUCCESS;
                  }),
      TG_FUNCTION(
          EventQuery, 2000,
          [](CUevent event) { return IsComplete(event) ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY; }),
      // Time stands still unless the benchmark moves it, so a wait could last for ever.
      TG_FUNCTION(EventSynchronize, 2000,
                  [](CUevent) {
                    Count(Call::kEvent);
                    return CUDA_ERROR_NOT_SUPPORTED;
                  }),
      TG_FUNCTION(MemGetInfo, 3020,
                  [](size_t* free, size_t* total) {
                    *free = kMemory;
                    return Answer(total, kMemory);
                  }),
      TG_FUNCTION(MemGetAllocationGranularity, 10020,
                  [](size_t* out, auto...) { return Answer(out, kGranule); }),
      TG_FUNCTION(MemAddressReserve, 10020,
                  [](CUdeviceptr* out, size_t size, auto...) {
                    *out = NewAddresses(size);
                    return CUDA_SUCCESS;
                  }),
      TG_FUNCTION(MemAddressFree, 10020, kCountOther),
      TG_FUNCTION(
          MemCreate, 10020,
          [](CUmemGenericAllocationHandle* out, auto...) { return Answer(out, 1, Call::kCreate); }),
      TG_FUNCTION(MemMap, 10020, kCountOther),
      TG_FUNCTION(MemSetAccess, 10020, kCountOther),
      TG_FUNCTION(MemRelease, 10020, kCountOther),
      TG_FUNCTION(MemUnmap, 10020, kCountUnmap),
  };
  return kFunctions;
}

#undef TG_FUNCTION

// The backend wants every function to exist, though a pool calls few of them.
CUresult Missing() { Unsupported("such driver function"); }

}  // namespace
}  // namespace tidegate::peers::machine

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): NVIDIA's are not our style.
CUresult cuGetProcAddress(const char* symbol, void** out, int, cuuint64_t,
                          CUdriverProcAddressQueryResult*) {
  namespace machine = tidegate::peers::machine;
  const auto found = machine::Functions().find(symbol);
  *out = found != machine::Functions().end() ? found->second
                                             : reinterpret_cast<void*>(&machine::Missing);
  return CUDA_SUCCESS;
}

// PyTorch looks this one up by its symbol.
// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* active) {
  namespace peers = tidegate::peers;
  *flags = 0;
  return peers::machine::Answer(active, 1, peers::Call::kContext);
}
