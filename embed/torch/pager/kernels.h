// What the pager does for each kind of operator that has a paged operand.

#ifndef TIDEGATE_EMBED_TORCH_PAGER_KERNELS_H_
#define TIDEGATE_EMBED_TORCH_PAGER_KERNELS_H_

#include <c10/util/FunctionRef.h>

#include "tidegate/torch/pager/arguments.h"

namespace tidegate::pytorch {

// Runs an operator over lists in parts. An element with a tensor that `needs_room` is a part alone,
// and runs of the others stay together.
void SplitByElement(const Call& call, c10::function_ref<bool(const at::Tensor&)> needs_room,
                    c10::function_ref<void(const Call&, bool alone)> run);
// Runs cat as one copy for each input. Returns false, having done nothing, if it cannot.
bool ConcatenateOneByOne(const Call& call);

// Any operator that is not one of those below.
void RunPaged(const Call& call);

// One that treats each element of its lists on its own, as optimizers' _foreach_ and _fused_
// operators do. It runs once for each element that is paged, and its results live at home.
void RunElementByElement(const Call& call);

// cat, which DDP and parameters_to_vector() give every parameter. It copies one input at a time.
void RunConcatenation(const Call& call);

// Whether the calling thread is inside the step of a torch.optim optimizer.
inline thread_local bool in_optimizer_step = false;

// zeros_like and clone, with which optimizers make their state. On a GPU that lives at home.
void RunZerosLike(const Call& call);
void RunClone(const Call& call);

// resize_. On a GPU the storage first leaves the pager, until the model is next called.
void RunResize(const Call& call);

// One of torch.distributed, whose work goes on after it has returned.
void RunCollective(const Call& call);

}  // namespace tidegate::pytorch

#endif  // TIDEGATE_EMBED_TORCH_PAGER_KERNELS_H_
