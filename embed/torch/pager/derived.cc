#include "tidegate/torch/pager/derived.h"

#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <utility>

#include "tidegate/torch/pager/scratch.h"
#include "tidegate/torch/pager/storage_link.h"

namespace tidegate::pytorch {
namespace {

c10::StorageImpl* StorageOf(const at::Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl();
}

c10::Stream CurrentStream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

}  // namespace

DerivedStorages& DerivedStorages::OfThisThread() {
  thread_local DerivedStorages storages;
  return storages;
}

void DerivedStorages::Follow(const Call& call, void (*run)(const Call&)) {
  if (following_ || !in_model_call) return run(call);
  following_ = true;
  const auto done = c10::make_scope_exit([this] { following_ = false; });
  std::erase_if(entries_, [](const Entry& entry) { return entry.storage.expired(); });
  const Operands operands = Inspect(call);
  if (operands.any_paged) SendUsedHome();
  run(call);
  if (operands.pager == nullptr || AddResults(call, operands)) return;
  for (const c10::StorageImpl* storage : operands.derived) {
    if (Entry* const entry = Find(storage)) entry->used = true;
  }
}

void DerivedStorages::EndCall() {
  const auto forget = c10::make_scope_exit([this] { entries_.clear(); });
  if (!following_) SendUsedHome();
}

bool DerivedStorages::IsUnchanged(const c10::StorageImpl* storage) {
  const Entry* const entry = Find(storage);
  // NumPy makes a storage that it exports unresizable.
  return entry != nullptr && !entry->written && storage->resizable();
}

DerivedStorages::Entry* DerivedStorages::Find(const c10::StorageImpl* storage) {
  const auto found = std::ranges::find_if(
      entries_, [=](const Entry& entry) { return entry.storage._unsafe_get_target() == storage; });
  return found != entries_.end() ? &*found : nullptr;
}

DerivedStorages::Operands DerivedStorages::Inspect(const Call& call) {
  Operands operands;
  const std::span<c10::IValue> arguments = call.arguments();
  for (size_t i = 0; i < arguments.size(); ++i) {
    ForEachTensor(arguments[i], [&](const at::Tensor& tensor) {
      int64_t* largest = &operands.largest_weight;
      if (const auto* const paged = FindPaged(tensor)) {
        operands.pager = (*paged)->pager();
        operands.any_paged = true;
      } else if (Entry* const entry = Find(StorageOf(tensor))) {
        operands.pager = entry->pager;
        operands.derived.push_back(StorageOf(tensor));
        // It is in use again, so it stays for this operator.
        entry->used = false;
        entry->written = entry->written || Writes(call, i);
      } else {
        largest = &operands.largest_other;
      }
      // A tensor that is being traced has no definite size.
      if (!tensor.unsafeGetTensorImpl()->has_symbolic_sizes_strides())
        *largest = std::max(*largest, tensor.numel());
    });
  }
  return operands;
}

bool DerivedStorages::AddResults(const Call& call, const Operands& operands) {
  // Other operands may be constants, such as a table of shifts. An activation is larger than that,
  // or else the result of a product or a lookup with it is smaller than the weight.
  constexpr int64_t kConstantsAreSmallerBy = 16;
  if (operands.largest_other >
      std::max<int64_t>(1, operands.largest_weight / kConstantsAreSmallerBy))
    return false;
  const c10::Device device = operands.pager->device();
  bool any = false;
  for (const c10::IValue& result : call.results()) {
    ForEachTensor(result, [&](const at::Tensor& tensor) {
      c10::StorageImpl* const storage = StorageOf(tensor);
      if (storage == nullptr || tensor.numel() < operands.largest_weight) return;
      any = true;
      // What an operator returns through `out` or in place is not new.
      if (call.op.schema().is_mutable() || tensor.device() != device || FindPaged(storage) ||
          Find(storage) != nullptr)
        return;
      entries_.push_back(
          {tensor.storage().getWeakStorageImpl(), operands.pager, CurrentStream(device)});
    });
  }
  return any;
}

void DerivedStorages::SendUsedHome() {
  while (true) {
    const auto used = std::ranges::find(entries_, true, &Entry::used);
    if (used == entries_.end()) return;
    const Entry entry = std::move(*used);
    entries_.erase(used);
    const c10::Storage storage(entry.storage.lock());
    if (storage && storage.resizable() && storage.nbytes() >= kSmallestScratch &&
        !entry.pager->inherited() && entry.stream == CurrentStream(storage.device()))
      SendHome(entry.pager, storage);
  }
}

}  // namespace tidegate::pytorch
