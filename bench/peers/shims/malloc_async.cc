// The driver's own pool, told to keep what it has reserved, as PyTorch and RMM tell it.

#include <limits>

#include "tidegate/bench/peers/shims/runtime_contestant.h"

namespace tidegate::peers {
namespace {

class MallocAsync final : public RuntimeContestant {
 public:
  explicit MallocAsync(const Setup& setup) : RuntimeContestant(setup) {
    Must(cudaDeviceGetDefaultMemPool(&pool_, 0));
    uint64_t keep = std::numeric_limits<uint64_t>::max();
    Must(cudaMemPoolSetAttribute(pool_, cudaMemPoolAttrReleaseThreshold, &keep));
  }

  void* Allocate(const Block& block) override {
    const cudaError_t error = cudaMallocAsync(&PointerOf(block), block.size, StreamOf(block));
    if (error == cudaErrorMemoryAllocation) return nullptr;
    Must(error);
    return PointerOf(block);
  }

  void Free(const Block& block) override { Must(cudaFreeAsync(PointerOf(block), StreamOf(block))); }

  std::optional<size_t> PeakReserved() override {
    uint64_t peak = 0;
    Must(cudaMemPoolGetAttribute(pool_, cudaMemPoolAttrReservedMemHigh, &peak));
    return peak;
  }

 private:
  cudaMemPool_t pool_ = nullptr;
};

}  // namespace

Contestant* NewContestant(const Setup& setup) { return new MallocAsync(setup); }

}  // namespace tidegate::peers
