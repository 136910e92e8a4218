#include "tidegate/torch/pager/storage_link.h"

#include <c10/core/CPUAllocator.h>

#include <utility>

namespace tidegate::pytorch {
namespace {

// The context of a paged storage's data pointer.
struct StorageLink {
  static void Delete(void* link) { delete static_cast<StorageLink*>(link); }

  std::shared_ptr<PagedStorage> paged;
  // Guarded by exposure_mutex.
  int exposures = 0;
};

Mutex exposure_mutex;

StorageLink* LinkOf(c10::StorageImpl& storage) {
  return storage._mutable_data_ptr_no_checks().cast_context<StorageLink>(StorageLink::Delete);
}

// PyTorch can make a storage throw but not stop it, and can change an address only along with its
// context, which other threads read. An explicit instantiation may name a private member, so these
// reach the two fields, and stop compiling if a release renames one.
template <auto kThrows, auto kPointer, auto kAddress>
struct PrivateFields {
  friend bool& ThrowsOnAccess(c10::StorageImpl& storage) { return storage.*kThrows; }
  friend void*& RawAddress(c10::DataPtr& pointer) { return pointer.*kPointer.*kAddress; }
};
template struct PrivateFields<&c10::StorageImpl::throw_on_mutable_data_ptr_, &c10::DataPtr::ptr_,
                              &c10::detail::UniqueVoidPtr::data_>;
bool& ThrowsOnAccess(c10::StorageImpl& storage);
void*& RawAddress(c10::DataPtr& pointer);

// Sets the address and the flag from the storage's link, if it has one and is not exposed.
void Rest(c10::StorageImpl& storage) {
  StorageLink* const link = LinkOf(storage);
  ThrowsOnAccess(storage) = false;
  if (link == nullptr || link->paged->host_address() != nullptr) return;
  link->exposures = 0;
  storage.set_throw_on_mutable_data_ptr();
  RawAddress(storage._mutable_data_ptr_no_checks()) = reinterpret_cast<void*>(kNowhere);
}

}  // namespace

const std::shared_ptr<PagedStorage>* FindPaged(c10::StorageImpl* storage) {
  const StorageLink* const link = storage != nullptr ? LinkOf(*storage) : nullptr;
  return link != nullptr ? &link->paged : nullptr;
}

const std::shared_ptr<PagedStorage>* FindPaged(const at::Tensor& tensor) {
  const auto* const paged =
      FindPaged(tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl());
  // These have classes of their own, for which no plain tensor can stand in.
  return paged != nullptr && !tensor.is_nested() && !tensor.is_quantized() ? paged : nullptr;
}

void Link(c10::StorageImpl& storage, std::shared_ptr<PagedStorage> paged) {
  const c10::Device device = paged->pager()->device();
  storage.set_nbytes(paged->size());
  storage.set_allocator(c10::GetAllocator(device.type()));
  // Resizing copies through the data pointer.
  storage.set_resizable(device.is_cpu());
  void* const address = paged->host_address();
  storage.set_data_ptr_noswap(
      {address, new StorageLink{std::move(paged)}, StorageLink::Delete, device});
  Rest(storage);
}

void SwapMemory(c10::StorageImpl& first, c10::StorageImpl& second) {
  TORCH_CHECK(first.nbytes() == second.nbytes() && first.device() == second.device(),
              "only storages of one size and device can swap their memory");
  for (c10::StorageImpl* storage : {&first, &second}) {
    // A copy-on-write storage gets memory of its own.
    if (LinkOf(*storage) == nullptr) storage->mutable_data();
  }
  const MutexLock lock(exposure_mutex);
  std::swap(first._mutable_data_ptr_no_checks(), second._mutable_data_ptr_no_checks());
  c10::Allocator* const allocator = first.allocator();
  const bool resizable = first.resizable();
  first.set_allocator(second.allocator());
  first.set_resizable(second.resizable());
  second.set_allocator(allocator);
  second.set_resizable(resizable);
  Rest(first);
  Rest(second);
}

void Expose(c10::StorageImpl& storage, std::byte* address) {
  const MutexLock lock(exposure_mutex);
  ++LinkOf(storage)->exposures;
  RawAddress(storage._mutable_data_ptr_no_checks()) = address;
  ThrowsOnAccess(storage) = false;
}

void Conceal(c10::StorageImpl& storage, const PagedStorage& paged) {
  const MutexLock lock(exposure_mutex);
  StorageLink* const link = LinkOf(storage);
  if (link != nullptr && link->paged.get() == &paged && --link->exposures <= 0) Rest(storage);
}

bool IsExposed(c10::StorageImpl& storage) {
  const MutexLock lock(exposure_mutex);
  const StorageLink* const link = LinkOf(storage);
  return link != nullptr && link->exposures > 0;
}

void SetThrowsOnAccess(c10::StorageImpl& storage, bool throws) {
  ThrowsOnAccess(storage) = false;
  if (throws) storage.set_throw_on_mutable_data_ptr();
}

c10::Storage BorrowedStorage(void* address, size_t size, c10::Device device) {
  return {c10::Storage::use_byte_size_t(), size, c10::DataPtr(address, device)};
}

at::Tensor BytesOf(c10::Storage storage) {
  const auto size = static_cast<int64_t>(storage.nbytes());
  const c10::DispatchKey key =
      storage.device().is_cpu() ? c10::DispatchKey::CPU : c10::DispatchKey::CUDA;
  at::Tensor bytes = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(key), caffe2::TypeMeta::Make<uint8_t>());
  bytes.unsafeGetTensorImpl()->set_sizes_contiguous({size});
  return bytes;
}

}  // namespace tidegate::pytorch
