// RMM's pool, reserved in one piece beforehand, which is how it packs best and is meant to be used.

#include <rmm/mr/cuda_memory_resource.hpp>
#include <rmm/mr/pool_memory_resource.hpp>
#include <vector>

#include "tidegate/bench/peers/shims/runtime_allocator.h"

namespace tidegate::peers {
namespace {

size_t PoolSize(const Setup& setup) {
  size_t free = 0;
  size_t total = 0;
  Must(cudaMemGetInfo(&free, &total));
  const size_t most = free / 10 * 9;
  return rmm::align_down(std::min(setup.budget.value_or(most), most),
                         rmm::CUDA_ALLOCATION_ALIGNMENT);
}

class Rmm final : public RuntimeAllocator {
 public:
  Rmm(const Setup& setup, size_t size)
      : RuntimeAllocator(NewStreams(setup)), pointers_(setup.slots), pool_(upstream_, size, size) {
    // A new pool belongs to the legacy stream. Taken from there piece by piece, freed blocks would
    // not merge with the rest, and it would pack up to 6% worse than it can.
    const rmm::cuda_stream_view first = StreamOf(Block());
    pool_.deallocate(first, pool_.allocate(first, size), size);
  }

  void* Allocate(const Block& block) override {
    try {
      return pointers_[block.slot] = pool_.allocate(StreamOf(block), block.size);
    } catch (const rmm::out_of_memory&) {
      return nullptr;
    }
  }

  void Free(const Block& block) override {
    pool_.deallocate(StreamOf(block), pointers_[block.slot], block.size);
  }

  std::optional<size_t> PeakReserved() override { return std::nullopt; }

 private:
  std::vector<void*> pointers_;
  rmm::mr::cuda_memory_resource upstream_;
  rmm::mr::pool_memory_resource<rmm::mr::cuda_memory_resource> pool_;
};

}  // namespace

AllocatorUnderTest* NewAllocator(const Setup& setup) { return new Rmm(setup, PoolSize(setup)); }

}  // namespace tidegate::peers
