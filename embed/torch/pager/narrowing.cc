#include "tidegate/torch/pager/narrowing.h"

#include <ATen/core/LegacyTypeDispatch.h>

#include <algorithm>
#include <array>
#include <optional>
#include <string_view>
#include <utility>

namespace tidegate::pytorch {
namespace {

// These and the pointwise operators read no byte outside their views. Not all do: select_scatter,
// for one, copies its operand's whole storage.
constexpr std::array<std::string_view, 11> kStayInTheirViews = {
    "aten::mm",    "aten::addmm",      "aten::bmm",        "aten::baddbmm",
    "aten::mv",    "aten::addmv",      "aten::copy_",      "aten::_to_copy",
    "aten::clone", "aten::_scaled_mm", "aten::_grouped_mm"};

std::vector<int64_t> ValuesOf(const at::Tensor& integers) {
  const at::Tensor host = integers.to(c10::kCPU, c10::kLong, /*non_blocking=*/false, /*copy=*/true,
                                      c10::MemoryFormat::Contiguous);
  // Under a total, asking for the mutable address is what keeps the copy in place.
  const auto* const values = host.mutable_data_ptr<int64_t>();
  return {values, values + host.numel()};
}

// A tensor with the shape, the type and the device of `like`.
at::Tensor WithValues(const at::Tensor& like, std::span<const int64_t> values) {
  const at::Tensor host =
      like.new_empty(like.sizes(), at::TensorOptions(c10::kCPU).dtype(c10::kLong));
  std::ranges::copy(values, host.mutable_data_ptr<int64_t>());
  return host.to(like.options());
}

bool IsIntegers(const at::Tensor& tensor) {
  return tensor.defined() && tensor.layout() == c10::kStrided && !tensor.is_nested() &&
         (tensor.scalar_type() == c10::kLong || tensor.scalar_type() == c10::kInt);
}

// Calls the operator once for each group. Like the whole call, it leaves later rows unwritten.
void MultiplyOneByOne(const Call& call, const Groups& groups,
                      c10::function_ref<void(const Call&)> run) {
  const torch::jit::Stack arguments = torch::jit::pop(call.stack, call.arguments().size());
  const at::Tensor& input = arguments[0].toTensor();
  const at::Tensor ends =
      WithValues(arguments[2].toTensor().narrow(0, 0, std::ssize(groups.lengths)), groups.lengths);
  at::Tensor result;
  for (int64_t i = 0; i < std::ssize(groups.numbers); ++i) {
    torch::jit::Stack stack = arguments;
    stack[0] = input.narrow(0, groups.starts[i], groups.lengths[i]);
    stack[1] = arguments[1].toTensor().narrow(0, groups.numbers[i], 1);
    stack[2] = ends.narrow(0, i, 1);
    run({call.op, call.keys, stack});
    const at::Tensor& rows = stack.front().toTensor();
    if (!result.defined())
      result = rows.new_empty_strided({input.size(0), rows.size(1)}, rows.strides());
    result.narrow(0, groups.starts[i], groups.lengths[i]).copy_(rows);
  }
  call.stack.emplace_back(std::move(result));
}

// The place of the indices among the call's arguments, and the indices.
struct Selection {
  size_t place = 0;
  at::Tensor indices;
  // Only `index` takes them in a list, and lets negative ones count from the end.
  bool in_list = false;
};

// Unset unless the call picks rows of its first argument by their numbers.
std::optional<Selection> SelectionOf(const Call& call) {
  const std::span<const c10::IValue> arguments = call.arguments();
  const at::Tensor& source = arguments[0].toTensor();
  if (source.dim() < 2 || source.numel() == 0 || !source.is_contiguous()) return std::nullopt;
  Selection selection = {.place = 1, .in_list = arguments[1].isList()};
  if (arguments[1].isInt()) {
    if (arguments[1].toInt() != 0 && arguments[1].toInt() != -source.dim()) return std::nullopt;
    selection.place = 2;
  }
  const c10::IValue& given = arguments[selection.place];
  if (selection.in_list && given.toListRef().size() != 1) return std::nullopt;
  const c10::IValue& indices = selection.in_list ? given.toListRef().front() : given;
  if (!indices.isTensor() || !IsIntegers(indices.toTensor())) return std::nullopt;
  selection.indices = indices.toTensor();
  // The result of `index` is laid out like its indices.
  if (selection.in_list && selection.indices.dim() > 1 && !selection.indices.is_contiguous())
    return std::nullopt;
  return selection;
}

// Returns the distinct rows in order, and turns each index into its row's place among them.
std::vector<int64_t> Renumber(std::vector<int64_t>& indices, int64_t count, bool wraps) {
  for (int64_t& index : indices) {
    TORCH_CHECK_INDEX(index < count && index >= (wraps ? -count : 0),
                      "index out of range in self: index ", index,
                      " is out of bounds for dimension 0 with size ", count);
    if (index < 0) index += count;
  }
  std::vector<int64_t> rows = indices;
  std::ranges::sort(rows);
  rows.erase(std::ranges::unique(rows).begin(), rows.end());
  for (int64_t& index : indices) index = std::ranges::lower_bound(rows, index) - rows.begin();
  return rows;
}

}  // namespace

ByteRange RangeOf(const at::Tensor& view) {
  int64_t elements = 1;
  for (int64_t dim = 0; dim < view.dim(); ++dim)
    elements += (view.size(dim) - 1) * view.stride(dim);
  return {view.storage_offset() * view.itemsize(),
          view.numel() > 0 ? elements * view.itemsize() : 0};
}

bool StaysInItsViews(const Call& call) {
  const std::string& name = call.op.schema().name();
  return (name.starts_with("aten::") && call.op.hasTag(at::Tag::pointwise)) ||
         std::ranges::find(kStayInTheirViews, name) != kStayInTheirViews.end();
}

void NarrowEmptyProduct(const Call& call, c10::function_ref<bool(const at::Tensor&)> is_costly) {
  const std::span<c10::IValue> operands =
      call.arguments().first(call.op.schema().name() == "aten::mm" ? 2 : 3);
  const at::Tensor& left = operands[operands.size() - 2].toTensor();
  const at::Tensor& right = operands.back().toTensor();
  const auto is_matrix = [](const at::Tensor& tensor) {
    return tensor.dim() == 2 && !tensor.is_nested() &&
           !tensor.unsafeGetTensorImpl()->has_symbolic_sizes_strides();
  };
  if (!is_matrix(left) || !is_matrix(right) || (left.size(0) > 0 && right.size(1) > 0)) return;
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  for (c10::IValue& operand : operands) {
    const at::Tensor& tensor = operand.toTensor();
    if (is_costly(tensor)) operand = tensor.new_empty({}).expand(tensor.sizes());
  }
}

void NarrowSelection(const Call& call,
                     c10::function_ref<at::Tensor(std::span<const int64_t> rows)> read) {
  const std::optional<Selection> selection = SelectionOf(call);
  if (!selection) return;
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  std::vector<int64_t> indices = ValuesOf(selection->indices);
  at::Tensor chosen =
      read(Renumber(indices, call.arguments()[0].toTensor().size(0), selection->in_list));
  if (!chosen.defined()) return;
  call.arguments()[0] = std::move(chosen);
  ReplaceTensors(call.arguments()[selection->place],
                 [&](const at::Tensor& original) { return WithValues(original, indices); });
}

at::Tensor NewRows(const at::Tensor& source, size_t count, c10::Device device) {
  std::vector<int64_t> sizes = source.sizes().vec();
  // A kernel may refuse a source with no rows, even if none is asked for.
  sizes[0] = std::max<int64_t>(static_cast<int64_t>(count), 1);
  return source.new_empty(sizes, at::TensorOptions(device));
}

Groups GroupsOf(const Call& call) {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  const std::span<const c10::IValue> arguments = call.arguments();
  const at::Tensor& input = arguments[0].toTensor();
  const at::Tensor& stack = arguments[1].toTensor();
  if (input.dim() != 2 || stack.dim() != 3 || !arguments[2].isTensor()) return {};
  const at::Tensor& offsets = arguments[2].toTensor();
  if (!IsIntegers(offsets) || offsets.dim() != 1 || offsets.numel() != stack.size(0)) return {};
  Groups groups;
  int64_t number = 0;
  int64_t start = 0;
  for (const int64_t end : ValuesOf(offsets)) {
    if (end < start || end > input.size(0)) return {};
    if (end > start) {
      groups.numbers.push_back(number);
      groups.starts.push_back(start);
      groups.lengths.push_back(end - start);
    }
    ++number;
    start = end;
  }
  return groups;
}

void MultiplyByGroup(const Call& call, const Groups& groups,
                     c10::function_ref<void(const Call&)> run) {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  const at::Tensor& input = call.arguments()[0].toTensor();
  if (input.is_cpu() || call.op.schema().name() != "aten::_grouped_mm") {
    // These kernels call mm for each group, and touch no element themselves.
    call.RunKernel();
  } else if (!groups.numbers.empty() && input.stride(1) == 1) {
    MultiplyOneByOne(call, groups, run);
  } else {
    run(call);
  }
}

}  // namespace tidegate::pytorch
