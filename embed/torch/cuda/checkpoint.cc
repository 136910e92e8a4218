#include "tidegate/torch/cuda/checkpoint.h"

#include "tidegate/torch/cuda/blocks.h"

namespace tidegate::pytorch {

Checkpoint::Checkpoint(GpuPool& gpu, MempoolId id) : gpu_(gpu), id_(id) {
  for (Mempools::Block known : gpu.mempools().Blocks(id)) {
    if (known.block.state != TG_BLOCK_LIVE) continue;
    // Save the requested size and not the rounded one, so that a restore gives the same statistics.
    known.block.size = AllocationAt(gpu.runtime(), known.block.address).size;
    live_.push_back(known);
  }
}

std::unordered_set<void*> Checkpoint::addresses() const {
  std::unordered_set<void*> addresses;
  for (const auto& [pool, block, tag] : live_) addresses.insert(block.address);
  return addresses;
}

caching::CheckpointDelta Checkpoint::Restore(c10::DeleterFnPtr deleter) const {
  TORCH_CHECK(gpu_.mempools().Knows(id_), "the checkpoint's mempool has been released");
  TORCH_CHECK(!gpu_.mempools().capturing(), "a mempool cannot be restored during a capture");
  caching::CheckpointDelta delta;
  for (const auto& [pool, block, tag] : Checkpoint(gpu_, id_).live_) {
    gpu_.Free(block.address);
    delta.ptrs_freed.push_back(block.address);
  }
  for (const Mempools::Block& known : live_) {
    const tg_block& block = known.block;
    gpu_.mempools().AllocateAt(known);
    gpu_.history().NoteAllocation(block.address, block.size,
                                  static_cast<cudaStream_t>(block.stream), id_);
    delta.dataptrs_allocd.emplace_back(block.address, block.address, deleter,
                                       c10::Device(c10::kCUDA, gpu_.device()));
  }
  if (gpu_.pools().has_tags()) gpu_.pools().NoteChange();
  return delta;
}

}  // namespace tidegate::pytorch
