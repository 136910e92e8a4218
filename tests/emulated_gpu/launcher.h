// How the emulated operators put work on a stream of the emulated runtime. Thread-safe.

#ifndef TIDEGATE_TESTS_EMULATED_GPU_LAUNCHER_H_
#define TIDEGATE_TESTS_EMULATED_GPU_LAUNCHER_H_

#include <cuda_runtime_api.h>

#include <cstddef>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "tidegate/tests/fake_cuda/observer.h"

namespace tidegate::emulated_gpu {

// What stands in for a kernel.
struct Task {
  // The ranges of device memory that it needs. An empty range may have any address.
  std::vector<std::span<const std::byte>> ranges;
  fake_cuda::Footprint footprint;
  // Runs on the stream's thread, once or at each replay of a graph, and is told where the processor
  // finds each range. Returning an error fails the device, as a device-side assertion does.
  std::function<std::optional<std::string>(std::span<std::byte* const>)> run;
};

// Lets PyTorch's own code for an operator run, with a task in place of the kernel that it launches.
struct Substitute {
  // Also labels the copies that the code makes.
  const char* label = nullptr;
  std::function<Task()> task;
  // PyTorch splits a very large kernel into several launches. The task replaces them all.
  bool launched = false;
};

class Launcher {
 public:
  virtual cudaError_t Launch(Task task, cudaStream_t stream) = 0;
  // Sets the calling thread's substitute, which may be null, and returns the one before.
  virtual Substitute* Exchange(Substitute* substitute) = 0;

 protected:
  ~Launcher() = default;
};

}  // namespace tidegate::emulated_gpu

extern "C" tidegate::emulated_gpu::Launcher* TidegateEmulatedLauncher();

#endif  // TIDEGATE_TESTS_EMULATED_GPU_LAUNCHER_H_
