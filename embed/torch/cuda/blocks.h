// C++ wrappers for the C interface's queries about a pool: its blocks, statistics and allocations.

#ifndef TIDEGATE_EMBED_TORCH_CUDA_BLOCKS_H_
#define TIDEGATE_EMBED_TORCH_CUDA_BLOCKS_H_

#include <cstdint>
#include <vector>

#include "tidegate/tidegate.h"
#include "tidegate/torch/errors.h"
#include "tidegate/torch/pools.h"

namespace tidegate::pytorch {

inline std::vector<tg_block> BlocksOf(tg_private_pool* pool) {
  std::vector<tg_block> blocks;
  Check(tg_private_pool_blocks(pool, AppendBlock, &blocks));
  return blocks;
}

// Those of the untagged memory alone. Pools::Stats() has all.
inline tg_memory_stats StatsOf(tg_runtime* runtime) {
  tg_memory_stats stats = {.struct_size = sizeof(stats)};
  Check(tg_pool_stats(runtime, -1, &stats));
  return stats;
}

// All zeros unless the address starts a live allocation.
inline tg_allocation_info AllocationAt(tg_runtime* runtime, const void* address) {
  tg_allocation_info info = {.struct_size = sizeof(info)};
  tg_pool_find(runtime, address, &info);
  return info;
}

}  // namespace tidegate::pytorch

#endif  // TIDEGATE_EMBED_TORCH_CUDA_BLOCKS_H_
