// Rewrites calls that need only some of a large operand, so that they take no more than that.
//
// It knows operators, and not where the operand lives: a budget and a total each bring the pieces
// in their own way. On a GPU the host waits for the indices or the offsets that it has to read.

#ifndef TIDEGATE_EMBED_TORCH_PAGER_NARROWING_H_
#define TIDEGATE_EMBED_TORCH_PAGER_NARROWING_H_

#include <c10/util/FunctionRef.h>

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "tidegate/torch/pager/arguments.h"

namespace tidegate::pytorch {

// A copy of some bytes of a storage keeps their place relative to a multiple of this, since a
// kernel's rounding can depend on its operands' alignment.
inline constexpr size_t kPieceAlignment = 256;

struct ByteRange {
  size_t end() const { return start + size; }

  size_t start = 0;
  size_t size = 0;
};

// The bytes of its storage from a strided view's first element to its last.
ByteRange RangeOf(const at::Tensor& view);

// Whether the operator reads no byte outside its operands' views.
bool StaysInItsViews(const Call& call);

// For mm and addmm. Some mixtures call every expert, also with no tokens. If the result is empty,
// this replaces each operand that `is_costly` with one that has its shape and a single element.
void NarrowEmptyProduct(const Call& call, c10::function_ref<bool(const at::Tensor&)> is_costly);

// For embedding, index_select and index. If the call picks rows of its first argument, it gets the
// result of `read` in place of that, and indices into it. `read` is given the distinct rows in
// order. It returns them in a tensor from NewRows(), or an undefined one to leave the call alone.
void NarrowSelection(const Call& call,
                     c10::function_ref<at::Tensor(std::span<const int64_t> rows)> read);
at::Tensor NewRows(const at::Tensor& source, size_t count, c10::Device device);

// Those groups of a grouped product that have rows.
struct Groups {
  std::vector<int64_t> numbers;
  std::vector<int64_t> starts;
  std::vector<int64_t> lengths;
};

// For _grouped_mm, and transformers' fallback for it. There are none unless the call multiplies a
// matrix by a stack of matrices, at offsets that are valid.
Groups GroupsOf(const Call& call);

// Runs a grouped product so that each operator within it takes a single group's matrix. `run` is
// for calls of the same operator: one for each group, or if it cannot be split, the whole.
void MultiplyByGroup(const Call& call, const Groups& groups,
                     c10::function_ref<void(const Call&)> run);

}  // namespace tidegate::pytorch

#endif  // TIDEGATE_EMBED_TORCH_PAGER_NARROWING_H_
