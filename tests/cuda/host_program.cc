#include "tidegate/tests/cuda/host_program.h"

#include <dlfcn.h>

#include <string>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "tidegate/tests/support/status_matchers.h"

namespace tidegate::test {
namespace {

template <typename Pointer>
void Resolve(PFN_cuGetProcAddress_v12000 lookup, int version,
             HostProgram::Function<Pointer>& function) {
  void* address = nullptr;
  MustSucceed(lookup(function.name, &address, version, CU_GET_PROC_ADDRESS_LEGACY_STREAM, nullptr),
              "cuGetProcAddress");
  if (address == nullptr) MustSucceed(CUDA_ERROR_NOT_FOUND, function.name);
  function.pointer = reinterpret_cast<Pointer>(address);
}

}  // namespace

void MustSucceed(CUresult result, const char* function) {
  if (result == CUDA_SUCCESS) return;
  Die(absl::InternalError(absl::StrCat(function, " gave CUDA error ", static_cast<int>(result))));
}

HostProgram::HostProgram(const std::string& library) {
  void* handle = dlopen(library.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* lookup = handle == nullptr ? nullptr : dlsym(handle, "cuGetProcAddress_v2");
  // NOLINTNEXTLINE(concurrency-mt-unsafe): glibc keeps the message per thread.
  if (lookup == nullptr) Die(absl::NotFoundError(dlerror()));
#define TG_RESOLVE(name, version) \
  Resolve(reinterpret_cast<PFN_cuGetProcAddress_v12000>(lookup), version, name);
  TG_HOST_PROGRAM_FUNCTIONS(TG_RESOLVE)
#undef TG_RESOLVE
  CUcontext context = nullptr;
  Init(0);
  DeviceGet(&device_, 0);
  DevicePrimaryCtxRetain(&context, device_);
  CtxPushCurrent(context);
}

HostProgram::~HostProgram() {
  CUcontext context = nullptr;
  CtxPopCurrent(&context);
  DevicePrimaryCtxRelease(device_);
}

CUstream HostProgram::NewStream(unsigned int flags) const {
  CUstream stream = nullptr;
  StreamCreate(&stream, flags);
  return stream;
}

void HostProgram::BeginCapture(void* stream, CUstreamCaptureMode mode) const {
  StreamBeginCapture(static_cast<CUstream>(stream), mode);
}

CUgraphExec HostProgram::EndCapture(void* stream) const {
  CUgraph graph = nullptr;
  CUgraphExec executable = nullptr;
  StreamEndCapture(static_cast<CUstream>(stream), &graph);
  GraphInstantiateWithFlags(&executable, graph, 0);
  GraphDestroy(graph);
  return executable;
}

void HostProgram::Launch(CUgraphExec graph, void* stream) const {
  GraphLaunch(graph, static_cast<CUstream>(stream));
}

}  // namespace tidegate::test
