// The driver's own pool, told to keep what it has reserved, as PyTorch and RMM tell it.

#include <limits>
#include <utility>
#include <vector>

#include "tidegate/bench/peers/shims/runtime_allocator.h"

namespace tidegate::peers {
namespace {

class MallocAsync final : public RuntimeAllocator {
 public:
  explicit MallocAsync(const Setup& setup)
      : RuntimeAllocator(NewStreams(setup)), pointers_(setup.slots) {
    Must(cudaDeviceGetDefaultMemPool(&pool_, 0));
    uint64_t keep = std::numeric_limits<uint64_t>::max();
    Must(cudaMemPoolSetAttribute(pool_, cudaMemPoolAttrReleaseThreshold, &keep));
  }

  // A device has one such pool, which the next trial must find as good as new.
  ~MallocAsync() override {
    for (void* pointer : pointers_) {
      if (pointer != nullptr) Must(cudaFreeAsync(pointer, nullptr));
    }
    Must(cudaDeviceSynchronize());
    Must(cudaMemPoolTrimTo(pool_, 0));
    uint64_t peak = 0;
    Must(cudaMemPoolSetAttribute(pool_, cudaMemPoolAttrReservedMemHigh, &peak));
  }

  void* Allocate(const Block& block) override {
    void* pointer = nullptr;
    const cudaError_t error = cudaMallocAsync(&pointer, block.size, StreamOf(block));
    if (error == cudaErrorMemoryAllocation) return nullptr;
    Must(error);
    return pointers_[block.slot] = pointer;
  }

  void Free(const Block& block) override {
    Must(cudaFreeAsync(std::exchange(pointers_[block.slot], nullptr), StreamOf(block)));
  }

  std::optional<size_t> PeakReserved() override {
    uint64_t peak = 0;
    Must(cudaMemPoolGetAttribute(pool_, cudaMemPoolAttrReservedMemHigh, &peak));
    return peak;
  }

 private:
  std::vector<void*> pointers_;
  cudaMemPool_t pool_ = nullptr;
};

}  // namespace

AllocatorUnderTest* NewAllocator(const Setup& setup) { return new MallocAsync(setup); }

}  // namespace tidegate::peers
