#include "tidegate/torch/pager/scratch.h"

#include <utility>

#include "tidegate/torch/pager/paged_storage.h"
#include "tidegate/torch/pager/storage_link.h"

namespace tidegate::pytorch {

c10::Storage NewScratch(const std::shared_ptr<Pager>& pager, size_t size, const void* contents) {
  constexpr const char* kName = "scratch";
  std::shared_ptr<const Contents> made;
  if (pager->on_host()) {
    tg_home_info info = {};
    info.struct_size = sizeof(info);
    info.size = size;
    info.contents = contents;
    info.untracked = 1;
    made = std::make_shared<Contents>(pager, kName, info);
  } else {
    made = std::make_shared<Contents>(pager->ScratchPager(), kName, size, nullptr, 0);
  }
  c10::Storage storage = BorrowedStorage(nullptr, size, pager->device());
  Link(*storage.unsafeGetStorageImpl(),
       std::make_shared<PagedStorage>(pager, PagedStorage::Kind::kScratch, std::move(made)));
  return storage;
}

c10::Storage ScratchCopy(const std::shared_ptr<Pager>& pager, const c10::Storage& storage) {
  if (pager->on_host()) return NewScratch(pager, storage.nbytes(), storage.data());
  // Adopting the memory would spare this copy. But it could then be freed only once the stream has
  // caught up, and a host that runs ahead would hold every gradient at once.
  c10::Storage copy = NewScratch(pager, storage.nbytes(), nullptr);
  BytesOf(copy).copy_(BytesOf(storage));
  return copy;
}

void SendHome(const std::shared_ptr<Pager>& pager, const c10::Storage& storage) {
  const c10::Storage copy = ScratchCopy(pager, storage);
  SwapMemory(*storage.unsafeGetStorageImpl(), *copy.unsafeGetStorageImpl());
}

void BringBack(const c10::Storage& storage) {
  const at::Tensor copy = BytesOf(storage).clone();
  SwapMemory(*storage.unsafeGetStorageImpl(), *copy.storage().unsafeGetStorageImpl());
}

}  // namespace tidegate::pytorch
