// The runtime's stream capture and graphs.

#include <memory>

#include "tidegate/tests/emulated_gpu/runtime/entry.h"
#include "tidegate/tests/fake_cuda/capture.h"
#include "tidegate/tests/fake_cuda/streams.h"

namespace tidegate::emulated_gpu {
namespace {

CUresult GetStatus(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  CUstreamCaptureStatus answer = CU_STREAM_CAPTURE_STATUS_NONE;
  const CUresult result = EMULATED_DRIVER(StreamIsCapturing, 10000)(stream, &answer);
  *status = static_cast<cudaStreamCaptureStatus>(answer);
  return result;
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name, google-runtime-int): the
// toolkit's names are camelCase, and the types are its own.
extern "C" {

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  return Enter(__func__, Needs::kInit, [&] {
    auto exchanged = static_cast<CUstreamCaptureMode>(*mode);
    const CUresult result = EMULATED_DRIVER(ThreadExchangeStreamCaptureMode, 10010)(&exchanged);
    *mode = static_cast<cudaStreamCaptureMode>(exchanged);
    return result;
  });
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  return Enter(__func__, Needs::kContext, [&] {
    const DeviceScope scope(stream);
    return EMULATED_DRIVER(StreamBeginCapture, 10010)(stream,
                                                      static_cast<CUstreamCaptureMode>(mode));
  });
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  return Enter(__func__, Needs::kContext, [&] {
    const DeviceScope scope(stream);
    return EMULATED_DRIVER(StreamEndCapture, 10000)(stream, graph);
  });
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return Enter(__func__, Needs::kContext, [&] { return GetStatus(stream, status); });
}

// NOLINTBEGIN(readability-non-const-parameter): the runtime's signature.
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t** dependencies,
                                     const cudaGraphEdgeData** edges, size_t* count) {
  return Enter(__func__, Needs::kContext, [&] {
    const CUresult result = GetStatus(stream, status);
    if (result != CUDA_SUCCESS || *status == cudaStreamCaptureStatusNone) return ToError(result);
    if (graph != nullptr) *graph = nullptr;  // PyTorch 2.16 asks even if it has no use for it.
    if (dependencies != nullptr || edges != nullptr || count != nullptr) {
      return Unsupported("asking for a capture's dependencies");
    }
    if (id != nullptr) *id = fake_cuda::CaptureId(*fake_cuda::FindStream(stream));
    return cudaSuccess;
  });
}
// NOLINTEND(readability-non-const-parameter)

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* nodes, size_t* count) {
  return Enter(__func__, Needs::kContext, [&] {
    if (nodes != nullptr) return Unsupported("listing a graph's nodes");
    *count = fake_cuda::CountNodes(graph);
    return cudaSuccess;
  });
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph,
                                          unsigned long long flags) {
  return Enter(__func__, Needs::kContext, [&] {
    // These two concern allocation nodes and priorities, and a graph here has neither.
    const auto idle =
        cudaGraphInstantiateFlagAutoFreeOnLaunch | cudaGraphInstantiateFlagUseNodePriority;
    return EMULATED_DRIVER(GraphInstantiateWithFlags, 11040)(executable, graph, flags & ~idle);
  });
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  return Enter(__func__, Needs::kContext, [&] {
    const DeviceScope scope(stream);
    return EMULATED_DRIVER(GraphLaunch, 10000)(executable, stream);
  });
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  return Enter(__func__, Needs::kInit, [&] { return EMULATED_DRIVER(GraphDestroy, 10000)(graph); });
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  return Enter(__func__, Needs::kInit,
               [&] { return EMULATED_DRIVER(GraphExecDestroy, 10000)(executable); });
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name, google-runtime-int)

}  // namespace tidegate::emulated_gpu
