#include "tidegate/torch/pager/partial.h"

#include <cstdint>
#include <span>
#include <vector>

#include "tidegate/torch/pager/derived.h"
#include "tidegate/torch/pager/kernels.h"
#include "tidegate/torch/pager/narrowing.h"
#include "tidegate/torch/pager/stand_ins.h"
#include "tidegate/torch/pager/storage_link.h"

namespace tidegate::pytorch {
namespace {

// The stack of which `tensor` is a run of slices, or null.
PagedStorage* StackBehind(const at::Tensor& tensor) {
  const auto* const paged = FindPaged(tensor);
  const size_t slice = paged != nullptr ? (*paged)->slice_size() : 0;
  const bool is_stack =
      slice > 0 && tensor.dim() > 1 && tensor.stride(0) * tensor.itemsize() == slice;
  return is_stack ? paged->get() : nullptr;
}

void PrefetchSlices(const at::Tensor& stack, PagedStorage& paged, std::span<const int64_t> slices) {
  if (slices.size() < 2 || IsExposed(*stack.storage().unsafeGetStorageImpl())) return;
  const size_t first = RangeOf(stack).start / paged.slice_size();
  for (const int64_t slice : slices) paged.PrefetchSlice(first + slice);
}

at::Tensor CopySlices(const at::Tensor& stack, PagedStorage& paged, std::span<const int64_t> rows) {
  PrefetchSlices(stack, paged, rows);
  at::Tensor chosen = NewRows(stack, rows.size(), stack.device());
  for (int64_t i = 0; i < std::ssize(rows); ++i)
    chosen.select(0, i).copy_(stack.select(0, rows[i]));
  return chosen;
}

// Undefined if the table's contents cannot be read through the offloader now.
at::Tensor ReadTableRows(const at::Tensor& table, PagedStorage& paged,
                         std::span<const int64_t> rows) {
  const size_t row_size = table.nbytes() / table.size(0);
  if (RangeOf(table).start % row_size != 0) return {};
  std::vector<uint64_t> numbers(rows.begin(), rows.end());
  for (uint64_t& number : numbers) number += RangeOf(table).start / row_size;
  const at::Tensor chosen = NewRows(table, rows.size(), c10::kCPU);
  if (!paged.ReadRows(row_size, numbers, chosen.mutable_data_ptr())) return {};
  return chosen.to(table.device());
}

void MultiplySlices(const Call& call) {
  const at::Tensor weights = call.arguments()[1].toTensor();
  PagedStorage* const stack = StackBehind(weights);
  if (stack == nullptr && StackBehind(call.arguments()[0].toTensor()) == nullptr) {
    RunOnDeviceCopies(call);
    return;
  }
  const Groups groups = stack != nullptr ? GroupsOf(call) : Groups();
  if (stack != nullptr) PrefetchSlices(weights, *stack, groups.numbers);
  MultiplyByGroup(call, groups, [](const Call& group) { RunOnDeviceCopies(group); });
}

void SelectRows(const Call& call) {
  const at::Tensor source = call.arguments()[0].toTensor();
  const auto* const paged = FindPaged(source);
  if (PagedStorage* const stack = StackBehind(source)) {
    NarrowSelection(call, [&](auto rows) { return CopySlices(source, *stack, rows); });
  } else if (paged != nullptr && (*paged)->is_table()) {
    NarrowSelection(call, [&](auto rows) { return ReadTableRows(source, **paged, rows); });
  }
  RunOnDeviceCopies(call);
}

}  // namespace

std::optional<size_t> SliceRead(const Call& call, const at::Tensor& view,
                                const PagedStorage& paged) {
  const size_t slice = paged.slice_size();
  if (slice == 0) return std::nullopt;
  const ByteRange range = RangeOf(view);
  // An exposed stack is on the device already, and a raw kernel may be writing it there.
  if (range.size == 0 || range.start / slice != (range.end() - 1) / slice ||
      !StaysInItsViews(call) || IsExposed(*view.storage().unsafeGetStorageImpl()))
    return std::nullopt;
  return range.start / slice;
}

void RunProduct(const Call& call) {
  NarrowEmptyProduct(call, [](const at::Tensor& tensor) { return FindPaged(tensor) != nullptr; });
  RunPaged(call);
}

void RunGroupedProduct(const Call& call) { DerivedStorages::Get().Follow(call, MultiplySlices); }

void RunSelection(const Call& call) { DerivedStorages::Get().Follow(call, SelectRows); }

}  // namespace tidegate::pytorch
