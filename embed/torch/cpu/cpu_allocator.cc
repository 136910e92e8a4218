// The pool as PyTorch's CPU allocator.

#include <c10/core/Allocator.h>
#include <c10/core/CPUAllocator.h>

#include <atomic>
#include <cstddef>
#include <string>
#include <utility>

#include "tidegate/torch/address_range.h"
#include "tidegate/torch/errors.h"
#include "tidegate/torch/extension.h"
#include "tidegate/torch/pools.h"
#include "tidegate/torch/supply.h"

namespace tidegate::pytorch {
namespace {

// Never destroyed, since tensors are freed until the process ends.
class CpuAllocator final : public c10::Allocator, public Supply {
 public:
  static void Install(tg_runtime* runtime) {
    auto* const allocator = new CpuAllocator(runtime, newest_.load());
    newest_ = allocator;
    c10::SetCPUAllocator(allocator, kPriority);
  }

  static CpuAllocator* newest() { return newest_.load(std::memory_order_acquire); }

  c10::DataPtr allocate(size_t size) override {
    void* const data =
        detours_.load(std::memory_order_relaxed) == 0 ? FromPool(size) : Detour(size);
    return Wrap(data != nullptr || size == 0 ? data : earlier_.raw_allocate(size));
  }

  c10::DeleterFnPtr raw_deleter() const override { return Free; }

  void copy_data(void* to, const void* from, size_t size) const override {
    default_copy_data(to, from, size);
  }

  Pools& pools() { return pools_; }

  void SetTag(std::string tag) {
    if (!tag.empty()) pools_.FindOrAdd(tag);
    const int change = static_cast<int>(!tag.empty()) - static_cast<int>(!current_tag.empty());
    current_tag = std::move(tag);
    detours_ += change;
  }

  void Pause(const std::string& name, bool keep) { pools_.Pause(pools_.FindOrAdd(name), keep); }

  void Resume(const std::string& name) {
    TORCH_CHECK_WITH(OutOfMemoryError, pools_.Resume(pools_.FindOrAdd(name)),
                     "CPU out of memory. Tidegate: ", tg_last_error());
  }

  void SetOverseer(Overseer* overseer) override { overseer_ = overseer; }

  void* TryAllocateBlock(size_t size, tg_stream /*stream*/) override {
    void* data = nullptr;
    const tg_status status = tg_pool_allocate_sync(runtime_, size, &data);
    if (status == TG_OK) {
      pools_.NoteAllocation();
      c10::profiledCPUMemoryReporter().New(data, size);
    } else if (status == TG_FAILED_PRECONDITION || status == TG_DEVICE_FAILED) {
      if (!expired_.exchange(true)) ++detours_;
    } else if (status != TG_OUT_OF_MEMORY) {
      Check(status);
    }
    return data;
  }

  void FreeBlock(void* block) override {
    c10::profiledCPUMemoryReporter().Delete(block);
    // Where the runtime refuses, the memory stays until the process ends.
    tg_pool_free_sync(runtime_, block);
  }

  [[noreturn]] void ThrowOutOfMemory(size_t size, const std::string& why) override {
    c10::profiledCPUMemoryReporter().OutOfMemory(size);
    // Tools that search for the largest batch size recognise an out-of-memory error by one of these
    // phrases.
    C10_THROW_ERROR(OutOfMemoryError,
                    c10::str("CPU out of memory. DefaultCPUAllocator: can't allocate memory: you "
                             "tried to allocate ",
                             size, " bytes. Tidegate: ", why));
  }

  tg_stream CurrentStream() override { return nullptr; }
  bool IsCapturing() override { return false; }

 private:
  // This is higher than the priority of the allocators that PyTorch registers as its libraries
  // load.
  static constexpr uint8_t kPriority = 1;

  CpuAllocator(tg_runtime* runtime, CpuAllocator* inherited)
      : runtime_(runtime),
        range_(AddressRange::Of(runtime)),
        inherited_(inherited),
        earlier_(inherited != nullptr ? inherited->earlier_ : *c10::GetCPUAllocator()),
        // A forked child has only the thread that forked.
        detours_(current_tag.empty() ? 0 : 1),
        pools_(runtime) {
    TORCH_CHECK(range_.size > 0,
                "the CPU's pool could not reserve its addresses. Raise the limit (ulimit -v)");
    TORCH_CHECK(earlier_.raw_deleter() != nullptr,
                "PyTorch already has a CPU allocator of another kind, which cannot be replaced");
  }

  static c10::DataPtr Wrap(void* data) { return {data, data, Free, c10::Device(c10::kCPU)}; }

  // Null in the child of a fork and during exit, where the runtime refuses every call.
  void* FromPool(size_t size) {
    Overseer* const overseer = overseer_.load(std::memory_order_acquire);
    void* const data = overseer != nullptr && size > 0 ? overseer->Allocate(size, nullptr)
                                                       : TryAllocateBlock(size, nullptr);
    if (data == nullptr && size > 0 && !expired_) [[unlikely]]
      ThrowOutOfMemory(size, overseer != nullptr ? overseer->Explain(size) : tg_last_error());
    return data;
  }

  // FromPool() for when the runtime has expired, or some thread has a tag.
  [[gnu::noinline]] void* Detour(size_t size) {
    if (expired_) return nullptr;
    if (current_tag.empty() || size == 0) return FromPool(size);
    // This fails only where the runtime refuses every call, which FromPool() handles.
    if (tg_tag_create(runtime_, -1, current_tag.c_str()) != TG_OK) return FromPool(size);
    void* data = nullptr;
    const tg_status status =
        tg_tag_allocate_sync(runtime_, pools_.FindOrAdd(current_tag).name.c_str(), size, &data);
    if (status == TG_OUT_OF_MEMORY) ThrowOutOfMemory(size, tg_last_error());
    Check(status);
    pools_.NoteChange();
    c10::profiledCPUMemoryReporter().New(data, size);
    return data;
  }

  // False if the memory has no tag of this allocator's.
  [[gnu::noinline]] bool FreeIfTagged(void* data) {
    if (pools_.TagOf(data) == nullptr) return false;
    c10::profiledCPUMemoryReporter().Delete(data);
    if (tg_pool_free_sync(runtime_, data) == TG_OK) pools_.NoteChange();
    return true;
  }

  // oneDNN frees through whichever allocator is current, so this also gets older memory.
  static void Free(void* data) {
    for (CpuAllocator* owner = newest(); owner != nullptr; owner = owner->inherited_) {
      if (!owner->range_.Contains(data)) {
        if (owner->FreeIfTagged(data)) return;
        continue;
      }
      Overseer* const overseer = owner->overseer_.load(std::memory_order_acquire);
      owner->FreeBlock(overseer != nullptr ? overseer->Release(data) : data);
      return;
    }
    if (data != nullptr) newest()->earlier_.raw_deallocate(data);
  }

  static inline std::atomic<CpuAllocator*> newest_ = nullptr;

  tg_runtime* const runtime_;
  const AddressRange range_;
  // The allocator of the parent process, whose tensors a forked child may still free.
  CpuAllocator* const inherited_;
  // The allocator that PyTorch had before this one was installed.
  c10::Allocator& earlier_;
  std::atomic<bool> expired_ = false;
  // The number of threads that have a tag, plus one once the runtime has expired.
  std::atomic<int> detours_;
  std::atomic<Overseer*> overseer_ = nullptr;
  Pools pools_;
};

}  // namespace
}  // namespace tidegate::pytorch

const char* tg_pytorch_install_cpu(tg_runtime* runtime) {
  namespace pytorch = tidegate::pytorch;
  return pytorch::MessageOfFailure([=] { pytorch::CpuAllocator::Install(runtime); });
}

const char* tg_pytorch_cpu_set_tag(const char* tag) {
  namespace pytorch = tidegate::pytorch;
  return pytorch::MessageOfFailure([=] { pytorch::CpuAllocator::newest()->SetTag(tag); });
}

const char* tg_pytorch_cpu_pause(const char* tag, int32_t keep) {
  namespace pytorch = tidegate::pytorch;
  return pytorch::MessageOfFailure([=] { pytorch::CpuAllocator::newest()->Pause(tag, keep != 0); });
}

const char* tg_pytorch_cpu_resume(const char* tag) {
  namespace pytorch = tidegate::pytorch;
  return pytorch::MessageOfFailure([=] { pytorch::CpuAllocator::newest()->Resume(tag); });
}

const char* tg_pytorch_cpu_stats(int32_t /*device*/, tg_memory_stats* stats) {
  namespace pytorch = tidegate::pytorch;
  return pytorch::MessageOfFailure(
      [=] { *stats = pytorch::CpuAllocator::newest()->pools().Stats(); });
}

const char* tg_pytorch_cpu_reset_peaks(int32_t /*device*/) {
  namespace pytorch = tidegate::pytorch;
  return pytorch::MessageOfFailure([=] { pytorch::CpuAllocator::newest()->pools().ResetPeaks(); });
}

const char* tg_pytorch_cpu_trim(int32_t /*device*/) {
  namespace pytorch = tidegate::pytorch;
  return pytorch::MessageOfFailure([=] { pytorch::CpuAllocator::newest()->pools().Trim(); });
}

void* tg_pytorch_cpu_supply() {
  return static_cast<tidegate::pytorch::Supply*>(tidegate::pytorch::CpuAllocator::newest());
}
