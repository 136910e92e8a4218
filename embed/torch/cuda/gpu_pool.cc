#include "tidegate/torch/cuda/gpu_pool.h"

#include <c10/cuda/CUDAFunctions.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <utility>

#include "tidegate/torch/cuda/blocks.h"

namespace tidegate::pytorch {
namespace {

// PyTorch rounds sizes to this, and so do the runtimes.
constexpr uint64_t kAlignment = 512;

int64_t Rounded(uint64_t size) { return (size + kAlignment - 1) / kAlignment * kAlignment; }

// Runs PyTorch's callbacks for low memory. One of them frees shared tensors that other processes
// have stopped using.
void RunFreeMemoryCallbacks() {
  auto* const registry = c10::FreeCudaMemoryCallbacksRegistry();
  for (const std::string& name : registry->Keys()) registry->Create(name)->Execute();
}

}  // namespace

GpuPool::GpuPool(c10::DeviceIndex device, tg_runtime* runtime, caching::CUDAAllocator& native)
    : device_(device),
      runtime_(runtime),
      native_(native),
      pools_(runtime),
      history_(device, pools_, native),
      mempools_(runtime),
      statistics_(pools_) {
  tg_device_info info = {.struct_size = sizeof(info)};
  Check(tg_runtime_device(runtime, &info));
  TORCH_CHECK(info.host_accessible == 0 && info.index == device,
              "the runtime for cuda:", static_cast<int>(device), " is on ", std::data(info.name));
  device_memory_ = info.memory;
}

void GpuPool::UpdateFastPath() {
  const MutexLock lock(mu_);
  fast_path_ = started_ && releasing_ == 0 && tagging_threads_ == 0 && !history_.active() &&
               !mempools_.active() && overseer_ == nullptr;
}

void GpuPool::FollowCaptures() {
  if (mempools_.DropEndedCaptures()) UpdateFastPath();
}

void GpuPool::Start() {
  if (started_) return;
  if (const MutexLock lock(mu_); !started_) {
    range_ = AddressRange::Of(runtime_);
    started_ = true;
  }
  UpdateFastPath();
}

void GpuPool::SetOverseer(Overseer* overseer) {
  overseer_ = overseer;
  // This takes no lock, since a forked child calls it to take the overseer away.
  if (overseer == nullptr) return;
  Start();
  UpdateFastPath();
}

bool GpuPool::IsCapturing() {
  FollowCaptures();
  return mempools_.capturing();
}

void* GpuPool::AllocateSlowly(size_t size, TorchStream stream) {
  Start();
  FollowCaptures();
  const std::optional<MempoolId> route = mempools_.Route(stream);
  const Tag* const tag = current_tag.empty() ? nullptr : &AddTag(current_tag);
  if (route && !mempools_.IsOurs(*route)) {
    TORCH_CHECK(tag == nullptr,
                "Tidegate: memory cannot be tagged in a MemPool that has an allocator of its own, "
                "or is older than install_allocator()");
    return nullptr;
  }

  void* address = TryMakingRoom(size, stream.handle, route, tag);
  if (address == nullptr && !mempools_.capturing()) {
    statistics_.NoteRetry();
    Scavenge();
    address = TryMakingRoom(size, stream.handle, route, tag);
  }
  if (address != nullptr) return address;
  Overseer* const overseer = overseer_;
  const std::string why = overseer != nullptr && !route ? overseer->Explain(size) : tg_last_error();
  if (!route && tag == nullptr) address = mempools_.Borrow(stream.handle, size);
  if (address == nullptr) ThrowOutOfMemoryOn(size, stream.handle, why);
  NoteAllocation(address, size, stream.handle, {});
  return address;
}

void GpuPool::Scavenge() {
  RunFreeMemoryCallbacks();
  native_.emptyCache();
  if (mempools_.HasReleasable()) EmptyCache();
}

void* GpuPool::TryMakingRoom(size_t size, cudaStream_t stream, std::optional<MempoolId> route,
                             const Tag* tag) {
  Overseer* const overseer = overseer_;
  // Nothing can be evicted during a capture, since that records events.
  if (overseer == nullptr || mempools_.capturing()) return TryAllocate(size, stream, route, tag);
  // The overseer outlasts its total, and there are tags only while none is in force.
  if (tag != nullptr) return TryAllocate(size, stream, route, tag);
  if (!route) return overseer->Allocate(size, stream);
  if (void* const address = TryAllocate(size, stream, route)) return address;
  // A mempool's blocks never move, but others can make way for them.
  void* const room = overseer->Allocate(size, nullptr);
  if (room == nullptr) return nullptr;
  FreeSlowly(room);
  return TryAllocate(size, stream, route);
}

void* GpuPool::TryAllocateBlock(size_t size, tg_stream stream) {
  return TryAllocate(size, static_cast<cudaStream_t>(stream), std::nullopt);
}

void* GpuPool::TryAllocate(size_t size, cudaStream_t stream, std::optional<MempoolId> route,
                           const Tag* tag) {
  void* address = nullptr;
  tg_status status = TG_OK;
  if (route) {
    status = mempools_.Allocate(*route, tag, stream, size, &address);
  } else if (tag != nullptr) {
    status = tg_tag_allocate(runtime_, tag->name.c_str(), size, stream, &address);
  } else {
    status = tg_pool_allocate(runtime_, size, stream, &address);
  }
  if (status != TG_OUT_OF_MEMORY && status != TG_TIMEOUT) Check(status);
  if (tag != nullptr) {
    pools_.NoteChange();
  } else {
    pools_.NoteAllocation();
  }
  if (address != nullptr) NoteAllocation(address, size, stream, route.value_or(MempoolId()));
  return address;
}

void GpuPool::NoteAllocation(void* address, size_t size, cudaStream_t stream, MempoolId id) {
  history_.NoteAllocation(address, size, stream, id);
  ReportToProfiler(address, Rounded(size));
}

void GpuPool::ThrowOutOfMemory(size_t size, const std::string& why) {
  ThrowOutOfMemoryOn(size, TorchStream::Current(device_).handle, why);
}

void GpuPool::ThrowOutOfMemoryOn(size_t size, cudaStream_t stream, const std::string& why) {
  using c10::CachingAllocator::format_size;
  const size_t device_free = DeviceFreeBytes();
  const tg_memory_stats stats = pools_.Stats();
  statistics_.NoteOutOfMemory();
  history_.NoteOutOfMemory(size, device_free, stream);
  c10::reportOutOfMemoryToProfiler(size, stats.allocated, stats.reserved, {c10::kCUDA, device_});
  MutexLock lock(mu_);
  const std::vector<caching::OutOfMemoryObserver> observers = observers_;
  lock.Unlock();
  for (const caching::OutOfMemoryObserver& observer : observers)
    observer(device_, size, stats.budget != 0 ? stats.budget : device_memory_, device_free);
  // It begins in PyTorch's own words, which programs that retry with a smaller batch look for.
  C10_THROW_ERROR(
      OutOfMemoryError,
      c10::str("CUDA out of memory. Tried to allocate ", format_size(size), ". GPU ",
               static_cast<int>(device_), " has a total capacity of ", format_size(device_memory_),
               " of which ", format_size(device_free), " is free. Tidegate: ", why));
}

bool GpuPool::FreeSlowly(void* address) {
  Overseer* const overseer = overseer_;
  return FreeNow(overseer != nullptr ? overseer->Release(address) : address);
}

bool GpuPool::FreeNow(void* address) {
  tg_allocation_info info = {.struct_size = sizeof(info)};
  if (const tg_status status = tg_pool_find(runtime_, address, &info); status != TG_OK)
    return status != TG_INVALID_ARGUMENT;
  // The free is recorded first, since another thread may be given the address as soon as it is
  // free.
  history_.NoteFree(address, info.size);
  FollowCaptures();
  if (!mempools_.DeferFree(address)) tg_pool_free_sync(runtime_, address);
  if (pools_.TagOf(address) != nullptr) pools_.NoteChange();
  ReportToProfiler(address, -Rounded(info.size));
  return true;
}

void GpuPool::ReportToProfiler(void* address, int64_t change) {
  if (!c10::memoryProfilingEnabled()) return;
  const tg_memory_stats stats = pools_.Stats();
  c10::reportMemoryUsageToProfiler(address, change, stats.allocated, stats.reserved,
                                   {c10::kCUDA, device_});
}

bool GpuPool::Owns(const void* address) const {
  if (pools_.TagOf(address) != nullptr) return true;
  return MayOwn(address) && (range_.size > 0 || AllocationAt(runtime_, address).size > 0);
}

void GpuPool::RecordStream(void* address, c10::cuda::CUDAStream stream) {
  const TorchStream user = TorchStream::Of(stream);
  if (!fast_path_ && mempools_.NoteUseInCapture(address, user.handle)) return;
  // An eager stream is touched only at the free, as PyTorch's allocator touches it. The import is
  // refused if the handle is also one of PyTorch's own streams, which is as good.
  if (user.external)
    tg_stream_import(runtime_, stream.device_index(), user.handle, TG_IMPORT_EAGER);
  Check(tg_pool_record_stream(runtime_, address, stream.device_index(), user.handle));
}

void GpuPool::BeginRoute(MempoolId id, Mempools::Filter filter) {
  // A graph's filter passes only capturing streams, and is set just before its capture begins.
  // A MemPool's passes the calling thread.
  FollowCaptures();
  const TorchStream stream = TorchStream::Current(device_);
  const bool about_to_capture = !filter(stream.handle);
  if (about_to_capture && !stream.external && started_ && !IsBeingCaptured(stream.handle)) {
    // No event can be recorded on the stream from here on, so this one covers its earlier frees.
    tg_point sealed = 0;
    Check(tg_record(runtime_, stream.handle, &sealed));
  }
  mempools_.Begin(id, std::move(filter), stream.handle, about_to_capture);
  UpdateFastPath();
}

void GpuPool::EndRoute(MempoolId id) {
  mempools_.End(id);
  mempools_.DropEndedCaptures();
  UpdateFastPath();
}

void GpuPool::ConfigureHistory(History::Settings settings, bool clear) {
  history_.Configure(std::move(settings), clear);
  UpdateFastPath();
}

void GpuPool::AddTracker(caching::AllocatorTraceTracker tracker) {
  history_.AddTracker(std::move(tracker));
  UpdateFastPath();
}

void GpuPool::AddObserver(caching::OutOfMemoryObserver observer) {
  const MutexLock lock(mu_);
  observers_.push_back(std::move(observer));
}

void GpuPool::CountTaggingThreads(int change) {
  tagging_threads_ += change;
  UpdateFastPath();
}

const Tag& GpuPool::AddTag(const std::string& name) {
  Start();
  return pools_.FindOrAdd(name);
}

void GpuPool::Pause(const std::string& name, bool keep) {
  const Tag* const tag = pools_.Find(name);
  if (tag == nullptr) return;
  pools_.Pause(*tag, keep);
  history_.NoteMappings();
}

void GpuPool::Resume(const std::string& name) {
  const Tag* const tag = pools_.Find(name);
  if (tag == nullptr) return;
  if (!pools_.Resume(*tag)) {
    Scavenge();
    TORCH_CHECK_WITH(OutOfMemoryError, pools_.Resume(*tag),
                     "CUDA out of memory. Tidegate: ", tg_last_error());
  }
  history_.NoteMappings();
}

void GpuPool::Synchronize() const {
  if (!started_ && !c10::cuda::hasPrimaryContext(device_)) return;
  const c10::cuda::CUDAGuard on_device(device_);
  // Another GPU may be capturing.
  const c10::cuda::CUDAStreamCaptureModeGuard relaxed(cudaStreamCaptureModeRelaxed);
  C10_CUDA_CHECK(cudaDeviceSynchronize());
}

void GpuPool::EmptyCache() {
  FollowCaptures();
  if (!started_ || mempools_.capturing()) return;
  const tg_memory_stats stats = pools_.Stats();
  if (stats.reserved == stats.allocated && !pools_.has_tags()) return;
  if (!SettleAndReleaseMempools()) return;
  pools_.Trim();
  history_.NoteMappings();
  const MutexLock lock(mu_);
  ApplyBudget();
}

bool GpuPool::SettleAndReleaseMempools() {
  // The wait does not cover work that other threads queue meanwhile, so their frees must come
  // after the release. On the slow path they wait for it.
  ++releasing_;
  const auto resume = c10::make_scope_exit([this] {
    --releasing_;
    UpdateFastPath();
  });
  UpdateFastPath();
  return mempools_.Release([this] {
    // As with cudaFree(), nothing is unmapped under earlier work, even work that record_stream()
    // never named.
    Synchronize();
    // This trim records the events that the caller's finds complete.
    pools_.Trim();
    Synchronize();
  });
}

bool GpuPool::MayBeInGraph(const void* address) {
  FollowCaptures();
  return mempools_.MayBeInGraph(AllocationAt(runtime_, address).number);
}

double GpuPool::memory_fraction() const {
  const MutexLock lock(mu_);
  const uint64_t budget = wanted_budget_.value_or(StatsOf(runtime_).budget);
  return budget == 0 ? 1 : std::min(1.0, static_cast<double>(budget) / device_memory_);
}

void GpuPool::SetMemoryFraction(double fraction) {
  TORCH_CHECK(fraction >= 0 && fraction <= 1, "the memory fraction must be from 0 to 1, not ",
              fraction);
  const MutexLock lock(mu_);
  // A budget of 0 would mean none.
  wanted_budget_ = std::max<uint64_t>(1, fraction * device_memory_);
  budget_is_due_ = true;
  ApplyBudget();
}

void GpuPool::ApplyBudget() {
  if (!wanted_budget_ || !budget_is_due_) return;
  tg_status status = tg_pool_set_budget(runtime_, -1, *wanted_budget_);
  budget_is_due_ = status != TG_OK;
  if (status == TG_OUT_OF_MEMORY)
    status = tg_pool_set_budget(runtime_, -1, pools_.Stats().reserved);
  Check(status);
}

size_t GpuPool::LargestAllocation() {
  const tg_memory_stats stats = pools_.Stats();
  size_t largest = DeviceFreeBytes();
  if (stats.budget != 0) largest = std::min(largest, stats.budget - stats.reserved);
  for (const tg_block& block : pools_.Blocks()) {
    if (block.state == TG_BLOCK_FREE) largest = std::max(largest, block.size);
  }
  return largest;
}

size_t GpuPool::DeviceFreeBytes() const {
  const c10::cuda::CUDAGuard on_device(device_);
  const c10::cuda::CUDAStreamCaptureModeGuard relaxed(cudaStreamCaptureModeRelaxed);
  size_t free = 0;
  size_t total = 0;
  C10_CUDA_CHECK(cudaMemGetInfo(&free, &total));
  return free;
}

}  // namespace tidegate::pytorch
