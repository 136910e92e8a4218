#include "tidegate/memory/internal/pool/memory_counters.h"

#include <algorithm>

namespace tidegate::internal {

void MemoryCounters::AddShard(ShardCounters& shard) {
  shard.serial_ += stats_.allocations * kShardCount;
  shards_.push_back(&shard);
}

void MemoryCounters::Grow(Bytes size) {
  stats_.reserved += size;
  stats_.total_reserved += size;
  stats_.peak_reserved = std::max(stats_.peak_reserved, stats_.reserved);
  ++stats_.grown;
}

void MemoryCounters::Shrink(Bytes size) {
  stats_.reserved -= size;
  ++stats_.shrunk;
}

uint64_t MemoryCounters::Sum(Measure measure) const {
  uint64_t sum = 0;
  for (const ShardCounters* shard : shards_) sum += shard->used(measure);
  return sum;
}

uint64_t MemoryCounters::Peak(Measure measure) const {
  uint64_t peak = 0;
  for (const ShardCounters* shard : shards_) peak += shard->quota_[measure];
  return peak;
}

void MemoryCounters::Rebalance() {
  for (ShardCounters* shard : shards_) {
    if (!shard->overdrawn()) continue;
    for (const Measure measure : ShardCounters::kMeasures) Cover(*shard, measure);
  }
}

void MemoryCounters::Cover(ShardCounters& overdrawn, Measure measure) {
  // Half is tried first, so that two busy shards do not take everything from each other in turn.
  for (const int64_t parts : {2, 1}) {
    if (overdrawn.unused_[measure] >= 0) return;
    for (ShardCounters* other : shards_) {
      const int64_t taken = std::max<int64_t>(other->unused_[measure], 0) / parts;
      other->AddQuota(measure, -taken);
      overdrawn.AddQuota(measure, taken);
    }
  }
  overdrawn.AddQuota(measure, std::max<int64_t>(-overdrawn.unused_[measure], 0));
}

void MemoryCounters::ResetPeaks() {
  stats_.peak_reserved = stats_.reserved;
  for (ShardCounters* shard : shards_) {
    for (const Measure measure : ShardCounters::kMeasures)
      shard->AddQuota(measure, -shard->unused_[measure]);
  }
}

MemoryStats MemoryCounters::Collect() {
  Rebalance();
  // Each shard has counted on from the last total, and now goes on from the new one.
  const uint64_t before = stats_.allocations;
  for (const ShardCounters* shard : shards_)
    stats_.allocations += (shard->serial_ / kShardCount) - before;
  MemoryStats stats = stats_;
  for (ShardCounters* shard : shards_) {
    shard->serial_ = (stats.allocations * kShardCount) + (shard->serial_ % kShardCount);
    stats.total_requested += shard->total_requested_;
    stats.total_allocated += shard->total_allocated_;
  }
  stats.live = live();
  stats.pending = pending();
  stats.allocated = Bytes(Sum(ShardCounters::kAllocated));
  stats.live_blocks = Sum(ShardCounters::kBlocks);
  stats.peak_live = Bytes(Peak(ShardCounters::kLive));
  stats.peak_allocated = Bytes(Peak(ShardCounters::kAllocated));
  stats.peak_active = Bytes(Peak(ShardCounters::kActive));
  stats.peak_live_blocks = Peak(ShardCounters::kBlocks);
  return stats;
}

}  // namespace tidegate::internal
