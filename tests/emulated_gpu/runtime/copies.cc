// The runtime's copies and fills. The addresses tell the direction, so the stated one is ignored.

#include "tidegate/tests/emulated_gpu/runtime/entry.h"
#include "tidegate/tests/fake_cuda/streams.h"

namespace tidegate::emulated_gpu {
namespace {

CUresult Copy(void* to, const void* from, size_t size, cudaStream_t stream) {
  if (size == 0 || to == from) return CUDA_SUCCESS;
  return EMULATED_DRIVER(MemcpyAsync, 4000)(ToAddress(to), ToAddress(from), size, stream);
}

CUresult Fill(void* to, int value, size_t size, cudaStream_t stream) {
  if (size == 0) return CUDA_SUCCESS;
  return EMULATED_DRIVER(MemsetD8Async, 3020)(ToAddress(to), value, size, stream);
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): the toolkit's are camelCase.
extern "C" {

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind /*kind*/,
                            cudaStream_t stream) {
  return Enter(__func__, Needs::kContext, [&] {
    const DeviceScope scope(stream);
    return Copy(to, from, size, stream);
  });
}

// It waits only for a copy to the host or from pinned memory, since CUDA promises no more.
cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind /*kind*/) {
  return Enter(__func__, Needs::kRelaxed, [&] {
    if (size == 0) return cudaSuccess;
    const bool pinned_source =
        fake_cuda::Locate(ToAddress(from), size).kind == fake_cuda::Place::Kind::kPinned;
    const bool waits = pinned_source || !fake_cuda::Locate(ToAddress(to), size).on_device();
    const CUresult result = Copy(to, from, size, nullptr);
    if (result != CUDA_SUCCESS) return ToError(result);
    if (waits) fake_cuda::Synchronize(CU_STREAM_LEGACY);
    return DeviceFailure();
  });
}

cudaError_t cudaMemcpyPeerAsync(void* to, int to_device, const void* from, int from_device,
                                size_t size, cudaStream_t stream) {
  return Enter(__func__, Needs::kContext, [&] {
    if (!IsDevice(to_device) || !IsDevice(from_device)) return CUDA_ERROR_INVALID_DEVICE;
    if (size == 0) return CUDA_SUCCESS;
    const DeviceScope scope(stream);
    return EMULATED_DRIVER(MemcpyPeerAsync, 4000)(ToAddress(to), PrimaryContext(to_device),
                                                  ToAddress(from), PrimaryContext(from_device),
                                                  size, stream);
  });
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t size, cudaStream_t stream) {
  return Enter(__func__, Needs::kContext, [&] {
    const DeviceScope scope(stream);
    return Fill(to, value, size, stream);
  });
}

cudaError_t cudaMemset(void* to, int value, size_t size) {
  return Enter(__func__, Needs::kRelaxed, [&] { return Fill(to, value, size, nullptr); });
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

}  // namespace tidegate::emulated_gpu
