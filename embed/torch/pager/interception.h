// Puts the pager in the path of every operator that can read or write a tensor's elements.
//
// It registers a kernel for the BackendSelect key, which every call passes through on every thread,
// just before the device's own kernel. Autograd, autocast, functorch and tensor subclasses have all
// had their turn by then, so the pager sees plain tensors and real work. Unlike a RecordFunction
// observer, a kernel can also fail, replace the arguments, and split the call.

#ifndef TIDEGATE_EMBED_TORCH_PAGER_INTERCEPTION_H_
#define TIDEGATE_EMBED_TORCH_PAGER_INTERCEPTION_H_

#include <ATen/core/dispatch/Dispatcher.h>

namespace tidegate::pytorch {

// Covers the operators that have been defined since the last call. It cannot be undone.
// Thread-safe.
void InterceptOperators();

// Registers one kernel for that key, in place of any other, for the rest of the process.
void Intercept(const c10::OperatorName& name, c10::KernelFunction kernel);

}  // namespace tidegate::pytorch

#endif  // TIDEGATE_EMBED_TORCH_PAGER_INTERCEPTION_H_
