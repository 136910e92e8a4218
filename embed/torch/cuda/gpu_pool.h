// The pool that serves PyTorch on one GPU. Thread-safe, and never destroyed.
//
// An ordinary block costs one call of the C interface to allocate and one to free, and no lock
// here. Captures, MemPools, external streams, tags, the history, the profiler and an overseer take
// a slower path.

#ifndef TIDEGATE_EMBED_TORCH_CUDA_GPU_POOL_H_
#define TIDEGATE_EMBED_TORCH_CUDA_GPU_POOL_H_

#include <c10/core/Allocator.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "tidegate/tidegate.h"
#include "tidegate/torch/address_range.h"
#include "tidegate/torch/cuda/history.h"
#include "tidegate/torch/cuda/mempools.h"
#include "tidegate/torch/cuda/statistics.h"
#include "tidegate/torch/cuda/types.h"
#include "tidegate/torch/mutex.h"
#include "tidegate/torch/pools.h"
#include "tidegate/torch/supply.h"

namespace tidegate::pytorch {

class GpuPool final : public Supply {
 public:
  // `native` is PyTorch's own allocator.
  GpuPool(c10::DeviceIndex device, tg_runtime* runtime, caching::CUDAAllocator& native);

  c10::DeviceIndex device() const { return device_; }
  tg_runtime* runtime() const { return runtime_; }
  Pools& pools() { return pools_; }
  // Change the history and the mempools only through the methods below, which keep `fast_path_` up
  // to date.
  History& history() { return history_; }
  Mempools& mempools() { return mempools_; }
  Statistics& statistics() { return statistics_; }

  // Null if the request is for PyTorch's own allocator. REQUIRES: size > 0.
  void* Allocate(size_t size, TorchStream stream) {
    void* address = nullptr;
    if (CanUseFastPath() && !stream.external &&
        tg_pool_allocate(runtime_, size, stream.handle, &address) == TG_OK) [[likely]] {
      pools_.NoteAllocation();
      return address;
    }
    return AllocateSlowly(size, stream);
  }

  // False if the memory is not this pool's. It never throws for memory that is.
  bool Free(void* address) {
    if (!MayOwn(address)) return pools_.TagOf(address) != nullptr && FreeSlowly(address);
    if (!CanUseFastPath()) [[unlikely]]
      return FreeSlowly(address);
    // After a fork, during exit or on a failed device, the memory just stays.
    return tg_pool_free_sync(runtime_, address) != TG_INVALID_ARGUMENT;
  }

  void SetOverseer(Overseer* overseer) override;
  void* TryAllocateBlock(size_t size, tg_stream stream) override;
  void FreeBlock(void* block) override { FreeNow(block); }
  [[noreturn]] void ThrowOutOfMemory(size_t size, const std::string& why) override;
  tg_stream CurrentStream() override { return TorchStream::Current(device_).handle; }
  bool IsCapturing() override;

  bool Owns(const void* address) const;
  // Whether a graph that still exists may have the address of this live block.
  bool MayBeInGraph(const void* address);
  void RecordStream(void* address, c10::cuda::CUDAStream stream);

  void BeginRoute(MempoolId id, Mempools::Filter filter);
  void EndRoute(MempoolId id);
  void ConfigureHistory(History::Settings settings, bool clear);
  void AddTracker(caching::AllocatorTraceTracker tracker);
  void AddObserver(caching::OutOfMemoryObserver observer);

  // A thread's allocations get its `current_tag`. Count the threads that have one.
  void CountTaggingThreads(int change);
  const Tag& AddTag(const std::string& name);
  // These do nothing if the GPU does not have the tag. Pause() REQUIRES that its work is complete.
  void Pause(const std::string& name, bool keep);
  void Resume(const std::string& name);
  // Waits for all work on the GPU, if it is in use.
  void Synchronize() const;

  // Waits for the device and gives back all that is free. During a capture it does nothing.
  void EmptyCache();
  double memory_fraction() const;
  void SetMemoryFraction(double fraction);
  // About the most that one allocation could get.
  size_t LargestAllocation();

 private:
  bool CanUseFastPath() const {
    return fast_path_.load(std::memory_order_acquire) && !c10::memoryProfilingEnabled();
  }
  bool MayOwn(const void* address) const {
    return started_.load(std::memory_order_acquire) &&
           (range_.Contains(address) || range_.size == 0);
  }
  void UpdateFastPath();
  void FollowCaptures();
  // Waits for the device, so that a trim can give back all that is free. Returns false, and does
  // nothing, during a capture.
  bool SettleAndReleaseMempools();
  // Gives back what PyTorch and dead graphs hold and the pool cannot see to be free.
  void Scavenge();

  void* AllocateSlowly(size_t size, TorchStream stream);
  // Null if it does not fit. tg_last_error() then says why.
  void* TryAllocate(size_t size, cudaStream_t stream, std::optional<MempoolId> route,
                    const Tag* tag = nullptr);
  // The same, but through the overseer if there is one.
  void* TryMakingRoom(size_t size, cudaStream_t stream, std::optional<MempoolId> route,
                      const Tag* tag);
  [[noreturn]] void ThrowOutOfMemoryOn(size_t size, cudaStream_t stream, const std::string& why);
  bool FreeSlowly(void* address);
  bool FreeNow(void* address);
  void Start();
  void NoteAllocation(void* address, size_t size, cudaStream_t stream, MempoolId id);
  void ReportToProfiler(void* address, int64_t change);
  size_t DeviceFreeBytes() const;
  // Lowers the budget as far towards the wanted one as live memory allows.
  void ApplyBudget() TG_LOCKS_REQUIRED(mu_);

  const c10::DeviceIndex device_;
  tg_runtime* const runtime_;
  caching::CUDAAllocator& native_;
  // Whether the fast paths apply: the pool has started, and there is no route, capture, history,
  // overseer, thread with a tag or release under way.
  std::atomic<bool> fast_path_ = false;
  std::atomic<Overseer*> overseer_ = nullptr;
  std::atomic<int> releasing_ = 0;
  std::atomic<int> tagging_threads_ = 0;
  std::atomic<bool> started_ = false;
  AddressRange range_;  // Written once, before started_.
  uint64_t device_memory_ = 0;

  Pools pools_;
  History history_;
  Mempools mempools_;
  Statistics statistics_;

  mutable Mutex mu_;
  std::vector<caching::OutOfMemoryObserver> observers_ TG_GUARDED_BY(mu_);
  // The budget that the memory fraction asks for. It may be less than the live memory, which the
  // pool's real budget cannot be.
  std::optional<uint64_t> wanted_budget_ TG_GUARDED_BY(mu_);
  // Whether the pool has yet to get that budget. Once it has, a total may lower it.
  bool budget_is_due_ TG_GUARDED_BY(mu_) = false;
};

}  // namespace tidegate::pytorch

#endif  // TIDEGATE_EMBED_TORCH_CUDA_GPU_POOL_H_
