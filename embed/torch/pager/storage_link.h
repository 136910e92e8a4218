// Ties a PyTorch storage to a PagedStorage, and decides what its own data pointer gives.
//
// Operators never use that pointer, so it serves only code that bypasses the dispatcher. On the CPU
// it is the home. On a GPU asking for it throws, and it points nowhere, unless it is exposed.

#ifndef TIDEGATE_EMBED_TORCH_PAGER_STORAGE_LINK_H_
#define TIDEGATE_EMBED_TORCH_PAGER_STORAGE_LINK_H_

#include <ATen/core/Tensor.h>
#include <c10/core/Storage.h>

#include <cstdint>
#include <memory>

#include "tidegate/torch/pager/paged_storage.h"

namespace tidegate::pytorch {

// Above every address that the processor or a GPU can use.
inline constexpr uintptr_t kNowhere = uintptr_t{0x7dea} << 48;

// Null unless it is paged. It is valid for as long as the storage's memory is not replaced.
const std::shared_ptr<PagedStorage>* FindPaged(c10::StorageImpl* storage);
const std::shared_ptr<PagedStorage>* FindPaged(const at::Tensor& tensor);

// Gives the storage this in place of its memory.
void Link(c10::StorageImpl& storage, std::shared_ptr<PagedStorage> paged);
// Every tensor over either of two equally large storages is then over the other's memory.
void SwapMemory(c10::StorageImpl& first, c10::StorageImpl& second);

// On a GPU, points the storage at its device copy until each call has had its Conceal().
void Expose(c10::StorageImpl& storage, std::byte* address);
void Conceal(c10::StorageImpl& storage, const PagedStorage& paged);
bool IsExposed(c10::StorageImpl& storage);

// Decides whether asking for the storage's mutable address throws.
void SetThrowsOnAccess(c10::StorageImpl& storage, bool throws);

// A storage with no memory yet, or over memory that it does not own.
c10::Storage BorrowedStorage(void* address, size_t size, c10::Device device);
// All of a storage, as a vector of bytes.
at::Tensor BytesOf(c10::Storage storage);

}  // namespace tidegate::pytorch

#endif  // TIDEGATE_EMBED_TORCH_PAGER_STORAGE_LINK_H_
