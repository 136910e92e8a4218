// The pool as PyTorch's CPU allocator.

#include <c10/core/Allocator.h>
#include <c10/core/CPUAllocator.h>

#include <atomic>
#include <cstddef>
#include <string>

#include "tidegate/torch/address_range.h"
#include "tidegate/torch/errors.h"
#include "tidegate/torch/extension.h"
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
    void* const data = expired_.load(std::memory_order_relaxed) ? nullptr : FromPool(size);
    return Wrap(data != nullptr || size == 0 ? data : earlier_.raw_allocate(size));
  }

  c10::DeleterFnPtr raw_deleter() const override { return Free; }

  void copy_data(void* to, const void* from, size_t size) const override {
    default_copy_data(to, from, size);
  }

  void SetOverseer(Overseer* overseer) override { overseer_ = overseer; }

  void* TryAllocateBlock(size_t size, tg_stream /*stream*/) override {
    void* data = nullptr;
    const tg_status status = tg_pool_allocate_sync(runtime_, size, &data);
    if (status == TG_OK) {
      c10::profiledCPUMemoryReporter().New(data, size);
    } else if (status == TG_FAILED_PRECONDITION || status == TG_DEVICE_FAILED) {
      expired_ = true;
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
        earlier_(inherited != nullptr ? inherited->earlier_ : *c10::GetCPUAllocator()) {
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

  // oneDNN frees through whichever allocator is current, so this also gets older memory.
  static void Free(void* data) {
    for (CpuAllocator* owner = newest(); owner != nullptr; owner = owner->inherited_) {
      if (!owner->range_.Contains(data)) continue;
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
  std::atomic<Overseer*> overseer_ = nullptr;
};

}  // namespace
}  // namespace tidegate::pytorch

const char* tg_pytorch_install_cpu(tg_runtime* runtime) {
  namespace pytorch = tidegate::pytorch;
  return pytorch::MessageOfFailure([=] { pytorch::CpuAllocator::Install(runtime); });
}

void* tg_pytorch_cpu_supply() {
  return static_cast<tidegate::pytorch::Supply*>(tidegate::pytorch::CpuAllocator::newest());
}
