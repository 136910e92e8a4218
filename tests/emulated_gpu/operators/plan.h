// What an operator will return, which the host must know before the operator has run.
//
// It comes from a dry run of the CPU's kernel on dummy tensors. So the layouts are exactly those of
// the real run, and a bad argument raises at the call, as it does on a GPU. Plans are cached by the
// operands' layouts and the other arguments. Thread-safe.

#ifndef TIDEGATE_TESTS_EMULATED_GPU_OPERATORS_PLAN_H_
#define TIDEGATE_TESTS_EMULATED_GPU_OPERATORS_PLAN_H_

#include <memory>
#include <vector>

#include "tidegate/tests/emulated_gpu/operators/call.h"
#include "tidegate/tests/emulated_gpu/operators/frame.h"

namespace tidegate::emulated_gpu {

struct Plan {
  // From what Call::Compute() returned, and the tensors that it left.
  Plan(const Call& call, Frame results, const Tensors& tensors);

  Frame results;
  // Of the operands, which the operator may have resized, and then of the new tensors.
  std::vector<Layout> layouts;
};

// Null if the results' shapes depend on the data, or some are no tensors. A GPU's kernel for such
// an operator also makes the host wait. Throws what the dry run throws.
std::shared_ptr<const Plan> PlanAhead(const Call& call);

}  // namespace tidegate::emulated_gpu

#endif  // TIDEGATE_TESTS_EMULATED_GPU_OPERATORS_PLAN_H_
