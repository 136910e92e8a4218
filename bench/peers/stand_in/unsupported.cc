// Runtime functions that the peers link, and so must exist, but that the benchmark never reaches.

#include "tidegate/bench/peers/stand_in/machine.h"

#define TG_UNSUPPORTED(name) \
  extern "C" void name() { tidegate::peers::machine::Unsupported(#name); }

TG_UNSUPPORTED(cudaDeviceEnablePeerAccess)
TG_UNSUPPORTED(cudaDeviceGetDefaultMemPool)
TG_UNSUPPORTED(cudaDeviceSynchronize)
TG_UNSUPPORTED(cudaEventElapsedTime)
TG_UNSUPPORTED(cudaFreeAsync)
TG_UNSUPPORTED(cudaGetDriverEntryPointByVersion)
TG_UNSUPPORTED(cudaGetErrorName)
TG_UNSUPPORTED(cudaGetErrorString)
TG_UNSUPPORTED(cudaGraphNodeGetDependencies)
TG_UNSUPPORTED(cudaIpcCloseMemHandle)
TG_UNSUPPORTED(cudaIpcGetMemHandle)
TG_UNSUPPORTED(cudaIpcOpenMemHandle)
TG_UNSUPPORTED(cudaMallocAsync)
TG_UNSUPPORTED(cudaMemPoolGetAttribute)
TG_UNSUPPORTED(cudaMemPoolSetAccess)
TG_UNSUPPORTED(cudaMemPoolSetAttribute)
TG_UNSUPPORTED(cudaMemPoolTrimTo)
TG_UNSUPPORTED(cudaMemcpy)
TG_UNSUPPORTED(cudaMemcpyAsync)
TG_UNSUPPORTED(cudaMemcpyPeerAsync)
TG_UNSUPPORTED(cudaStreamGetCaptureInfo)
TG_UNSUPPORTED(cudaStreamQuery)
TG_UNSUPPORTED(cudaStreamSynchronize)
