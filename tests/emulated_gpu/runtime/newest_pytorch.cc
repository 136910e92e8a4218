// The functions that only the newest PyTorch links to. They let `./dev stress pytorch` load it, and
// each one ends the program. This file leaves out the toolkit's headers, as unsupported.cc does.

#include <cstdio>
#include <cstdlib>

#define EMULATED_REFUSE(name)                                        \
  extern "C" void name() {                                           \
    std::fputs("emulated GPU: " #name " is not emulated\n", stderr); \
    std::abort();                                                    \
  }

EMULATED_REFUSE(cudaDeviceGetGraphMemAttribute)
EMULATED_REFUSE(cudaDeviceSetGraphMemAttribute)
EMULATED_REFUSE(cudaGraphAddNode)
EMULATED_REFUSE(cudaGraphConditionalHandleCreate)
EMULATED_REFUSE(cudaGraphInstantiate)
EMULATED_REFUSE(cudaGraphRetainUserObject)
EMULATED_REFUSE(cudaKernelSetAttributeForDevice)
EMULATED_REFUSE(cudaLibraryGetGlobal)
EMULATED_REFUSE(cudaLibraryGetKernel)
EMULATED_REFUSE(cudaLibraryGetKernelCount)
EMULATED_REFUSE(cudaLibraryGetManaged)
EMULATED_REFUSE(cudaLibraryGetUnifiedFunction)
EMULATED_REFUSE(cudaLibraryLoadData)
EMULATED_REFUSE(cudaLibraryLoadFromFile)
EMULATED_REFUSE(cudaLibraryUnload)
EMULATED_REFUSE(cudaMallocHost)
EMULATED_REFUSE(cudaStreamBeginCaptureToGraph)
EMULATED_REFUSE(cudaStreamUpdateCaptureDependencies)
EMULATED_REFUSE(cudaUserObjectCreate)
EMULATED_REFUSE(cudaUserObjectRelease)
