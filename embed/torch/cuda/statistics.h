// The pool's figures, in the form of torch.cuda.memory_stats(). Thread-safe.
//
// The pool has no separate part for small blocks, so all of it counts as "large_pool". Like
// PyTorch's expandable segments, it counts no segments and no inactive splits.

#ifndef TIDEGATE_EMBED_TORCH_CUDA_STATISTICS_H_
#define TIDEGATE_EMBED_TORCH_CUDA_STATISTICS_H_

#include <atomic>
#include <cstdint>

#include "tidegate/tidegate.h"
#include "tidegate/torch/cuda/types.h"
#include "tidegate/torch/mutex.h"
#include "tidegate/torch/pools.h"

namespace tidegate::pytorch {

class Statistics {
 public:
  explicit Statistics(Pools& pools) : pools_(pools) {}

  void NoteRetry() { ++retries_; }
  void NoteOutOfMemory() { ++failures_; }

  // Adds the pool's statistics to those of PyTorch's own allocator.
  void AddTo(DeviceStats& stats);
  void ResetPeaks();
  void ResetAccumulated();

 private:
  Pools& pools_;
  std::atomic<int64_t> retries_ = 0;
  std::atomic<int64_t> failures_ = 0;

  Mutex mu_;
  // The pool's figures when the accumulated ones were last reset.
  tg_memory_stats baseline_ TG_GUARDED_BY(mu_){};
};

}  // namespace tidegate::pytorch

#endif  // TIDEGATE_EMBED_TORCH_CUDA_STATISTICS_H_
