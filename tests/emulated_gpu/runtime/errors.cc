// The runtime's errors: each thread's last one, and their names.

#include <algorithm>
#include <array>
#include <utility>

#include "tidegate/tests/emulated_gpu/runtime/entry.h"

namespace tidegate::emulated_gpu {
namespace {

struct Error {
  cudaError_t code;
  const char* name;
  const char* text;
};

#define EMULATED_ERROR(code, text) \
  Error { code, #code, text }
constexpr std::array kErrors = {
    EMULATED_ERROR(cudaSuccess, "no error"),
    EMULATED_ERROR(cudaErrorAssert, "device-side assert triggered"),
    EMULATED_ERROR(cudaErrorCapturedEvent, "the event was last recorded in a capture"),
    EMULATED_ERROR(cudaErrorCudartUnloading, "the process is exiting"),
    EMULATED_ERROR(cudaErrorDeviceUninitialized, "a process cannot open its own handle"),
    EMULATED_ERROR(cudaErrorHostMemoryAlreadyRegistered, "the memory is already registered"),
    EMULATED_ERROR(cudaErrorHostMemoryNotRegistered, "the memory is not registered"),
    EMULATED_ERROR(cudaErrorIllegalAddress, "the device has no access to that memory"),
    EMULATED_ERROR(cudaErrorInitializationError, "CUDA does not survive fork"),
    EMULATED_ERROR(cudaErrorInvalidDevice, "invalid device ordinal"),
    EMULATED_ERROR(cudaErrorInvalidResourceHandle, "invalid resource handle"),
    EMULATED_ERROR(cudaErrorInvalidValue, "invalid argument"),
    EMULATED_ERROR(cudaErrorMapBufferObjectFailed, "the other process's memory cannot be mapped"),
    EMULATED_ERROR(cudaErrorMemoryAllocation, "out of memory"),
    EMULATED_ERROR(cudaErrorNoDevice, "there is no device"),
    EMULATED_ERROR(cudaErrorNotReady, "the work is not complete"),
    EMULATED_ERROR(cudaErrorNotSupported, "not supported by the emulated GPU"),
    EMULATED_ERROR(cudaErrorPeerAccessAlreadyEnabled, "peer access is already enabled"),
    EMULATED_ERROR(cudaErrorPeerAccessUnsupported, "the devices cannot access each other"),
    EMULATED_ERROR(cudaErrorStreamCaptureImplicit, "a blocking stream is capturing"),
    EMULATED_ERROR(cudaErrorStreamCaptureInvalidated, "an earlier error invalidated the capture"),
    EMULATED_ERROR(cudaErrorStreamCaptureIsolation, "a capture may not wait on uncaptured work"),
    EMULATED_ERROR(cudaErrorStreamCaptureUnsupported,
                   "operation not permitted when stream is capturing"),
};
#undef EMULATED_ERROR

Error Describe(cudaError_t code) {
  const auto* found = std::ranges::find(kErrors, code, &Error::code);
  return found == kErrors.end() ? Error{code, "cudaErrorUnknown", "unknown error"} : *found;
}

}  // namespace

extern "C" {

cudaError_t cudaGetLastError() { return std::exchange(LastError(), cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return LastError(); }
const char* cudaGetErrorName(cudaError_t error) { return Describe(error).name; }
const char* cudaGetErrorString(cudaError_t error) { return Describe(error).text; }

}  // extern "C"
}  // namespace tidegate::emulated_gpu
