#include "tidegate/torch/cuda/snapshot.h"

#include <algorithm>
#include <iterator>
#include <unordered_map>
#include <vector>

#include "tidegate/torch/cuda/blocks.h"

namespace tidegate::pytorch {
namespace {

bool Continues(const caching::SegmentInfo& segment, const Mempools::Block& next) {
  return segment.address + segment.total_size == reinterpret_cast<size_t>(next.block.address) &&
         segment.stream == next.block.stream && segment.owner_private_pool_id == next.pool;
}

void Extend(caching::SegmentInfo& segment, const tg_block& block, GpuPool& gpu) {
  caching::BlockInfo& info = segment.blocks.emplace_back();
  info.size = block.size;
  info.allocated = block.state == TG_BLOCK_LIVE;
  info.active = block.state != TG_BLOCK_FREE;
  if (info.allocated) {
    info.requested_size = AllocationAt(gpu.runtime(), block.address).size;
    info.context_when_allocated = gpu.history().ContextOf(block.address);
    segment.allocated_size += info.size;
    segment.requested_size += info.requested_size;
  }
  if (info.active) segment.active_size += info.size;
  segment.total_size += info.size;
}

}  // namespace

void AddSegments(GpuPool& gpu, MempoolId only, caching::SnapshotInfo& snapshot) {
  std::unordered_map<void*, Mempools::Block> private_blocks;
  for (const Mempools::Block& known : gpu.mempools().Blocks())
    private_blocks[known.block.address] = known;
  std::vector<caching::SegmentInfo> segments;
  for (const tg_block& block : gpu.pools().Blocks()) {
    Mempools::Block next = {{}, block};
    if (const auto known = private_blocks.find(block.address); known != private_blocks.end()) {
      next.pool = known->second.pool;
      next.block.stream = known->second.block.stream;
    }
    if (only != MempoolId() && next.pool != only) continue;
    if (segments.empty() || !Continues(segments.back(), next)) {
      caching::SegmentInfo& segment = segments.emplace_back();
      segment.device = gpu.device();
      segment.address = reinterpret_cast<size_t>(block.address);
      segment.stream = static_cast<cudaStream_t>(next.block.stream);
      segment.is_large = segment.is_expandable = true;
      segment.owner_private_pool_id = next.pool;
    }
    Extend(segments.back(), block, gpu);
  }
  std::ranges::move(segments, std::back_inserter(snapshot.segments));
}

void AddTrace(GpuPool& gpu, caching::SnapshotInfo& snapshot) {
  std::vector<std::vector<TraceEntry>>& traces = snapshot.device_traces;
  traces.resize(std::max<size_t>(traces.size(), gpu.device() + 1));
  std::vector<TraceEntry>& trace = traces[gpu.device()];
  std::vector<TraceEntry> merged;
  std::ranges::merge(
      gpu.history().entries(), trace, std::back_inserter(merged),
      [](const TraceEntry& a, const TraceEntry& b) { return a.time_.t_ < b.time_.t_; });
  trace = std::move(merged);
}

}  // namespace tidegate::pytorch
