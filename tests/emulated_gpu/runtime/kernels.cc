// Tasks, which stand in for kernels, and the calls by which nvcc's output launches real ones.
//
// No compiled kernel can run. Launching one is an error unless a substitute is set, or it is the
// kernel of torch.cuda._sleep().

#include <chrono>
#include <cstdio>
#include <mutex>
#include <string_view>
#include <thread>
#include <unordered_map>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "tidegate/tests/emulated_gpu/launcher.h"
#include "tidegate/tests/emulated_gpu/runtime/entry.h"
#include "tidegate/tests/fake_cuda/memory.h"
#include "tidegate/tests/fake_cuda/streams.h"

namespace tidegate::emulated_gpu {
namespace {

// By the address of a kernel's host stub, its mangled name. Guarded by the driver's mutex.
using KernelNames = std::unordered_map<const void*, const char*>;

// What <<<...>>> hands to a kernel's host stub.
struct Configuration {
  dim3 grid;
  dim3 block;
  size_t shared_bytes = 0;
  cudaStream_t stream = nullptr;
};

std::vector<Configuration>& PendingConfigurations() {
  thread_local std::vector<Configuration> stack;
  return stack;
}

void FailDevice(int device, const std::string& reason) {
  std::fprintf(stderr, "emulated GPU: cuda:%d has failed: %s\n", device, reason.c_str());
  const auto lock = fake_cuda::Lock("a stream");
  Shared<fake_cuda::Driver>().contexts[device].failure = CUDA_ERROR_ASSERT;
}

// REQUIRES: the driver's mutex is held.
cudaError_t Submit(Task task, cudaStream_t stream) {
  const int device = fake_cuda::CurrentDevice();
  if (fake_cuda::FindStream(stream)->device != device) return cudaErrorInvalidResourceHandle;
  fake_cuda::Operation operation;
  std::vector<std::byte*> bytes;
  for (const std::span<const std::byte> range : task.ranges) {
    if (range.empty()) {
      bytes.push_back(nullptr);
      continue;
    }
    const fake_cuda::Place place = fake_cuda::Locate(ToAddress(range.data()), range.size());
    if (place.kind == fake_cuda::Place::Kind::kPageable || !place.accessible) {
      std::fprintf(stderr, "emulated GPU: %s uses memory to which cuda:%d has no access\n",
                   task.footprint.label.c_str(), device);
      return cudaErrorIllegalAddress;
    }
    bytes.push_back(place.bytes);
    operation.memory.insert(operation.memory.end(), place.blocks.begin(), place.blocks.end());
  }
  operation.footprint = std::move(task.footprint);
  operation.work = [device, run = std::move(task.run), bytes = std::move(bytes)] {
    if (const std::optional<std::string> error = run(bytes)) FailDevice(device, *error);
  };
  return ToError(fake_cuda::Enqueue(stream, std::move(operation)));
}

class RuntimeLauncher final : public Launcher {
 public:
  cudaError_t Launch(Task task, cudaStream_t stream) override {
    return Enter("cudaLaunchKernel", Needs::kContext,
                 [&] { return Submit(std::move(task), stream); });
  }

  Substitute* Exchange(Substitute* substitute) override {
    return std::exchange(CurrentSubstitute(), substitute);
  }
};

cudaError_t LaunchCompiled(const void* kernel, void** arguments, cudaStream_t stream) {
  if (Substitute* substitute = CurrentSubstitute()) {
    if (std::exchange(substitute->launched, true)) return cudaSuccess;
    return Shared<RuntimeLauncher>().Launch(substitute->task(), stream);
  }
  return Enter("cudaLaunchKernel", Needs::kContext, [&] {
    const auto found = Shared<KernelNames>().find(kernel);
    const std::string_view name =
        found == Shared<KernelNames>().end() ? "with no name" : found->second;
    if (name.find("spin_kernel") == std::string_view::npos)
      return Unsupported(absl::StrCat("the kernel ", name));
    // Its argument counts cycles, and the clock runs at 1 GHz.
    const std::chrono::nanoseconds time(*static_cast<const int64_t*>(arguments[0]));
    return ToError(
        fake_cuda::Enqueue(stream, {.work = [time] { std::this_thread::sleep_for(time); }}));
  });
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name, misc-use-internal-linkage): the
// toolkit fixes these functions, and declares some only for nvcc.
extern "C" {

Launcher* TidegateEmulatedLauncher() { return &Shared<RuntimeLauncher>(); }

// Images and device variables are never loaded, so there is nothing to keep about them.
void** __cudaRegisterFatBinary(void* image) { return static_cast<void**>(image); }
void __cudaRegisterFatBinaryEnd(void** /*image*/) {}
void __cudaUnregisterFatBinary(void** /*image*/) {}
void __cudaRegisterVar() {}
char __cudaInitModule(void** /*image*/) { return 1; }

// The parameters after these are of no use here.
void __cudaRegisterFunction(void** /*image*/, const char* stub, char* /*function*/,
                            const char* name) {
  const auto lock = fake_cuda::Lock(__func__);
  Shared<KernelNames>()[stub] = name;
}

unsigned int __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes,
                                         cudaStream_t stream) {
  PendingConfigurations().push_back({grid, block, shared_bytes, stream});
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes,
                                       void* stream) {
  const Configuration configuration = PendingConfigurations().back();
  PendingConfigurations().pop_back();
  *grid = configuration.grid;
  *block = configuration.block;
  *shared_bytes = configuration.shared_bytes;
  *static_cast<cudaStream_t*>(stream) = configuration.stream;
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(cudaKernel_t* kernel, const void* stub) {
  *kernel = fake_cuda::ToHandle<cudaKernel_t>(ToAddress(stub));
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(cudaKernel_t kernel, dim3 /*grid*/, dim3 /*block*/, void** arguments,
                               size_t /*shared_bytes*/, cudaStream_t stream) {
  return LaunchCompiled(kernel, arguments, stream);
}

cudaError_t cudaLaunchKernel(const void* kernel, dim3 /*grid*/, dim3 /*block*/, void** arguments,
                             size_t /*shared_bytes*/, cudaStream_t stream) {
  return LaunchCompiled(kernel, arguments, stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* configuration, const void* kernel,
                                void** arguments) {
  return LaunchCompiled(kernel, arguments, configuration->stream);
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name, misc-use-internal-linkage)

}  // namespace tidegate::emulated_gpu
