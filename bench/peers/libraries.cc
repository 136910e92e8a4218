#include "tidegate/bench/peers/libraries.h"

#include <dlfcn.h>

#include <cstdlib>

#include "absl/strings/str_cat.h"
#include "tidegate/bench/peers/must.h"
#include "tidegate/bench/peers/our_pool.h"

// NOLINTBEGIN(concurrency-mt-unsafe): there is no other thread yet.

namespace tidegate::peers {
namespace {

template <typename Function>
Function* Load(const std::string& library, const char* name) {
  void* const handle = dlopen(library.c_str(), RTLD_NOW);
  void* const function = handle != nullptr ? dlsym(handle, name) : nullptr;
  if (function == nullptr) Die(dlerror());
  return reinterpret_cast<Function*>(function);
}

// Gives PyTorch the allocator's settings and no others, whatever the caller's environment says.
void ConfigurePyTorch(const AllocatorSpec& spec) {
  for (const char* name :
       {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_NO_CUDA_MEMORY_CACHING"}) {
    unsetenv(name);
  }
  if (!spec.pytorch_settings.empty())
    setenv("PYTORCH_CUDA_ALLOC_CONF", std::string(spec.pytorch_settings).c_str(), 1);
}

}  // namespace

Libraries::Libraries(const std::string& folder, const AllocatorSpec& spec, bool stand_in) {
  ConfigurePyTorch(spec);
  if (stand_in) {
    // Its two files have the sonames of the driver and the runtime, so whatever is loaded later
    // takes them for those.
    stand_in_ =
        Load<decltype(GetStandInControl)>(folder + "/stand-in/libcuda.so.1", "GetStandInControl")();
  }
  set_device_ = Load<int(int)>("libcudart.so.13", "cudaSetDevice");
  UseDevice();
  new_allocator_ = spec.shim.empty()
                       ? [](const Setup& setup) { return NewOurPool(setup).release(); }
                       : Load<AllocatorUnderTest*(const Setup&)>(
                             absl::StrCat(folder, "/", spec.shim), "NewAllocator");
}

void Libraries::UseDevice() const {
  if (const int error = set_device_(0); error != 0) {
    Die(absl::StrCat("cudaSetDevice() gave error ", error,
                     ". The benchmark needs a driver for CUDA 13, or --stand-in"));
  }
}

std::unique_ptr<AllocatorUnderTest> Libraries::NewAllocator(const Setup& setup) const {
  return std::unique_ptr<AllocatorUnderTest>(new_allocator_(setup));
}

}  // namespace tidegate::peers

// NOLINTEND(concurrency-mt-unsafe)
