// Scratch storages: what lives at home beside the weights, but outside their budget and their plan.

#ifndef TIDEGATE_EMBED_TORCH_PAGER_SCRATCH_H_
#define TIDEGATE_EMBED_TORCH_PAGER_SCRATCH_H_

#include <c10/core/Storage.h>

#include <cstddef>
#include <memory>

#include "tidegate/torch/pager/pager.h"

namespace tidegate::pytorch {

// Smaller storages are not worth a home, which takes whole pages.
inline constexpr size_t kSmallestScratch = 4096;

// On the CPU it starts as `contents`, or with null as zeros. On a GPU it has none until written.
c10::Storage NewScratch(const std::shared_ptr<Pager>& pager, size_t size, const void* contents);

// A copy of an ordinary storage on the pager's device. It waits for no stream.
c10::Storage ScratchCopy(const std::shared_ptr<Pager>& pager, const c10::Storage& storage);

// Moves an ordinary storage home, with every tensor over it. Nobody may have its address.
void SendHome(const std::shared_ptr<Pager>& pager, const c10::Storage& storage);
// The opposite.
void BringBack(const c10::Storage& storage);

}  // namespace tidegate::pytorch

#endif  // TIDEGATE_EMBED_TORCH_PAGER_SCRATCH_H_
