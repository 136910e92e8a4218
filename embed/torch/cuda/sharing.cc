// Moves a storage out of the pool, so that another process can map it.
//
// The pool's mappings could be exported only as a file descriptor for each granule, which the other
// process would need the right to trace this one to fetch. A block of PyTorch's own allocator opens
// wherever PyTorch's sharing works, whatever allocator the other process has.

#include <c10/core/StorageImpl.h>
#include <c10/cuda/CUDAGuard.h>

#include "tidegate/torch/cuda/cuda_allocator.h"
#include "tidegate/torch/extension.h"

namespace tidegate::pytorch {
namespace {

void MakeShareable(c10::StorageImpl& storage) {
  const CudaAllocator* const allocator = CudaAllocator::installed();
  GpuPool* const pool = allocator != nullptr ? allocator->OwnerOf(storage.data()) : nullptr;
  if (pool == nullptr) return;
  TORCH_CHECK(storage.data_ptr().get_deleter() == allocator->raw_deleter(),
              "this tensor does not own its memory, so it cannot be shared. Share a clone() of it");
  TORCH_CHECK(pool->pools().TagOf(storage.data()) == nullptr,
              "sharing a tensor moves it, which would take its tag away. Share a clone() of it "
              "that is made outside tagged()");
  TORCH_CHECK(
      !pool->MayBeInGraph(storage.data()),
      "sharing a tensor moves it, and a CUDA graph that was captured after this one was "
      "allocated may have its address. Share it before the capture, or share a clone() of it");

  const c10::cuda::CUDAGuard on_device(pool->device());
  c10::DataPtr moved = allocator->AllocateNatively(storage.nbytes());
  // Work on any stream may use the old address before the copy, and the new one after it.
  C10_CUDA_CHECK(cudaDeviceSynchronize());
  C10_CUDA_CHECK(cudaMemcpyAsync(moved.get(), storage.data(), storage.nbytes(),
                                 cudaMemcpyDeviceToDevice, c10::cuda::getCurrentCUDAStream()));
  C10_CUDA_CHECK(cudaDeviceSynchronize());
  storage.set_data_ptr_noswap(std::move(moved));
}

}  // namespace
}  // namespace tidegate::pytorch

const char* tg_pytorch_make_shareable(void* storage) {
  namespace pytorch = tidegate::pytorch;
  return pytorch::MessageOfFailure(
      [=] { pytorch::MakeShareable(*static_cast<c10::StorageImpl*>(storage)); });
}
