// The runtime's streams. Priorities are remembered, and have no effect.

#include "tidegate/tests/fake_cuda/streams.h"

#include <algorithm>
#include <map>
#include <memory>

#include "tidegate/tests/emulated_gpu/runtime/entry.h"
#include "tidegate/tests/fake_cuda/capture.h"

namespace tidegate::emulated_gpu {
namespace {

constexpr int kGreatestPriority = -3;

using Priorities = std::map<cudaStream_t, int>;

// Runs `ask` on the end of the stream's work. Asking about a capturing stream breaks its capture.
template <typename Ask>
cudaError_t AskAboutEnd(cudaStream_t handle, Ask ask) {
  const DeviceScope scope(handle);
  const std::shared_ptr<fake_cuda::Stream> stream = fake_cuda::FindStream(handle);
  if (fake_cuda::IsCapturing(*stream)) {
    fake_cuda::InvalidateCapture(*stream);
    return cudaErrorStreamCaptureUnsupported;
  }
  return ask(fake_cuda::End(handle)) ? DeviceFailure() : cudaErrorNotReady;
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): the toolkit's are camelCase.
extern "C" {

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  if (least != nullptr) *least = 0;
  if (greatest != nullptr) *greatest = kGreatestPriority;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned int flags, int priority) {
  return Enter(__func__, Needs::kContext, [&] {
    const CUresult result = EMULATED_DRIVER(StreamCreate, 2000)(stream, flags);
    Shared<Priorities>()[*stream] = std::clamp(priority, kGreatestPriority, 0);
    return result;
  });
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned int flags) {
  return cudaStreamCreateWithPriority(stream, flags, 0);
}

cudaError_t cudaStreamCreate(cudaStream_t* stream) {
  return cudaStreamCreateWithPriority(stream, cudaStreamDefault, 0);
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  return Enter(__func__, Needs::kContext, [&] {
    Shared<Priorities>().erase(stream);
    return EMULATED_DRIVER(StreamDestroy, 4000)(stream);
  });
}

cudaError_t cudaStreamGetPriority(cudaStream_t stream, int* priority) {
  return Enter(__func__, Needs::kContext, [&] {
    *priority = Shared<Priorities>()[stream];
    return cudaSuccess;
  });
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  return Enter(__func__, Needs::kRelaxed, [&] { return AskAboutEnd(stream, fake_cuda::Query); });
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return Enter(__func__, Needs::kRelaxed, [&] {
    return AskAboutEnd(stream, [](const fake_cuda::Position& end) {
      fake_cuda::Synchronize(end);
      return true;
    });
  });
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* data) {
  return Enter(__func__, Needs::kContext, [&] {
    const DeviceScope scope(stream);
    return EMULATED_DRIVER(LaunchHostFunc, 10000)(stream, function, data);
  });
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

}  // namespace tidegate::emulated_gpu
