#include "tidegate/torch/pager/kernels.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/class_type.h>
#include <ATen/core/function.h>

#include <algorithm>
#include <memory>
#include <utility>
#include <vector>

#include "tidegate/torch/pager/derived.h"
#include "tidegate/torch/pager/scratch.h"
#include "tidegate/torch/pager/stand_ins.h"
#include "tidegate/torch/pager/storage_link.h"

namespace tidegate::pytorch {
namespace {

// That of the first paged tensor. REQUIRES: there is one.
std::shared_ptr<Pager> PagerOf(std::span<const c10::IValue> values) {
  std::shared_ptr<Pager> pager;
  for (const c10::IValue& value : values) {
    ForEachTensor(value, [&](const at::Tensor& tensor) {
      const auto* const paged = FindPaged(tensor);
      if (paged != nullptr && pager == nullptr) pager = (*paged)->pager();
    });
  }
  return pager;
}

// An operator's new results are safe to move, since nobody has their addresses yet.
void SendResultsHome(const Call& call, const std::shared_ptr<Pager>& pager) {
  if (pager->inherited() || pager->retired()) return;
  for (const c10::IValue& result : call.results()) {
    ForEachTensor(result, [&](const at::Tensor& tensor) {
      if (tensor.has_storage() && tensor.storage().use_count() == 1 && !FindPaged(tensor) &&
          tensor.device() == pager->device() && tensor.storage().nbytes() >= kSmallestScratch)
        SendHome(pager, tensor.storage());
    });
  }
}

bool IsOptimizerStateOnGpu(const Pager& pager) { return in_optimizer_step && !pager.on_host(); }

// The arguments for the elements from `first` to just before `end`, of `count` in all.
torch::jit::Stack Slice(const Call& call, const torch::jit::Stack& arguments, size_t first,
                        size_t end, size_t count) {
  torch::jit::Stack slice = arguments;
  for (size_t i = 0; i < slice.size(); ++i) {
    const c10::Argument& declared = call.op.schema().arguments()[i];
    if (slice[i].isList() && slice[i].toListRef().size() == count) {
      c10::impl::GenericList list(slice[i].toList().elementType());
      for (const c10::IValue& item : slice[i].toListRef().slice(first, end - first))
        list.push_back(item);
      slice[i] = list;
    } else if (slice[i].isTensor() && declared.name() == "scalars") {
      slice[i] = slice[i].toTensor().slice(0, first, end);
    }
  }
  return slice;
}

bool RunsAlone(const torch::jit::Stack& arguments, size_t index, size_t count,
               c10::function_ref<bool(const at::Tensor&)> needs_room) {
  return std::ranges::any_of(arguments, [&](const c10::IValue& argument) {
    if (!argument.isList() || argument.toListRef().size() != count) return false;
    const c10::IValue& element = argument.toListRef()[index];
    return element.isTensor() && needs_room(element.toTensor());
  });
}

// Whether cat's result is plainly contiguous, and of its inputs' type.
bool IsPlainConcatenation(const std::vector<at::Tensor>& inputs, int64_t dim) {
  const at::Tensor& first = inputs.front();
  return dim >= 0 && dim < first.dim() &&
         std::ranges::all_of(
             inputs,
             [&](const at::Tensor& input) {
               return input.layout() == c10::kStrided && !input.is_quantized() &&
                      input.dtype() == first.dtype() && input.device() == first.device() &&
                      input.dim() == first.dim() &&
                      input.suggest_memory_format() == c10::MemoryFormat::Contiguous &&
                      input.sizes().slice(0, dim) == first.sizes().slice(0, dim) &&
                      input.sizes().slice(dim + 1) == first.sizes().slice(dim + 1);
             });
}

// A collective returns a Work, unless it is already ordered on the current stream.
void AwaitWork(const Call& call) {
  for (const c10::IValue& result : call.results()) {
    if (!result.isObject()) continue;
    const c10::ivalue::Object& work = result.toObjectRef();
    if (work.getSlot(0).toCapsule() != nullptr) work.type()->getMethod("wait")({result});
  }
}

}  // namespace

void RunPaged(const Call& call) { DerivedStorages::Get().Follow(call, RunOnDeviceCopies); }

void SplitByElement(const Call& call, c10::function_ref<bool(const at::Tensor&)> needs_room,
                    c10::function_ref<void(const Call&, bool alone)> run) {
  const torch::jit::Stack arguments = torch::jit::pop(call.stack, call.arguments().size());
  const size_t count = arguments.front().toListRef().size();
  for (const c10::IValue& argument : arguments) {
    const size_t length = argument.isTensorList() ? argument.toListRef().size() : 0;
    TORCH_CHECK(length == 0 || length == count, call.op.schema().name(),
                ": tensor lists must have the same number of tensors, got ", count, " and ",
                length);
  }
  std::vector<c10::List<at::Tensor>> results(call.op.schema().returns().size());
  for (size_t first = 0, end = 0; first < count; first = end) {
    const bool alone = RunsAlone(arguments, end++, count, needs_room);
    while (!alone && end < count && !RunsAlone(arguments, end, count, needs_room)) ++end;
    torch::jit::Stack stack = Slice(call, arguments, first, end, count);
    run({call.op, call.keys, stack}, alone);
    for (size_t i = 0; i < results.size(); ++i) results[i].append(stack[i].toTensorList());
  }
  for (c10::List<at::Tensor>& result : results) call.stack.emplace_back(std::move(result));
}

void RunElementByElement(const Call& call) {
  const auto is_paged = [](const at::Tensor& tensor) { return FindPaged(tensor) != nullptr; };
  SplitByElement(call, is_paged, [](const Call& part, bool paged) {
    const std::shared_ptr<Pager> pager = paged ? PagerOf(part.stack) : nullptr;
    RunOnDeviceCopies(part);
    if (paged) SendResultsHome(part, pager);
  });
}

void RunConcatenation(const Call& call) {
  const auto paged = std::ranges::count_if(
      TensorsIn(call.arguments()[0]), [](const at::Tensor* t) { return FindPaged(*t) != nullptr; });
  if (paged < 2 || !ConcatenateOneByOne(call)) RunPaged(call);
}

bool ConcatenateOneByOne(const Call& call) {
  const std::vector<at::Tensor> inputs = call.arguments()[0].toTensorVector();
  int64_t dim = call.arguments()[1].toInt();
  if (dim < 0) dim += inputs.front().dim();
  if (!IsPlainConcatenation(inputs, dim)) return false;

  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  std::vector<int64_t> sizes = inputs.front().sizes().vec();
  sizes[dim] = 0;
  for (const at::Tensor& input : inputs) sizes[dim] += input.size(dim);
  at::Tensor result = inputs.front().new_empty(sizes);
  int64_t start = 0;
  for (const at::Tensor& input : inputs) {
    result.narrow(dim, start, input.size(dim)).copy_(input);
    start += input.size(dim);
  }
  torch::jit::drop(call.stack, 2);
  call.stack.emplace_back(std::move(result));
  return true;
}

void RunZerosLike(const Call& call) {
  const std::shared_ptr<Pager> pager = PagerOf(call.arguments());
  call.RunKernel();
  if (IsOptimizerStateOnGpu(*pager)) SendResultsHome(call, pager);
}

void RunClone(const Call& call) {
  const std::shared_ptr<PagedStorage> source = *FindPaged(call.arguments()[0].toTensor());
  const bool is_state = source->kind() == PagedStorage::Kind::kScratch &&
                        call.arguments()[0].toTensor().is_floating_point();
  RunPaged(call);
  if (is_state && IsOptimizerStateOnGpu(*source->pager())) SendResultsHome(call, source->pager());
}

void RunResize(const Call& call) {
  const at::Tensor& self = call.arguments()[0].toTensor();
  CheckHomes(call.arguments().first(1));
  if (FindPaged(self) && !self.is_cpu()) BringBack(self.storage());
  call.RunKernel();
}

void RunCollective(const Call& call) {
  if (PagerOf(call.arguments())->on_host()) {
    // It works on the homes. None may be put away meanwhile for having been touched before.
    for (const c10::IValue& argument : call.arguments()) {
      ForEachTensor(argument, [](const at::Tensor& tensor) {
        const auto* const paged = FindPaged(tensor);
        if (paged != nullptr && !(*paged)->pager()->inherited())
          (*paged)->pager()->recent_homes().PutAway(*paged);
      });
    }
    call.RunKernel();
    return;
  }
  const std::string& name = call.op.schema().name();
  // Waiting for either could block the call that the other side is waiting for.
  if (name == "c10d::send") {
    RunOnTemporaries(call);
    return;
  }
  TORCH_CHECK(
      !name.starts_with("c10d::recv"),
      "Tidegate: cannot receive into an offloaded tensor. Receive into another, and copy_()");
  RunOnTemporaries(call, /*writes_all=*/true, [&] { AwaitWork(call); });
}

}  // namespace tidegate::pytorch
