// The functions that PyTorch's libraries link to and the emulated runtime lacks. Each one fails.
//
// This file leaves out the toolkit's headers, so that the functions need no parameter lists.

#include <cstdio>
#include <cstdlib>

namespace {

// Callers often ignore the result of such a call, so returning an error would not be enough.
[[noreturn]] void Refuse(const char* function) {
  std::fprintf(stderr, "emulated GPU: %s is not emulated\n", function);
  std::abort();
}

}  // namespace

#define EMULATED_REFUSE(name) \
  extern "C" void name() { Refuse(#name); }

EMULATED_REFUSE(cudaDeviceGetDefaultMemPool)
EMULATED_REFUSE(cudaFreeAsync)
EMULATED_REFUSE(cudaFuncGetAttributes)
EMULATED_REFUSE(cudaFuncSetAttribute)
EMULATED_REFUSE(cudaGetSymbolAddress)
EMULATED_REFUSE(cudaGraphDebugDotPrint)
EMULATED_REFUSE(cudaGraphNodeGetDependencies)
EMULATED_REFUSE(cudaLaunchCooperativeKernel)
EMULATED_REFUSE(cudaMallocAsync)
EMULATED_REFUSE(cudaMallocManaged)
EMULATED_REFUSE(cudaMemPoolGetAttribute)
EMULATED_REFUSE(cudaMemPoolSetAccess)
EMULATED_REFUSE(cudaMemPoolSetAttribute)
EMULATED_REFUSE(cudaMemPoolTrimTo)
EMULATED_REFUSE(cudaMemPrefetchAsync)
EMULATED_REFUSE(cudaMemcpy2DAsync)
EMULATED_REFUSE(cudaMemcpyToSymbol)
EMULATED_REFUSE(cudaOccupancyMaxActiveBlocksPerMultiprocessor)
EMULATED_REFUSE(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags)
EMULATED_REFUSE(cudaProfilerStart)
EMULATED_REFUSE(cudaProfilerStop)
EMULATED_REFUSE(cudaStreamAddCallback)
EMULATED_REFUSE(nvmlDeviceGetNvLinkRemoteDeviceType)
EMULATED_REFUSE(nvmlDeviceGetNvLinkRemotePciInfo_v2)
