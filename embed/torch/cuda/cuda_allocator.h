// PyTorch's interface for a CUDA allocator, over a GpuPool for each GPU. Thread-safe.
//
// PyTorch's own allocator stays behind it, and keeps what a pool cannot hold: blocks from before
// the installation, MemPools with an allocator of their own, and memory shared with other
// processes. Statistics and snapshots cover both.

#ifndef TIDEGATE_EMBED_TORCH_CUDA_CUDA_ALLOCATOR_H_
#define TIDEGATE_EMBED_TORCH_CUDA_CUDA_ALLOCATOR_H_

#include <atomic>
#include <memory>
#include <span>
#include <string>
#include <unordered_set>
#include <utility>
#include <vector>

#include "tidegate/torch/cuda/gpu_pool.h"
#include "tidegate/torch/cuda/types.h"

namespace tidegate::pytorch {

class CudaAllocator final : public caching::CUDAAllocator {
 public:
  static void Install(std::span<tg_runtime* const> runtimes);
  // Null before Install(). It is never destroyed, since tensors are freed until the process ends.
  static CudaAllocator* installed() { return installed_.load(std::memory_order_acquire); }

  // Allocates from PyTorch's own allocator, on the current stream.
  c10::DataPtr AllocateNatively(size_t size) const;
  // Null if the memory is not from a pool.
  GpuPool* OwnerOf(const void* address) const;
  // Null for a GPU that PyTorch's allocator serves.
  GpuPool* PoolOf(c10::DeviceIndex device) const;
  std::span<GpuPool* const> pools() const { return pools_; }

  // --- Blocks

  c10::DataPtr allocate(size_t size) override;
  void* raw_alloc(size_t size) override { return raw_allocate(size); }
  void* raw_alloc_with_stream(size_t size, cudaStream_t stream) override;
  void raw_delete(void* address) override { Free(address); }
  c10::DeleterFnPtr raw_deleter() const override { return Free; }
  void* getBaseAllocation(void* address, size_t* size) override;
  using CUDAAllocator::recordStream;
  void recordStream(const c10::DataPtr& data, c10::cuda::CUDAStream stream) override;

  // --- Limits and statistics

  void emptyCache(MempoolId id) override;
  void cacheInfo(c10::DeviceIndex device, size_t* largest) override;
  double getMemoryFraction(c10::DeviceIndex device) override;
  void setMemoryFraction(double fraction, c10::DeviceIndex device) override;
  DeviceStats getDeviceStats(c10::DeviceIndex device) override;
  void resetAccumulatedStats(c10::DeviceIndex device) override;
  void resetPeakStats(c10::DeviceIndex device) override;
  void attachOutOfMemoryObserver(caching::OutOfMemoryObserver observer) override;

  // --- Snapshots

#if TG_TORCH_VERSION >= 211
  caching::SnapshotInfo snapshot(MempoolId id, bool include_traces) override;
  void recordHistory(bool enabled, caching::CreateContextFn gather, size_t most_entries,
                     caching::RecordContext when, bool clear,
                     const std::vector<std::string>& skipped) override;
#else
  caching::SnapshotInfo snapshot(MempoolId id) override;
  void recordHistory(bool enabled, caching::CreateContextFn gather, size_t most_entries,
                     caching::RecordContext when, bool clear) override;
#endif
  void attachAllocatorTraceTracker(caching::AllocatorTraceTracker tracker) override;
  void pushCompileContext(std::string& context) override;
  void popCompileContext() override;
#if TG_TORCH_VERSION >= 212
  Context getContextForPointer(const void* address) override;
#endif

  // --- Graphs and MemPools

#if TG_TORCH_VERSION >= 211
  using CustomAllocator = std::shared_ptr<CUDAAllocator>;
  void setUseOnOOM(c10::DeviceIndex device, MempoolId id, bool use) override;
#else
  using CustomAllocator = CUDAAllocator*;
  void setUseOnOOM(c10::DeviceIndex device, MempoolId id) override;
#endif
  void createOrIncrefPool(c10::DeviceIndex device, MempoolId id, CustomAllocator custom) override;
  void beginAllocateToPool(c10::DeviceIndex device, MempoolId id, Mempools::Filter filter) override;
  void endAllocateToPool(c10::DeviceIndex device, MempoolId id) override;
  void releasePool(c10::DeviceIndex device, MempoolId id) override;
  bool checkPoolLiveAllocations(c10::DeviceIndex device, MempoolId id,
                                const std::unordered_set<void*>& expected) override;
  std::shared_ptr<caching::AllocatorState> getCheckpointState(c10::DeviceIndex device,
                                                              MempoolId id) override;
  caching::CheckpointDelta setCheckpointPoolState(
      c10::DeviceIndex device, std::shared_ptr<caching::AllocatorState> state) override;

  // --- Other devices and processes

  void enablePeerAccess(c10::DeviceIndex device, c10::DeviceIndex owner) override;
  cudaError_t memcpyAsync(void* to, int to_device, const void* from, int from_device, size_t size,
                          cudaStream_t stream, bool peer_access) override;
  caching::ShareableHandle shareIpcHandle(void* address) override;

  // --- What PyTorch's allocator answers for both

  std::string name() override { return "tidegate"; }
  void init(int device_count) override { native_.init(device_count); }
  bool initialized() override { return native_.initialized(); }
  void enable(bool value) override;
  bool isEnabled() const override { return native_.isEnabled(); }
  bool isHistoryEnabled() override { return native_.isHistoryEnabled(); }
  void copy_data(void* to, const void* from, size_t size) const override {
    native_.copy_data(to, from, size);
  }
  int getPoolUseCount(c10::DeviceIndex device, MempoolId id) override {
    return native_.getPoolUseCount(device, id);
  }
  std::shared_ptr<void> getIpcDevPtr(std::string handle) override {
    return native_.getIpcDevPtr(std::move(handle));
  }
  void recordAnnotation(const std::vector<std::pair<std::string, std::string>>& fields) override {
    native_.recordAnnotation(fields);
  }
#if TG_TORCH_VERSION >= 210
  std::vector<caching::StreamSegmentSize> getExpandableSegmentSizes(
      c10::DeviceIndex device) override {
    return native_.getExpandableSegmentSizes(device);
  }
  void setNoSplit(c10::DeviceIndex device, MempoolId id) override {
    native_.setNoSplit(device, id);
  }
  void setUserMetadata(const std::string& metadata) override { native_.setUserMetadata(metadata); }
  std::string getUserMetadata() override { return native_.getUserMetadata(); }
#endif
#if TG_TORCH_VERSION >= 212
  void attachOomRejectionObserver(caching::OomRejectionObserver observer) override {
    native_.attachOomRejectionObserver(std::move(observer));
  }
#endif
#if TG_TORCH_VERSION >= 213
  void markCaptureBegin(c10::DeviceIndex device) override { native_.markCaptureBegin(device); }
  void markCaptureEnd(c10::DeviceIndex device) override { native_.markCaptureEnd(device); }
#endif
#if TG_TORCH_VERSION >= 214
  bool supportsUserMetadata() override { return native_.supportsUserMetadata(); }
#endif
#if TG_TORCH_VERSION >= 216
  bool isCaptureContext(c10::DeviceIndex device) override {
    return native_.isCaptureContext(device);
  }
#endif

 private:
  CudaAllocator(std::span<tg_runtime* const> runtimes, caching::CUDAAllocator& native);

  static void Free(void* address);

  c10::DeviceIndex CurrentDevice() const;
  // Null unless the GPU's pool serves that mempool.
  GpuPool* PoolOf(c10::DeviceIndex device, MempoolId id) const;
  // Null if the request is for PyTorch's allocator.
  void* AllocateInPool(c10::DeviceIndex device, size_t size, TorchStream stream);
  // Calls PyTorch's allocator, and again after the pool has made room if the GPU was full.
  template <typename Allocate>
  auto RetryAfterEmptyingCache(Allocate allocate) const;
  // Decides who serves a mempool, if it is new. Call it before PyTorch's allocator is told of it.
  void RegisterMempool(c10::DeviceIndex device, MempoolId id, bool has_custom_allocator);
  // Carries the memory fraction and peer access over from PyTorch's allocator, if that has already
  // been used.
  void TakeOver();

  static inline std::atomic<CudaAllocator*> installed_ = nullptr;

  caching::CUDAAllocator& native_;
  std::vector<std::unique_ptr<GpuPool>> by_device_;
  // The entries of `by_device_` that are not null.
  std::vector<GpuPool*> pools_;
  // The devices, made in advance. Copying one is a single store, whereas constructing it is two,
  // which stalls the caller's load of it.
  std::vector<c10::Device> devices_;
  // While caching is switched off, for a debugger's sake, PyTorch's allocator serves everything.
  std::atomic<bool> caching_;
};

}  // namespace tidegate::pytorch

#endif  // TIDEGATE_EMBED_TORCH_CUDA_CUDA_ALLOCATOR_H_
