// The program around the library: it calls the driver itself, as a framework would.
//
// While one lives, the first device's primary context is current on the thread that made it. Make
// one on each thread. A call that fails ends the test program.

#ifndef TIDEGATE_TESTS_CUDA_HOST_PROGRAM_H_
#define TIDEGATE_TESTS_CUDA_HOST_PROGRAM_H_

#include <cuda.h>
#include <cudaTypedefs.h>

#include <string>

// The names lack "cu" because cuda.h makes macros of those.
#define TG_HOST_PROGRAM_FUNCTIONS(X)  \
  X(CtxPopCurrent, 4000)              \
  X(CtxPushCurrent, 4000)             \
  X(DeviceGet, 2000)                  \
  X(DevicePrimaryCtxRelease, 11000)   \
  X(DevicePrimaryCtxRetain, 7000)     \
  X(EventCreate, 2000)                \
  X(EventDestroy, 4000)               \
  X(EventQuery, 2000)                 \
  X(EventRecord, 2000)                \
  X(GraphDestroy, 10000)              \
  X(GraphExecDestroy, 10000)          \
  X(GraphInstantiateWithFlags, 11040) \
  X(GraphLaunch, 10000)               \
  X(Init, 2000)                       \
  X(MemAlloc, 3020)                   \
  X(MemFree, 3020)                    \
  X(StreamBeginCapture, 10010)        \
  X(StreamCreate, 2000)               \
  X(StreamDestroy, 4000)              \
  X(StreamEndCapture, 10000)          \
  X(StreamGetId, 12000)               \
  X(StreamSynchronize, 2000)          \
  X(StreamWaitEvent, 3020)            \
  X(ThreadExchangeStreamCaptureMode, 10010)

namespace tidegate::test {

// Ends the test program unless `result` is a success.
void MustSucceed(CUresult result, const char* function);

class HostProgram {
 public:
  template <typename Pointer>
  struct Function {
    template <typename... Arguments>
    void operator()(Arguments... arguments) const {
      MustSucceed(pointer(arguments...), name);
    }

    const char* name;
    Pointer pointer = nullptr;
  };

  // `library` is the driver, as dlopen() takes it.
  explicit HostProgram(const std::string& library);
  HostProgram(const HostProgram&) = delete;
  HostProgram& operator=(const HostProgram&) = delete;
  ~HostProgram();

  CUstream NewStream(unsigned int flags = CU_STREAM_NON_BLOCKING) const;

  // These take a StreamHandle::native.
  void BeginCapture(void* stream, CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL) const;
  CUgraphExec EndCapture(void* stream) const;
  void Launch(CUgraphExec graph, void* stream) const;

// NOLINTNEXTLINE(bugprone-macro-parentheses): `name` is being declared.
#define TG_DECLARE(name, version) Function<PFN_cu##name##_v##version> name{"cu" #name};
  TG_HOST_PROGRAM_FUNCTIONS(TG_DECLARE)
#undef TG_DECLARE

 private:
  CUdevice device_ = 0;
};

}  // namespace tidegate::test

#endif  // TIDEGATE_TESTS_CUDA_HOST_PROGRAM_H_
