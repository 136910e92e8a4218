// What a total does for each kind of operator. `next` runs the call as it would be without one.

#ifndef TIDEGATE_EMBED_TORCH_TOTAL_OPERATORS_H_
#define TIDEGATE_EMBED_TORCH_TOTAL_OPERATORS_H_

#include "tidegate/torch/pager/arguments.h"

namespace tidegate::pytorch::total {

using Next = void (*)(const Call&);

// Any operator that is not one of those below.
void RunResident(const Call& call, Next next);
// copy_, by which a checkpoint is loaded into a weight.
void RunResidentCopy(const Call& call, Next next);
// One that treats each element of its lists on its own. If memory is short it runs once for each.
void RunResidentByElement(const Call& call, Next next);
// cat. If memory is short it copies one input at a time.
void RunResidentConcatenation(const Call& call, Next next);
// One of torch.distributed, whose work goes on after it has returned.
void RunResidentCollective(const Call& call, Next next);
// One that takes only its operand's shape, and makes its result through other operators.
void RunAsItIs(const Call& call, Next next);

// Registers kernels for the operators that only a total needs to see: those through which a tensor
// gets memory that no kernel has touched, and record_stream. It cannot be undone. Thread-safe.
void InterceptAllocations();

}  // namespace tidegate::pytorch::total

#endif  // TIDEGATE_EMBED_TORCH_TOTAL_OPERATORS_H_
