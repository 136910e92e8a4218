#include "tidegate/torch/total/operators.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/empty_ops.h>
#include <ATen/ops/empty_strided_ops.h>
#include <c10/core/StreamGuard.h>

#include <algorithm>
#include <array>
#include <mutex>
#include <string_view>
#include <utility>
#include <vector>

#include "tidegate/torch/pager/interception.h"
#include "tidegate/torch/pager/kernels.h"
#include "tidegate/torch/pager/storage_link.h"
#include "tidegate/torch/total/home_trimmer.h"
#include "tidegate/torch/total/operation.h"
#include "tidegate/torch/total/weights.h"

namespace tidegate::pytorch::total {
namespace {

uint64_t IdOf(const c10::OperatorHandle& op) { return reinterpret_cast<uintptr_t>(&op.schema()); }

template <typename Visit>
void ForEachStorage(const at::Tensor& tensor, const Visit& visit) {
  const auto visit_dense = [&](const at::Tensor& dense) {
    if (auto* storage = dense.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl())
      visit(*storage);
  };
  if (!tensor.defined() || tensor.is_meta()) return;
  if (tensor.layout() == c10::kStrided || tensor.is_mkldnn() || tensor.is_nested()) {
    visit_dense(tensor);
    return;
  }
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  if (tensor.is_sparse()) {
    for (const at::Tensor& part : {tensor._indices(), tensor._values()}) visit_dense(part);
  } else if (tensor.layout() == c10::kSparseCsr || tensor.layout() == c10::kSparseBsr) {
    for (const at::Tensor& part : {tensor.crow_indices(), tensor.col_indices(), tensor.values()})
      visit_dense(part);
  } else if (tensor.layout() == c10::kSparseCsc || tensor.layout() == c10::kSparseBsc) {
    for (const at::Tensor& part : {tensor.ccol_indices(), tensor.row_indices(), tensor.values()})
      visit_dense(part);
  }
}

// Whether an operator that writes this tensor leaves none of its storage's old contents.
bool Overwrites(const Call& call, const at::Tensor& tensor) {
  constexpr std::array<std::string_view, 5> kOverwriting = {
      "aten::copy_", "aten::zero_", "aten::fill_", "aten::_foreach_copy_", "aten::_foreach_zero_"};
  return std::ranges::find(kOverwriting, call.op.schema().name()) != kOverwriting.end() &&
         tensor.layout() == c10::kStrided && !tensor.is_nested() &&
         tensor.is_non_overlapping_and_dense() && tensor.nbytes() == tensor.storage().nbytes();
}

Access AccessTo(const Call& call, size_t argument, const at::Tensor& tensor) {
  if (Writes(call, argument)) return Overwrites(call, tensor) ? Access::kOverwrite : Access::kWrite;
  const std::string& name = call.op.schema().name();
  // A collective's schema does not say what it writes.
  if (name.starts_with("c10d::")) return name == "c10d::send" ? Access::kRead : Access::kWrite;
  return name.starts_with("aten::") ? Access::kRead : Access::kUndeclared;
}

void AddOperands(const Call& call, Operation& operation) {
  const std::span<c10::IValue> arguments = call.arguments();
  for (size_t i = 0; i < arguments.size(); ++i) {
    ForEachTensor(arguments[i], [&](const at::Tensor& tensor) {
      ForEachStorage(tensor, [&](c10::StorageImpl& storage) {
        if (operation.Follows(storage)) operation.Add(storage, AccessTo(call, i, tensor));
      });
    });
  }
}

void AddResults(const Call& call, Operation& operation) {
  for (const c10::IValue& result : call.results()) {
    ForEachTensor(result, [&](const at::Tensor& tensor) {
      ForEachStorage(tensor, [&](c10::StorageImpl& storage) { operation.AddResult(storage); });
    });
  }
}

// Runs the operator on the meta device. Returns zero if it cannot.
size_t SizeOfResults(const c10::OperatorHandle& op, torch::jit::Stack stack) {
  if (!op.schema().name().starts_with("aten::") || op.schema().is_mutable()) return 0;
  size_t bytes = 0;
  try {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    for (c10::IValue& argument : stack) {
      if (argument.isDevice()) argument = c10::Device(c10::kMeta);
      ReplaceTensors(argument, [](const at::Tensor& tensor) {
        if (!tensor.defined()) return tensor;
        return tensor.new_empty_strided(tensor.sizes(), tensor.strides(),
                                        tensor.options().device(c10::kMeta));
      });
    }
    op.callBoxed(stack);
    for (const c10::IValue& result : stack)
      ForEachTensor(result, [&](const at::Tensor& t) { bytes += t.defined() ? t.nbytes() : 0; });
  } catch (const std::exception&) {
    return 0;
  }
  return bytes;
}

// That of the first tensor that is under one, or null.
Total* TotalOf(std::span<const c10::IValue> values) {
  Total* total = nullptr;
  for (const c10::IValue& value : values) {
    ForEachTensor(value, [&](const at::Tensor& tensor) {
      if (total == nullptr && tensor.defined()) total = Total::Of(tensor.device());
    });
  }
  return total;
}

// Whether the call should run in parts. Its results are taken to be as large as its first list.
bool IsShortOfRoom(const Call& call) {
  Total* const total = TotalOf(call.arguments().first(1));
  size_t bytes = 0;
  ForEachTensor(call.arguments().front(), [&](const at::Tensor& tensor) {
    ForEachStorage(tensor, [&](c10::StorageImpl& storage) { bytes += storage.nbytes(); });
  });
  return total != nullptr && !total->HasRoomFor(call.op.schema().returns().empty() ? 0 : bytes);
}

template <typename Make>
at::Tensor MakeEmpty(std::string_view name, const Make& make) {
  if (!Operation::MayAttach()) return make();
  Operation operation(name, reinterpret_cast<uintptr_t>(name.data()));
  operation.Begin();
  at::Tensor made = make();
  ForEachStorage(made, [&](c10::StorageImpl& storage) { operation.AddResult(storage); });
  operation.End();
  return made;
}

// These two replace kernels of PyTorch's, and like those they choose the device's key.
at::Tensor Empty(c10::SymIntArrayRef size, std::optional<c10::ScalarType> dtype,
                 std::optional<c10::Layout> layout, std::optional<c10::Device> device,
                 std::optional<bool> pinned, std::optional<c10::MemoryFormat> format) {
  return MakeEmpty("aten::empty", [&] {
    const c10::DispatchKeySet keys(c10::computeDispatchKey(dtype, layout, device));
    return at::_ops::empty_memory_format::redispatch(keys, size, dtype, layout, device, pinned,
                                                     format);
  });
}

at::Tensor EmptyStrided(c10::SymIntArrayRef size, c10::SymIntArrayRef strides,
                        std::optional<c10::ScalarType> dtype, std::optional<c10::Layout> layout,
                        std::optional<c10::Device> device, std::optional<bool> pinned) {
  return MakeEmpty("aten::empty_strided", [&] {
    const c10::DispatchKeySet keys(c10::computeDispatchKey(dtype, layout, device));
    return at::_ops::empty_strided::redispatch(keys, size, strides, dtype, layout, device, pinned);
  });
}

// torch.load() fills a storage first, and gives it a tensor afterwards.
void SetStorage(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const Call call = {op, keys, *stack};
  Operation operation(op.schema().name(), /*op=*/0);
  operation.Begin();
  call.RunKernel();
  AddResults(call, operation);
  operation.End();
}

// The stream may use the tensor through a kernel that is no operator.
void RecordStream(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) {
  const Call call = {op, keys, *stack};
  const c10::StreamGuard on_stream(call.arguments()[1].toStream());
  RunResident(call, [](const Call& same) { same.RunKernel(); });
}

// A storage that shared its block with another could not move.
void LazyClone(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const Call call = {op, keys, *stack};
  if (TotalOf(call.arguments()) == nullptr) {
    call.RunKernel();
    return;
  }
  const at::Tensor source = torch::jit::pop(*stack).toTensor();
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  stack->emplace_back(source.new_empty({0}).set_(BytesOf(source.storage()).clone().storage(),
                                                 source.storage_offset(), source.sizes(),
                                                 source.strides()));
}

}  // namespace

void RunResident(const Call& call, Next next) {
  Operation operation(call.op.schema().name(), IdOf(call.op));
  AddOperands(call, operation);
  // Only a large operator can fail to fit, and the kernel consumes its arguments.
  if (operation.is_outermost() && operation.IsLarge()) {
    const std::span<c10::IValue> arguments = call.arguments();
    operation.SetEstimate(
        [&op = call.op, copy = torch::jit::Stack(arguments.begin(), arguments.end())] {
          return SizeOfResults(op, copy);
        });
  }
  operation.Begin();
  next(call);
  if (operation.is_outermost()) AddResults(call, operation);
  operation.End();
}

void RunResidentCopy(const Call& call, Next next) {
  const at::Tensor source = call.arguments()[1].toTensor();
  RunResident(call, next);
  // safetensors maps its file, which would stay in memory until the last tensor has been copied.
  if (!source.is_cpu() || !source.has_storage() || source.storage().resizable() ||
      source.layout() != c10::kStrided || !source.is_contiguous())
    return;
  const at::Tensor& target = call.results().front().toTensor();
  Total* const total = target.is_cpu() && target.has_storage() ? Total::Of(c10::kCPU) : nullptr;
  if (total != nullptr && IsWeightShortOfRoom(*total, *target.storage().unsafeGetStorageImpl()))
    PageOut({static_cast<const std::byte*>(source.const_data_ptr()), source.nbytes()});
}

void RunResidentByElement(const Call& call, Next next) {
  if (!IsShortOfRoom(call)) {
    RunResident(call, next);
    return;
  }
  const auto is_large = [](const at::Tensor& tensor) {
    bool large = false;
    ForEachStorage(tensor, [&](auto& storage) { large = storage.nbytes() >= kSmallestMovable; });
    return large;
  };
  SplitByElement(call, is_large,
                 [=](const Call& part, bool /*alone*/) { RunResident(part, next); });
}

void RunResidentConcatenation(const Call& call, Next next) {
  Total* const total = TotalOf(call.arguments());
  size_t bytes = 0;
  ForEachTensor(call.arguments().front(), [&](const at::Tensor& tensor) {
    ForEachStorage(tensor, [&](c10::StorageImpl& storage) { bytes += storage.nbytes(); });
  });
  if (total == nullptr || bytes < total->limit() / 4 || !ConcatenateOneByOne(call))
    RunResident(call, next);
}

void RunResidentCollective(const Call& call, Next next) {
  const std::string& name = call.op.schema().name();
  Operation operation(name, IdOf(call.op));
  AddOperands(call, operation);
  operation.Begin();
  next(call);
  const bool waitable = name != "c10d::send" && !name.starts_with("c10d::recv");
  for (const c10::IValue& work : call.results()) {
    if (!work.isObject()) continue;
    operation.ForEachPart([&](Total& total, const PinnedBuffers& pinned) {
      std::vector<std::shared_ptr<Buffer>> buffers;
      for (const PinnedBuffer& one : pinned) buffers.push_back(one.buffer);
      const std::scoped_lock lock(total.lock());
      total.holds().AddCollective(std::move(buffers), work, waitable);
    });
  }
  operation.End();
}

void RunAsItIs(const Call& call, Next next) { next(call); }

void InterceptAllocations() {
  static std::once_flag once;
  std::call_once(once, [] {
    using c10::KernelFunction;
    Intercept({"aten::empty", "memory_format"},
              KernelFunction::makeFromUnboxedFunction(TORCH_FN(Empty)));
    Intercept({"aten::empty_strided", ""},
              KernelFunction::makeFromUnboxedFunction(TORCH_FN(EmptyStrided)));
    for (const char* overload : {"source_Storage", "source_Storage_storage_offset"})
      Intercept({"aten::set_", overload}, KernelFunction::makeFromBoxedFunction<SetStorage>());
    Intercept({"aten::record_stream", ""}, KernelFunction::makeFromBoxedFunction<RecordStream>());
    Intercept({"aten::_lazy_clone", ""}, KernelFunction::makeFromBoxedFunction<LazyClone>());
  });
}

}  // namespace tidegate::pytorch::total
