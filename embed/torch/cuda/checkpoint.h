// Which blocks of a mempool were live at some moment. CUDA graph trees, which are behind
// torch.compile(mode="reduce-overhead"), go back to such a state to record another branch.

#ifndef TIDEGATE_EMBED_TORCH_CUDA_CHECKPOINT_H_
#define TIDEGATE_EMBED_TORCH_CUDA_CHECKPOINT_H_

#include <unordered_set>
#include <vector>

#include "tidegate/torch/cuda/gpu_pool.h"
#include "tidegate/torch/cuda/types.h"

namespace tidegate::pytorch {

class Checkpoint final : public caching::AllocatorState {
 public:
  Checkpoint(GpuPool& gpu, MempoolId id);

  std::unordered_set<void*> addresses() const;
  // Frees all that is live now, and allocates all that was live then, to be freed by `deleter`.
  caching::CheckpointDelta Restore(c10::DeleterFnPtr deleter) const;

 private:
  GpuPool& gpu_;
  const MempoolId id_;
  std::vector<Mempools::Block> live_;
};

}  // namespace tidegate::pytorch

#endif  // TIDEGATE_EMBED_TORCH_CUDA_CHECKPOINT_H_
