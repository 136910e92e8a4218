// The tensors in an operator's arguments and results, and which of them it writes.

#ifndef TIDEGATE_EMBED_TORCH_PAGER_ARGUMENTS_H_
#define TIDEGATE_EMBED_TORCH_PAGER_ARGUMENTS_H_

#include <ATen/core/dispatch/Dispatcher.h>

#include <cstddef>
#include <span>
#include <utility>

namespace tidegate::pytorch {

// One call of an operator, on its way from the BackendSelect key to the device's kernel.
struct Call {
  // Before the kernel has run.
  std::span<c10::IValue> arguments() const { return Last(op.schema().arguments().size()); }
  // After it.
  std::span<c10::IValue> results() const { return Last(op.schema().returns().size()); }
  void RunKernel() const {
    constexpr c10::DispatchKeySet kBelow(c10::DispatchKeySet::FULL_AFTER,
                                         c10::DispatchKey::BackendSelect);
    op.redispatchBoxed(keys & kBelow, &stack);
  }
  std::span<c10::IValue> Last(size_t count) const { return std::span(stack).last(count); }

  const c10::OperatorHandle& op;
  c10::DispatchKeySet keys;
  torch::jit::Stack& stack;
};

// Calls `visit` with the value if that is a tensor, or with each tensor in it if it is a list.
template <typename Visit>
void ForEachTensor(const c10::IValue& value, const Visit& visit) {
  if (value.isTensor()) {
    visit(value.toTensor());
  } else if (value.isList()) {
    for (const c10::IValue& item : value.toListRef()) ForEachTensor(item, visit);
  }
}

// The same tensors, for a loop. They are valid for as long as the value is.
inline c10::SmallVector<const at::Tensor*, 2> TensorsIn(const c10::IValue& value) {
  c10::SmallVector<const at::Tensor*, 2> tensors;
  ForEachTensor(value, [&](const at::Tensor& tensor) { tensors.push_back(&tensor); });
  return tensors;
}

// Puts `replace(tensor)` in the place of each. A list is copied, since its caller still has it.
template <typename Replace>
void ReplaceTensors(c10::IValue& value, const Replace& replace) {
  if (value.isTensor()) {
    value = replace(value.toTensor());
  } else if (value.isList() && !value.isIntList()) {
    c10::impl::GenericList list(value.toList().elementType());
    for (c10::IValue item : value.toListRef()) {
      ReplaceTensors(item, replace);
      list.push_back(std::move(item));
    }
    value = list;
  }
}

bool AnyPaged(std::span<const c10::IValue> values);

// Throws if a tensor's memory maps a checkpoint that has been changed in place. It is for a kernel
// that reads homes with no loan.
void CheckHomes(std::span<const c10::IValue> values);

// Whether the call may write its argument at this place.
bool Writes(const Call& call, size_t argument);

}  // namespace tidegate::pytorch

#endif  // TIDEGATE_EMBED_TORCH_PAGER_ARGUMENTS_H_
