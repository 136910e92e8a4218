#include "tidegate/torch/cuda/cuda_allocator.h"

#include <c10/cuda/CUDAFunctions.h>

#include <algorithm>

#include "tidegate/torch/cuda/blocks.h"
#include "tidegate/torch/cuda/checkpoint.h"
#include "tidegate/torch/cuda/snapshot.h"
#include "tidegate/torch/extension.h"

namespace tidegate::pytorch {

void CudaAllocator::Install(std::span<tg_runtime* const> runtimes) {
  caching::CUDAAllocator& native = *caching::get();
  TORCH_CHECK(native.name() == "native", "PyTorch's CUDA allocator is already \"", native.name(),
              "\". Only its default allocator can be replaced");
  const size_t visible = static_cast<uint8_t>(c10::cuda::device_count());
  TORCH_CHECK(runtimes.size() == visible, "PyTorch sees ", visible, " GPUs, but there are ",
              runtimes.size(), " places for runtimes");
  std::unique_ptr<CudaAllocator> allocator(new CudaAllocator(runtimes, native));
  if (native.initialized()) allocator->TakeOver();
  installed_ = allocator.release();
  caching::allocator.store(installed());
  c10::SetAllocator(c10::kCUDA, installed(), /*priority=*/1);  // As PyTorch 2.16's own has.
}

CudaAllocator::CudaAllocator(std::span<tg_runtime* const> runtimes, caching::CUDAAllocator& native)
    : native_(native), by_device_(runtimes.size()), caching_(native.isEnabled()) {
  for (size_t device = 0; device < runtimes.size(); ++device) {
    devices_.emplace_back(c10::kCUDA, device);
    if (runtimes[device] == nullptr) continue;
    by_device_[device] = std::make_unique<GpuPool>(device, runtimes[device], native);
    pools_.push_back(by_device_[device].get());
  }
}

void CudaAllocator::TakeOver() {
  native_.emptyCache();
  for (GpuPool* pool : pools_) {
    const c10::DeviceIndex owner = pool->device();
    // The peaks of the two allocators are added up, so they must be of the same period.
    native_.resetPeakStats(owner);
    if (!c10::cuda::hasPrimaryContext(owner)) continue;
    const double fraction = native_.getMemoryFraction(owner);
    if (fraction < pool->memory_fraction()) pool->SetMemoryFraction(fraction);
    // PyTorch enables peer access once for each pair, and may have done so. Where the hardware
    // refuses this, it refused PyTorch too.
    for (int peer = 0; peer < std::ssize(by_device_); ++peer) {
      if (c10::cuda::hasPrimaryContext(peer)) tg_pool_enable_peer_access(pool->runtime(), -1, peer);
    }
  }
}

c10::DeviceIndex CudaAllocator::CurrentDevice() const {
  // With one GPU, this saves a call into the CUDA runtime.
  return by_device_.size() == 1 ? 0 : c10::cuda::current_device();
}

GpuPool* CudaAllocator::PoolOf(c10::DeviceIndex device) const {
  return device >= 0 && device < std::ssize(by_device_) ? by_device_[device].get() : nullptr;
}

GpuPool* CudaAllocator::PoolOf(c10::DeviceIndex device, MempoolId id) const {
  GpuPool* const pool = PoolOf(device);
  return pool != nullptr && pool->mempools().IsOurs(id) ? pool : nullptr;
}

GpuPool* CudaAllocator::OwnerOf(const void* address) const {
  const auto owner =
      std::ranges::find_if(pools_, [=](GpuPool* pool) { return pool->Owns(address); });
  return owner != pools_.end() ? *owner : nullptr;
}

// --- Blocks

inline void* CudaAllocator::AllocateInPool(c10::DeviceIndex device, size_t size,
                                           TorchStream stream) {
  GpuPool* const pool = by_device_[device].get();
  const bool served = pool != nullptr && size > 0 && caching_.load(std::memory_order_relaxed);
  return served ? pool->Allocate(size, stream) : nullptr;
}

template <typename Allocate>
auto CudaAllocator::RetryAfterEmptyingCache(Allocate allocate) const {
  try {
    return allocate();
  } catch (const c10::Error&) {  // With caching off, a full GPU is an ordinary CUDA error.
    GpuPool* const pool = PoolOf(CurrentDevice());
    if (pool == nullptr) throw;
    pool->EmptyCache();
    return allocate();
  }
}

c10::DataPtr CudaAllocator::AllocateNatively(size_t size) const {
  return RetryAfterEmptyingCache([&] { return native_.allocate(size); });
}

c10::DataPtr CudaAllocator::allocate(size_t size) {
  const c10::DeviceIndex device = CurrentDevice();
  void* const address = AllocateInPool(device, size, TorchStream::Current(device));
  if (address == nullptr && size > 0) [[unlikely]]
    return AllocateNatively(size);
  return {address, address, Free, devices_[device]};
}

void* CudaAllocator::raw_alloc_with_stream(size_t size, cudaStream_t stream) {
  const c10::DeviceIndex device = CurrentDevice();
  // Nothing is known of a bare handle, unless it is the current stream's.
  const TorchStream current = TorchStream::Current(device);
  void* const address = AllocateInPool(
      device, size, stream == current.handle ? current : TorchStream{stream, stream != nullptr});
  if (address != nullptr) return address;
  return RetryAfterEmptyingCache([&] { return native_.raw_alloc_with_stream(size, stream); });
}

void CudaAllocator::Free(void* address) {
  if (address == nullptr) return;
  const CudaAllocator& self = *installed();
  for (GpuPool* pool : self.pools_) {
    if (pool->Free(address)) return;
  }
  self.native_.raw_delete(address);
}

void* CudaAllocator::getBaseAllocation(void* address, size_t* size) {
  const GpuPool* const pool = OwnerOf(address);
  if (pool == nullptr) return native_.getBaseAllocation(address, size);
  if (size != nullptr) *size = AllocationAt(pool->runtime(), address).size;
  return address;
}

void CudaAllocator::recordStream(const c10::DataPtr& data, c10::cuda::CUDAStream stream) {
  GpuPool* const pool = OwnerOf(data.get());
  // A copy-on-write storage has a block of the pool behind another deleter.
  if (pool != nullptr &&
      (data.get_deleter() == Free || AllocationAt(pool->runtime(), data.get()).size > 0)) {
    pool->RecordStream(data.get(), stream);
  } else if (data.get_deleter() != Free) {
    native_.recordStream(data, stream);
  }
}

// --- Limits and statistics

void CudaAllocator::enable(bool value) {
  native_.enable(value);
  caching_ = value;
}

void CudaAllocator::emptyCache(MempoolId id) {
  native_.emptyCache(id);
  for (GpuPool* pool : pools_) {
    if (id == MempoolId() || pool->mempools().IsOurs(id)) pool->EmptyCache();
  }
}

void CudaAllocator::cacheInfo(c10::DeviceIndex device, size_t* largest) {
  if (GpuPool* const pool = PoolOf(device)) {
    *largest = std::max(*largest, pool->LargestAllocation());
  } else {
    native_.cacheInfo(device, largest);
  }
}

double CudaAllocator::getMemoryFraction(c10::DeviceIndex device) {
  const GpuPool* const pool = PoolOf(device);
  return pool != nullptr ? pool->memory_fraction() : native_.getMemoryFraction(device);
}

void CudaAllocator::setMemoryFraction(double fraction, c10::DeviceIndex device) {
  native_.setMemoryFraction(fraction, device);
  if (GpuPool* const pool = PoolOf(device)) pool->SetMemoryFraction(fraction);
}

DeviceStats CudaAllocator::getDeviceStats(c10::DeviceIndex device) {
  DeviceStats stats = native_.getDeviceStats(device);
  if (GpuPool* const pool = PoolOf(device)) pool->statistics().AddTo(stats);
  return stats;
}

void CudaAllocator::resetAccumulatedStats(c10::DeviceIndex device) {
  native_.resetAccumulatedStats(device);
  if (GpuPool* const pool = PoolOf(device)) pool->statistics().ResetAccumulated();
}

void CudaAllocator::resetPeakStats(c10::DeviceIndex device) {
  native_.resetPeakStats(device);
  if (GpuPool* const pool = PoolOf(device)) pool->statistics().ResetPeaks();
}

void CudaAllocator::attachOutOfMemoryObserver(caching::OutOfMemoryObserver observer) {
  for (GpuPool* pool : pools_) pool->AddObserver(observer);
  native_.attachOutOfMemoryObserver(std::move(observer));
}

// --- Snapshots

#if TG_TORCH_VERSION >= 211
caching::SnapshotInfo CudaAllocator::snapshot(MempoolId id, bool include_traces) {
  caching::SnapshotInfo snapshot = native_.snapshot(id, include_traces);
#else
caching::SnapshotInfo CudaAllocator::snapshot(MempoolId id) {
  const bool include_traces = true;
  caching::SnapshotInfo snapshot = native_.snapshot(id);
#endif
  for (GpuPool* pool : pools_) {
    AddSegments(*pool, id, snapshot);
    if (include_traces) AddTrace(*pool, snapshot);
  }
  return snapshot;
}

#if TG_TORCH_VERSION >= 211
void CudaAllocator::recordHistory(bool enabled, caching::CreateContextFn gather,
                                  size_t most_entries, caching::RecordContext when, bool clear,
                                  const std::vector<std::string>& skipped) {
  native_.recordHistory(enabled, gather, most_entries, when, clear, skipped);
  History::Settings settings = {enabled, gather, most_entries, when};
  for (const std::string& action : skipped)
    settings.skipped.insert(c10::CachingDeviceAllocator::parseTraceEntryAction(action));
#else
void CudaAllocator::recordHistory(bool enabled, caching::CreateContextFn gather,
                                  size_t most_entries, caching::RecordContext when, bool clear) {
  native_.recordHistory(enabled, gather, most_entries, when, clear);
  const History::Settings settings = {enabled, gather, most_entries, when};
#endif
  for (GpuPool* pool : pools_) pool->ConfigureHistory(settings, clear);
}

void CudaAllocator::attachAllocatorTraceTracker(caching::AllocatorTraceTracker tracker) {
  for (GpuPool* pool : pools_) pool->AddTracker(tracker);
  native_.attachAllocatorTraceTracker(std::move(tracker));
}

void CudaAllocator::pushCompileContext(std::string& context) {
  native_.pushCompileContext(context);
  History::CompileContexts().push_back(context);
}

void CudaAllocator::popCompileContext() {
  native_.popCompileContext();
  if (!History::CompileContexts().empty()) History::CompileContexts().pop_back();
}

#if TG_TORCH_VERSION >= 212
Context CudaAllocator::getContextForPointer(const void* address) {
  GpuPool* const pool = OwnerOf(address);
  return pool != nullptr ? pool->history().ContextOf(address)
                         : native_.getContextForPointer(address);
}
#endif

// --- Graphs and MemPools

void CudaAllocator::RegisterMempool(c10::DeviceIndex device, MempoolId id,
                                    bool has_custom_allocator) {
  GpuPool* const pool = PoolOf(device);
  if (pool == nullptr || pool->mempools().Knows(id)) return;
  bool is_older = false;
  try {
    is_older = native_.getPoolUseCount(device, id) > 0;
  } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): it has no other way to say no.
  }
  pool->mempools().Add(id, has_custom_allocator || is_older);
}

void CudaAllocator::createOrIncrefPool(c10::DeviceIndex device, MempoolId id,
                                       CustomAllocator custom) {
  RegisterMempool(device, id, custom != nullptr);
  native_.createOrIncrefPool(device, id, custom);
}

#if TG_TORCH_VERSION >= 211
void CudaAllocator::setUseOnOOM(c10::DeviceIndex device, MempoolId id, bool use) {
  native_.setUseOnOOM(device, id, use);
#else
void CudaAllocator::setUseOnOOM(c10::DeviceIndex device, MempoolId id) {
  const bool use = true;
  native_.setUseOnOOM(device, id);
#endif
  if (GpuPool* const pool = PoolOf(device, id)) pool->mempools().SetUseOnOom(id, use);
}

void CudaAllocator::beginAllocateToPool(c10::DeviceIndex device, MempoolId id,
                                        Mempools::Filter filter) {
  RegisterMempool(device, id, false);
  native_.beginAllocateToPool(device, id, filter);
  if (GpuPool* const pool = PoolOf(device)) pool->BeginRoute(id, std::move(filter));
}

void CudaAllocator::endAllocateToPool(c10::DeviceIndex device, MempoolId id) {
  if (GpuPool* const pool = PoolOf(device)) pool->EndRoute(id);
  native_.endAllocateToPool(device, id);
}

void CudaAllocator::releasePool(c10::DeviceIndex device, MempoolId id) {
  const bool is_last = native_.getPoolUseCount(device, id) == 1;
  native_.releasePool(device, id);
  if (GpuPool* const pool = PoolOf(device); pool != nullptr && is_last) pool->mempools().Retire(id);
}

bool CudaAllocator::checkPoolLiveAllocations(c10::DeviceIndex device, MempoolId id,
                                             const std::unordered_set<void*>& expected) {
  GpuPool* const pool = PoolOf(device, id);
  if (pool == nullptr) return native_.checkPoolLiveAllocations(device, id, expected);
  return Checkpoint(*pool, id).addresses() == expected;
}

std::shared_ptr<caching::AllocatorState> CudaAllocator::getCheckpointState(c10::DeviceIndex device,
                                                                           MempoolId id) {
  GpuPool* const pool = PoolOf(device, id);
  if (pool == nullptr) return native_.getCheckpointState(device, id);
  return std::make_shared<Checkpoint>(*pool, id);
}

caching::CheckpointDelta CudaAllocator::setCheckpointPoolState(
    c10::DeviceIndex device, std::shared_ptr<caching::AllocatorState> state) {
  if (const auto* ours = dynamic_cast<const Checkpoint*>(state.get())) return ours->Restore(Free);
  return native_.setCheckpointPoolState(device, std::move(state));
}

// --- Other devices and processes

void CudaAllocator::enablePeerAccess(c10::DeviceIndex device, c10::DeviceIndex owner) {
  native_.enablePeerAccess(device, owner);
  if (const GpuPool* const pool = PoolOf(owner))
    Check(tg_pool_enable_peer_access(pool->runtime(), -1, device));
}

cudaError_t CudaAllocator::memcpyAsync(void* to, int to_device, const void* from, int from_device,
                                       size_t size, cudaStream_t stream, bool peer_access) {
  if (peer_access || to_device == from_device)
    return cudaMemcpyAsync(to, from, size, cudaMemcpyDeviceToDevice, stream);
  // Only this form reaches another device's mapped memory without peer access.
  return cudaMemcpyPeerAsync(to, to_device, from, from_device, size, stream);
}

caching::ShareableHandle CudaAllocator::shareIpcHandle(void* address) {
  TORCH_CHECK(OwnerOf(address) == nullptr,
              "Tidegate: the pool's memory cannot be exported. Give its storage to "
              "tg_pytorch_make_shareable() first");
  return native_.shareIpcHandle(address);
}

}  // namespace tidegate::pytorch

const char* tg_pytorch_install_cuda(tg_runtime* const* runtimes, int32_t count) {
  namespace pytorch = tidegate::pytorch;
  return pytorch::MessageOfFailure(
      [=] { pytorch::CudaAllocator::Install({runtimes, static_cast<size_t>(count)}); });
}

void* tg_pytorch_cuda_supply(int32_t device) {
  namespace pytorch = tidegate::pytorch;
  return static_cast<pytorch::Supply*>(pytorch::CudaAllocator::installed()->PoolOf(device));
}
