// Says why the calling thread's operator does not fit, and what number would work for it.

#ifndef TIDEGATE_EMBED_TORCH_TOTAL_REFUSALS_H_
#define TIDEGATE_EMBED_TORCH_TOTAL_REFUSALS_H_

#include <cstddef>
#include <string>

#include "tidegate/torch/total/total.h"

namespace tidegate::pytorch::total {

// For a request of `size` bytes that the total has refused.
std::string ExplainTotal(Total& total, size_t size);
// For a weight that its model's budget has no room for. REQUIRES: the total's lock is held.
std::string ExplainBudget(const Model& model, const Buffer& weight);

}  // namespace tidegate::pytorch::total

#endif  // TIDEGATE_EMBED_TORCH_TOTAL_REFUSALS_H_
