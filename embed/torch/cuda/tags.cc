// The exported functions for tagged memory on GPUs.

#include <c10/cuda/CUDAFunctions.h>

#include <string>
#include <utility>

#include "tidegate/torch/cuda/cuda_allocator.h"
#include "tidegate/torch/extension.h"

namespace tidegate::pytorch {
namespace {

void SetTag(std::string tag) {
  const CudaAllocator& allocator = *CudaAllocator::installed();
  if (!tag.empty()) {
    TORCH_CHECK(allocator.isEnabled(),
                "memory cannot be tagged while PyTorch's caching allocator is switched off");
    const c10::DeviceIndex device = c10::cuda::current_device();
    GpuPool* const pool = allocator.PoolOf(device);
    TORCH_CHECK(pool != nullptr, "memory cannot be tagged on cuda:", static_cast<int>(device),
                ", which install_allocator() left out");
    pool->AddTag(tag);
  }
  const int change = static_cast<int>(!tag.empty()) - static_cast<int>(!current_tag.empty());
  current_tag = std::move(tag);
  for (GpuPool* pool : allocator.pools()) pool->CountTaggingThreads(change);
}

void CheckNoCapture(const char* verb) {
  for (GpuPool* pool : CudaAllocator::installed()->pools())
    TORCH_CHECK(!pool->IsCapturing(), "memory cannot be ", verb, " during a graph's capture");
}

void Pause(const std::string& tag, bool keep) {
  CheckNoCapture("paused");
  // PyTorch does not say which streams use a tensor, and they may be another GPU's.
  for (GpuPool* pool : CudaAllocator::installed()->pools()) pool->Synchronize();
  for (GpuPool* pool : CudaAllocator::installed()->pools()) pool->Pause(tag, keep);
}

void Resume(const std::string& tag) {
  CheckNoCapture("resumed");
  for (GpuPool* pool : CudaAllocator::installed()->pools()) pool->Resume(tag);
}

Pools& PoolsOf(int32_t device) { return CudaAllocator::installed()->PoolOf(device)->pools(); }

}  // namespace
}  // namespace tidegate::pytorch

const char* tg_pytorch_cuda_set_tag(const char* tag) {
  namespace pytorch = tidegate::pytorch;
  return pytorch::MessageOfFailure([=] { pytorch::SetTag(tag); });
}

const char* tg_pytorch_cuda_pause(const char* tag, int32_t keep) {
  namespace pytorch = tidegate::pytorch;
  return pytorch::MessageOfFailure([=] { pytorch::Pause(tag, keep != 0); });
}

const char* tg_pytorch_cuda_resume(const char* tag) {
  namespace pytorch = tidegate::pytorch;
  return pytorch::MessageOfFailure([=] { pytorch::Resume(tag); });
}

const char* tg_pytorch_cuda_stats(int32_t device, tg_memory_stats* stats) {
  namespace pytorch = tidegate::pytorch;
  return pytorch::MessageOfFailure([=] { *stats = pytorch::PoolsOf(device).Stats(); });
}

const char* tg_pytorch_cuda_reset_peaks(int32_t device) {
  namespace pytorch = tidegate::pytorch;
  return pytorch::MessageOfFailure([=] { pytorch::PoolsOf(device).ResetPeaks(); });
}

const char* tg_pytorch_cuda_trim(int32_t device) {
  namespace pytorch = tidegate::pytorch;
  return pytorch::MessageOfFailure([=] { pytorch::PoolsOf(device).Trim(); });
}
