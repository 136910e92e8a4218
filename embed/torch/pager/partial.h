// Gives an operator only the piece of a paged weight that it needs.
//
// A weight may be a *stack* of slices along its first dimension, as fused experts are. Each slice
// is a unit on demand in the offloader. A weight may also be a *table*, whose rows are read from
// its home without any of it being loaded. Every other use takes the whole weight.

#ifndef TIDEGATE_EMBED_TORCH_PAGER_PARTIAL_H_
#define TIDEGATE_EMBED_TORCH_PAGER_PARTIAL_H_

#include <cstddef>
#include <optional>

#include "tidegate/torch/pager/arguments.h"
#include "tidegate/torch/pager/paged_storage.h"

namespace tidegate::pytorch {

// The slice of a stack that holds all that the call reads through this view of it, if there is one.
std::optional<size_t> SliceRead(const Call& call, const at::Tensor& view,
                                const PagedStorage& paged);

// mm and addmm. With an empty result they load nothing.
void RunProduct(const Call& call);

// _grouped_mm, or transformers' fallback for it. It loads the slices whose groups have rows, one at
// a time, and the next while one computes.
void RunGroupedProduct(const Call& call);

// embedding, index_select and index. Of a table or a stack, they take only the rows that they pick.
void RunSelection(const Call& call);

}  // namespace tidegate::pytorch

#endif  // TIDEGATE_EMBED_TORCH_PAGER_PARTIAL_H_
