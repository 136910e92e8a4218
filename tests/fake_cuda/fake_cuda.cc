#include "tidegate/tests/fake_cuda/fake_cuda.h"

#include <dlfcn.h>

#include <filesystem>
#include <memory>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tidegate/tests/support/status_matchers.h"

namespace tidegate::test {

std::string FakeCudaPath() {
  // The first is its place in a bundle, and the second in Bazel's output.
  std::filesystem::path folder = std::filesystem::read_symlink("/proc/self/exe");
  while (folder.has_relative_path()) {
    folder = folder.parent_path();
    for (const char* name : {"stand-in/libcuda.so.1", "tests/fake_cuda/libcuda.so.1"}) {
      if (std::filesystem::exists(folder / name)) return folder / name;
    }
  }
  Die(absl::NotFoundError("there is no stand-in for libcuda.so.1 beside or above this program"));
}

fake_cuda::Control& FakeCuda() {
  static fake_cuda::Control* const control = [] {
    void* library = dlopen(FakeCudaPath().c_str(), RTLD_NOW | RTLD_LOCAL);
    void* function = library == nullptr ? nullptr : dlsym(library, "TidegateFakeCudaControl");
    // NOLINTNEXTLINE(concurrency-mt-unsafe): glibc keeps the message per thread.
    if (function == nullptr) Die(absl::NotFoundError(dlerror()));
    return reinterpret_cast<decltype(&TidegateFakeCudaControl)>(function)();
  }();
  return *control;
}

absl::StatusOr<std::shared_ptr<Backend>> OpenFakeCuda(const fake_cuda::Options& driver,
                                                      CudaOptions options) {
  FakeCuda().Configure(driver);
  options.library = FakeCudaPath();
  return OpenCudaBackend(options);
}

}  // namespace tidegate::test
