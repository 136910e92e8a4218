// Builds the task that stands in for an operator's kernel: the memory that it needs, what it
// declares to the race checker, and the work on the stream's thread.

#ifndef TIDEGATE_TESTS_EMULATED_GPU_OPERATORS_TASK_BUILDER_H_
#define TIDEGATE_TESTS_EMULATED_GPU_OPERATORS_TASK_BUILDER_H_

#include <ATen/cuda/PhiloxCudaState.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "tidegate/tests/emulated_gpu/launcher.h"
#include "tidegate/tests/emulated_gpu/operators/frame.h"

namespace tidegate::emulated_gpu {

class TaskBuilder {
 public:
  // Gets a CPU tensor for each one that was added, and a seed. It runs inside a CpuScope, and
  // whatever it throws fails the device.
  using Work = std::function<void(const Tensors& tensors, uint64_t seed)>;

  explicit TaskBuilder(std::string label) { task_.footprint.label = std::move(label); }

  // Keeps only the address and the layout.
  void AddDeviceTensor(const at::Tensor& tensor, bool written);
  void AddHostTensor(at::Tensor tensor);
  // The seed then follows the CUDA generator, also from one replay of a graph to the next.
  void SeedFrom(const at::PhiloxCudaState& state);

  Task Build(Work work) &&;

 private:
  struct Entry {
    Layout layout;
    at::Tensor host;
  };

  Task task_;
  // One for each of the task's ranges.
  std::vector<Entry> entries_;
  std::optional<at::PhiloxCudaState> random_;
};

// Waits for the work that is running, and makes all later work do nothing. Streams outlive the
// interpreter, but PyTorch's kernels may not run while its static objects are destroyed.
void StopWork();

}  // namespace tidegate::emulated_gpu

#endif  // TIDEGATE_TESTS_EMULATED_GPU_OPERATORS_TASK_BUILDER_H_
