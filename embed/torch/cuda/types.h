// PyTorch's types, under names that are the same in every version.

#ifndef TIDEGATE_EMBED_TORCH_CUDA_TYPES_H_
#define TIDEGATE_EMBED_TORCH_CUDA_TYPES_H_

#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAStream.h>

#include <memory>
#include <utility>

namespace tidegate::pytorch {

namespace caching = c10::cuda::CUDACachingAllocator;

using c10::CachingDeviceAllocator::DeviceStats;
using caching::TraceEntry;
// A stack trace.
using Context = std::shared_ptr<c10::GatheredContext>;
// Names a MemPool, or the memory of one or more graphs. {0, 0} is the ordinary pool.
// NOLINTNEXTLINE(google-runtime-int): PyTorch's type.
using MempoolId = std::pair<unsigned long long, unsigned long long>;

// The stream that memory is asked for.
struct TorchStream {
  static TorchStream Of(c10::cuda::CUDAStream stream) {
    // The id of the default stream is 0, and that of an external one is its handle.
    if (stream.id() == 0) return {};
    cudaStream_t handle = stream.stream();
    return {handle, stream.id() == reinterpret_cast<c10::StreamId>(handle)};
  }
  static TorchStream Current(c10::DeviceIndex device) {
    return Of(c10::cuda::getCurrentCUDAStream(device));
  }

  cudaStream_t handle = nullptr;
  // True if the stream was not created by PyTorch, and so may be destroyed at any time.
  bool external = false;
};

// Whether the stream is in a graph capture, including one that has been invalidated and not yet
// ended.
inline bool IsBeingCaptured(cudaStream_t stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  if (stream != nullptr && cudaStreamIsCapturing(stream, &status) != cudaSuccess)
    cudaGetLastError();  // Frees ask too, and may not throw.
  return status != cudaStreamCaptureStatusNone;
}

}  // namespace tidegate::pytorch

#endif  // TIDEGATE_EMBED_TORCH_CUDA_TYPES_H_
