// One call of an operator on the emulated GPU, and how the CPU's kernel computes it.

#ifndef TIDEGATE_TESTS_EMULATED_GPU_OPERATORS_CALL_H_
#define TIDEGATE_TESTS_EMULATED_GPU_OPERATORS_CALL_H_

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "tidegate/tests/emulated_gpu/operators/frame.h"

namespace tidegate::emulated_gpu {

struct Operand {
  Layout layout;
  bool written = false;
  // A CPU tensor is passed by value, as a kernel's parameters are. Undefined for a device tensor.
  at::Tensor host;
};

// It holds no device tensor and no Python object, so any thread may use and destroy it.
struct Call {
  // Appends the distinct tensors of `arguments` to the empty `tensors`, in the order of `operands`.
  Call(const c10::OperatorHandle& op, Stack arguments, Tensors& tensors);

  // Runs the CPU's kernel on CPU tensors that stand for the operands. Returns the results, and
  // appends the new ones to `tensors`. REQUIRES: a CpuScope.
  Frame Compute(Tensors& tensors, uint64_t seed) const;

  c10::OperatorHandle op;
  Frame frame;
  std::vector<Operand> operands;
  // The index of the argument that takes a random generator.
  std::optional<size_t> generator;
};

// Hides this thread's work on the CPU from autograd, autocast, Python's modes, the profiler and the
// warning handler.
class CpuScope {
 public:
  CpuScope();

 private:
  c10::impl::ForceDispatchKeyGuard keys_;
  at::DisableRecordFunctionGuard observers_;
  c10::WarningUtils::WarningHandlerGuard warnings_;
};

}  // namespace tidegate::emulated_gpu

#endif  // TIDEGATE_TESTS_EMULATED_GPU_OPERATORS_CALL_H_
