// The pool's blocks and history, in the form of torch.cuda.memory._snapshot().

#ifndef TIDEGATE_EMBED_TORCH_CUDA_SNAPSHOT_H_
#define TIDEGATE_EMBED_TORCH_CUDA_SNAPSHOT_H_

#include "tidegate/torch/cuda/gpu_pool.h"
#include "tidegate/torch/cuda/types.h"

namespace tidegate::pytorch {

// Adds to a snapshot of PyTorch's own allocator. A segment is a run of mapped memory that belongs
// to one stream and one mempool. Unless `only` is {0, 0}, the other mempools are left out.
void AddSegments(GpuPool& gpu, MempoolId only, caching::SnapshotInfo& snapshot);
void AddTrace(GpuPool& gpu, caching::SnapshotInfo& snapshot);

}  // namespace tidegate::pytorch

#endif  // TIDEGATE_EMBED_TORCH_CUDA_SNAPSHOT_H_
