// Loads fatbins and launches the bodies of their kernels.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "tidegate/tests/fake_cuda/driver.h"
#include "tidegate/tests/fake_cuda/kernels.h"
#include "tidegate/tests/fake_cuda/memory.h"
#include "tidegate/tests/fake_cuda/streams.h"

namespace tidegate::fake_cuda {
namespace {

struct FatbinHeader {
  uint32_t magic;
  uint16_t version;
  uint16_t header_size;
  uint64_t size;
};
constexpr uint32_t kFatbinMagic = 0xBA55ED50;

struct Module {
  int device = 0;
  std::string image;
};

struct LoadedKernel {
  CUmodule module = nullptr;
  const KernelBody* body = nullptr;
};

struct Modules {
  std::map<CUmodule, Module> modules;
  std::map<CUfunction, LoadedKernel> kernels;
  uintptr_t next_handle = 1;
};

const Module& Find(CUmodule handle) {
  const auto found = Shared<Modules>().modules.find(handle);
  Require(found != Shared<Modules>().modules.end() && found->second.device == CurrentDevice(),
          "the module is not loaded in the current context");
  return found->second;
}

CUresult ModuleLoadData(CUmodule* handle, const void* image) {
  FatbinHeader header{};
  std::memcpy(&header, image, sizeof(header));
  if (header.magic != kFatbinMagic) return CUDA_ERROR_INVALID_IMAGE;
  if (Shared<Driver>().options.driver_version / 1000 < CUDA_VERSION / 1000) {
    return CUDA_ERROR_UNSUPPORTED_PTX_VERSION;
  }
  *handle = ToHandle<CUmodule>(Shared<Modules>().next_handle++);
  Shared<Modules>().modules[*handle] = {
      .device = CurrentDevice(),
      .image = std::string(static_cast<const char*>(image), header.header_size + header.size)};
  return CUDA_SUCCESS;
}
FAKE_CUDA_EXPORT(ModuleLoadData, 2000, kRelaxed);

CUresult ModuleUnload(CUmodule handle) {
  Find(handle);
  Shared<Modules>().modules.erase(handle);
  return CUDA_SUCCESS;
}
FAKE_CUDA_EXPORT(ModuleUnload, 2000, kRelaxed);

CUresult ModuleGetFunction(CUfunction* handle, CUmodule module, const char* name) {
  // The image is not compressed, so an entry point shows as the name of its section.
  if (Find(module).image.find(std::string(".text.") + name + '\0') == std::string::npos) {
    return CUDA_ERROR_NOT_FOUND;
  }
  const auto bodies = KernelBodies();
  const auto body = std::ranges::find(bodies, std::string_view(name), &KernelBody::name);
  Require(body != bodies.end(), std::string(name) + " is not in tests/fake_cuda/kernels.cc");
  *handle = ToHandle<CUfunction>(Shared<Modules>().next_handle++);
  Shared<Modules>().kernels[*handle] = {.module = module, .body = &*body};
  return CUDA_SUCCESS;
}
FAKE_CUDA_EXPORT(ModuleGetFunction, 2000, kRelaxed);

CUresult LaunchKernel(CUfunction handle, unsigned int blocks, unsigned int blocks_y,
                      unsigned int blocks_z, unsigned int threads, unsigned int threads_y,
                      unsigned int threads_z, unsigned int shared_bytes, CUstream stream,
                      void** arguments, void** extra) {
  Require(Shared<Modules>().kernels.contains(handle), "the kernel was never loaded");
  const LoadedKernel& kernel = Shared<Modules>().kernels[handle];
  const KernelBody* body = kernel.body;
  Find(kernel.module);
  Require(blocks_y == 1 && blocks_z == 1 && threads_y == 1 && threads_z == 1 && shared_bytes == 0,
          "the stand-in has only one-dimensional grids and no shared memory");
  if (blocks == 0 || blocks > INT32_MAX || threads == 0 || threads > 1024) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  Require(arguments == nullptr && extra != nullptr && extra[0] == CU_LAUNCH_PARAM_BUFFER_POINTER &&
              extra[2] == CU_LAUNCH_PARAM_BUFFER_SIZE && extra[4] == CU_LAUNCH_PARAM_END,
          "the stand-in takes parameters only as one buffer");
  const size_t size = *static_cast<const size_t*>(extra[3]);
  Require(size == body->parameter_size, "the parameters are not of the kernel's size");

  // Any aligned word that is a device address is taken for a pointer.
  std::vector<CUdeviceptr> words((size + sizeof(CUdeviceptr) - 1) / sizeof(CUdeviceptr));
  std::memcpy(words.data(), extra[1], size);
  for (CUdeviceptr& word : words) word = TranslateForKernel(word).value_or(word);
  return Enqueue(stream,
                 {.work = [=, run = body->run] { run(words.data(), uint64_t{blocks} * threads); }});
}
FAKE_CUDA_EXPORT(LaunchKernel, 4000, kContext);

}  // namespace

void ResetModules(int device) {
  std::erase_if(Shared<Modules>().modules,
                [&](const auto& entry) { return entry.second.device == device; });
}

void CountModules(Usage& usage) {
  usage.modules = static_cast<int>(Shared<Modules>().modules.size());
}

}  // namespace tidegate::fake_cuda
