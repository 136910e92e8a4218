#include "tidegate/torch/pager/derived.h"

#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/util/ScopeExit.h>
#include <pthread.h>

#include <algorithm>
#include <new>
#include <utility>

#include "tidegate/torch/pager/scratch.h"
#include "tidegate/torch/pager/storage_link.h"

namespace tidegate::pytorch {
namespace {

c10::StorageImpl* StorageOf(const at::Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl();
}

// Tensor.numpy() leaves this mark, and no other.
bool IsExportedToNumpy(const c10::StorageImpl& storage) { return !storage.resizable(); }

c10::Stream CurrentStream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

// Set while a kernel runs, which may have the address of any of the thread's storages.
thread_local bool following = false;

}  // namespace

DerivedStorages& DerivedStorages::Get() {
  // Never destroyed, since operators run until the process ends.
  static DerivedStorages& storages = *[] {
    // In a forked child the lock may be held by a thread that is not there.
    pthread_atfork(nullptr, nullptr, [] { new (&Get()) DerivedStorages; });
    return new DerivedStorages;
  }();
  return storages;
}

template <typename Predicate>
void DerivedStorages::EraseIf(Predicate predicate) {
  std::erase_if(entries_, predicate);
  any_ = !entries_.empty();
}

void DerivedStorages::Erase(const c10::StorageImpl* storage) {
  EraseIf([=](const Entry& entry) { return entry.storage._unsafe_get_target() == storage; });
}

void DerivedStorages::ForgetShared(const Call& call) {
  const MutexLock lock(mu_);
  for (const c10::IValue& argument : call.arguments()) {
    for (const at::Tensor* tensor : TensorsIn(argument)) {
      const c10::StorageImpl* const storage = StorageOf(*tensor);
      const Entry* const entry = Find(storage);
      // A collective goes on, on a thread or a stream of its own, after it has returned.
      if (entry != nullptr && (entry->maker != std::this_thread::get_id() ||
                               entry->stream != CurrentStream(entry->stream.device()) ||
                               call.op.schema().name().starts_with("c10d::")))
        Erase(storage);
    }
  }
}

void DerivedStorages::Forget(const c10::StorageImpl* storage) {
  const MutexLock lock(mu_);
  Erase(storage);
}

void DerivedStorages::Follow(const Call& call, void (*run)(const Call&)) {
  if (following || !in_model_call) {
    run(call);
    return;
  }
  following = true;
  const auto done = c10::make_scope_exit([] { following = false; });
  const Operands operands = Inspect(call);
  if (operands.any_paged && any()) SendUsedHome();
  run(call);
  if (operands.pager == nullptr) return;
  const MutexLock lock(mu_);
  if (AddResults(call, operands)) return;
  for (const c10::StorageImpl* storage : operands.derived) {
    if (Entry* const entry = Find(storage)) entry->used = true;
  }
}

void DerivedStorages::EndCall() {
  const auto forget = c10::make_scope_exit([this] {
    const MutexLock lock(mu_);
    EraseIf([](const Entry& entry) { return entry.maker == std::this_thread::get_id(); });
  });
  if (!following) SendUsedHome();
}

bool DerivedStorages::IsUnchanged(const c10::StorageImpl* storage) {
  const MutexLock lock(mu_);
  const Entry* const entry = Find(storage);
  return entry != nullptr && !entry->written && !IsExportedToNumpy(*storage);
}

DerivedStorages::Entry* DerivedStorages::Find(const c10::StorageImpl* storage) {
  const auto found = std::ranges::find_if(
      entries_, [=](const Entry& entry) { return entry.storage._unsafe_get_target() == storage; });
  return found != entries_.end() ? &*found : nullptr;
}

DerivedStorages::Operands DerivedStorages::Inspect(const Call& call) {
  const MutexLock lock(mu_);
  EraseIf([](const Entry& entry) { return entry.storage.expired(); });
  Operands operands;
  const std::span<c10::IValue> arguments = call.arguments();
  for (size_t i = 0; i < arguments.size(); ++i) {
    for (const at::Tensor* tensor : TensorsIn(arguments[i])) {
      int64_t* largest = &operands.largest_weight;
      if (const auto* const paged = FindPaged(*tensor)) {
        operands.pager = (*paged)->pager();
        operands.any_paged = true;
      } else if (Entry* const entry = Find(StorageOf(*tensor))) {
        operands.pager = entry->pager;
        operands.derived.push_back(StorageOf(*tensor));
        // It is in use again, so it stays for this operator.
        entry->used = false;
        entry->written = entry->written || Writes(call, i);
      } else {
        largest = &operands.largest_other;
      }
      // A tensor that is being traced has no definite size.
      if (!tensor->unsafeGetTensorImpl()->has_symbolic_sizes_strides())
        *largest = std::max(*largest, tensor->numel());
    }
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
    for (const at::Tensor* tensor : TensorsIn(result)) {
      c10::StorageImpl* const storage = StorageOf(*tensor);
      if (storage == nullptr || tensor->numel() < operands.largest_weight) continue;
      any = true;
      // A small one never goes home, and following it would slow every operator while it lives. A
      // cast is short-lived, and IsUnchanged() may be asked about it.
      if (storage->nbytes() < kSmallestScratch && call.op.schema().name() != "aten::_to_copy")
        continue;
      // What an operator returns through `out` or in place is not new.
      if (call.op.schema().is_mutable() || tensor->device() != device ||
          FindPaged(storage) != nullptr || Find(storage) != nullptr)
        continue;
      entries_.push_back(
          {tensor->storage().getWeakStorageImpl(), operands.pager, CurrentStream(device)});
      any_ = true;
    }
  }
  return any;
}

void DerivedStorages::SendUsedHome() {
  while (true) {
    MutexLock lock(mu_);
    const auto used = std::ranges::find_if(entries_, [](const Entry& entry) {
      return entry.used && entry.maker == std::this_thread::get_id();
    });
    if (used == entries_.end()) return;
    used->used = false;
    const Entry entry = *used;  // NOLINT(performance-*): it is read after the lock is released.
    lock.Unlock();
    const c10::Storage storage(entry.storage.lock());
    c10::StorageImpl* const original = storage.unsafeGetStorageImpl();
    if (!storage || IsExportedToNumpy(*original) || storage.nbytes() < kSmallestScratch ||
        entry.pager->inherited() || entry.stream != CurrentStream(storage.device()))
      continue;
    const c10::Storage copy = ScratchCopy(entry.pager, storage);
    // Another thread may have begun to use it meanwhile.
    const MutexLock again(mu_);
    if (Find(original) == nullptr) continue;
    SwapMemory(*original, *copy.unsafeGetStorageImpl());
    Erase(original);
  }
}

}  // namespace tidegate::pytorch
