// Runs an operator's kernel with ordinary tensors in place of the paged ones.
//
// The paged storages themselves are not touched, so other threads, and arrays that were exported
// from them, never see the address of a device copy.

#ifndef TIDEGATE_EMBED_TORCH_PAGER_STAND_INS_H_
#define TIDEGATE_EMBED_TORCH_PAGER_STAND_INS_H_

#include <functional>

#include "tidegate/torch/pager/arguments.h"

namespace tidegate::pytorch {

// The stand-ins are over device copies, which are leased until the kernel has been submitted.
void RunOnDeviceCopies(const Call& call);

// The stand-ins are over temporary copies outside the budget. Those that were written, or with
// `writes_all` all of them, are copied back after `finish`.
void RunOnTemporaries(
    const Call& call, bool writes_all = false, const std::function<void()>& finish = [] {});

}  // namespace tidegate::pytorch

#endif  // TIDEGATE_EMBED_TORCH_PAGER_STAND_INS_H_
