// PyTorch's caching allocator, through its raw calls, which are cheaper than a tensor's DataPtr.

#include <c10/cuda/CUDACachingAllocator.h>

#include "tidegate/bench/peers/shims/runtime_contestant.h"

// libtorch_cuda would call it. The library exports it, but no header declares it.
namespace c10::cuda::_internal {
void setHasPrimaryContext(bool (*function)(DeviceIndex));
}  // namespace c10::cuda::_internal

namespace tidegate::peers {
namespace {

class PyTorch final : public RuntimeContestant {
 public:
  explicit PyTorch(const Setup& setup) : RuntimeContestant(setup) {
    c10::cuda::_internal::setHasPrimaryContext([](c10::DeviceIndex) { return true; });
    allocator_.init(1);
    if (!setup.budget.has_value()) return;
    size_t free = 0;
    size_t total = 0;
    Must(cudaMemGetInfo(&free, &total));
    allocator_.setMemoryFraction(std::min(1.0, static_cast<double>(*setup.budget) / total), 0);
  }

  void* Allocate(const Block& block) override {
    try {
      return PointerOf(block) = allocator_.raw_alloc_with_stream(block.size, StreamOf(block));
    } catch (const c10::OutOfMemoryError&) {
      return nullptr;
    }
  }

  // stream.wait_stream() and tensor.record_stream().
  void Share(const Block& block, uint16_t stream) override {
    RuntimeContestant::Share(block, stream);
    void* const pointer = PointerOf(block);
    c10::DataPtr data(pointer, pointer, allocator_.raw_deleter(), c10::Device(c10::kCUDA, 0));
    allocator_.recordStream(
        data, c10::cuda::getStreamFromExternal(static_cast<cudaStream_t>(NativeStream(stream)), 0));
    data.release_context();
  }
  void Join(const Block&, uint16_t) override {}

  void Free(const Block& block) override { allocator_.raw_delete(PointerOf(block)); }

  std::optional<size_t> PeakReserved() override {
    constexpr auto kAll = static_cast<size_t>(c10::CachingAllocator::StatType::AGGREGATE);
    return allocator_.getDeviceStats(0).reserved_bytes[kAll].peak;
  }

 private:
  c10::cuda::CUDACachingAllocator::CUDAAllocator& allocator_ =
      *c10::cuda::CUDACachingAllocator::get();
};

}  // namespace

Contestant* NewContestant(const Setup& setup) { return new PyTorch(setup); }

}  // namespace tidegate::peers
