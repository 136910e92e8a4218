// The counters behind an allocator's MemoryStats.
//
// A peak is of the whole pool, but a counter that all threads wrote would slow each of them. So the
// peak is divided among the shards as quotas. While each stays within its quota, the pool cannot
// be above its peak. A shard that overdraws takes what the others are not using, and the peak rises
// only by what is still missing then. So the peaks are exact.

#ifndef TIDEGATE_MEMORY_INTERNAL_POOL_MEMORY_COUNTERS_H_
#define TIDEGATE_MEMORY_INTERNAL_POOL_MEMORY_COUNTERS_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "tidegate/base/bytes.h"
#include "tidegate/memory/allocation.h"

namespace tidegate::internal {

// The counters of one shard, under its lock.
class ShardCounters {
 public:
  explicit ShardCounters(size_t index) : serial_(index) {}

  // Counts a block of `size` that becomes live, and returns its serial number. That is the
  // allocation's number times kShardCount, plus the shard's index.
  [[gnu::always_inline]] uint64_t Add(Bytes requested, Bytes size) {
    Use(requested, size, 1);
    total_requested_ += requested;
    total_allocated_ += size;
    return serial_ += kShardCount;
  }
  [[gnu::always_inline]] void Remove(Bytes requested, Bytes size) { Use(requested, size, -1); }
  void AddPending(Bytes size) { unused_[kActive] -= static_cast<int64_t>(size.count()); }
  void RemovePending(Bytes size) { unused_[kActive] += static_cast<int64_t>(size.count()); }

  // If this is true after Add(), MemoryCounters::Rebalance() must run before the block is used.
  bool overdrawn() const {
    return (unused_[kLive] | unused_[kAllocated] | unused_[kActive] | unused_[kBlocks]) < 0;
  }
  Bytes pending() const { return Bytes(used(kActive) - used(kAllocated)); }
  uint64_t last_serial() const { return serial_; }

 private:
  friend class MemoryCounters;

  // What has a peak: requested bytes, rounded bytes, those with the pending ones, and blocks.
  enum Measure : uint8_t { kLive, kAllocated, kActive, kBlocks };
  static constexpr std::array kMeasures = {kLive, kAllocated, kActive, kBlocks};

  [[gnu::always_inline]] void Use(Bytes requested, Bytes size, int64_t blocks) {
    unused_[kLive] -= blocks * static_cast<int64_t>(requested.count());
    unused_[kAllocated] -= blocks * static_cast<int64_t>(size.count());
    unused_[kActive] -= blocks * static_cast<int64_t>(size.count());
    unused_[kBlocks] -= blocks;
  }
  uint64_t used(Measure measure) const { return quota_[measure] - unused_[measure]; }
  void AddQuota(Measure measure, int64_t amount) {
    quota_[measure] += amount;
    unused_[measure] += amount;
  }

  std::array<int64_t, kMeasures.size()> unused_{};
  uint64_t serial_;
  Bytes total_requested_;
  Bytes total_allocated_;
  std::array<int64_t, kMeasures.size()> quota_{};
};

// The counters of a whole allocator. Every shard's lock is held for a change, so any one of them
// is enough to read reserved().
class MemoryCounters {
 public:
  // `shard` must outlive this object. It needs none of the other shards' locks.
  void AddShard(ShardCounters& shard);

  void Grow(Bytes size);
  void Shrink(Bytes size);
  Bytes reserved() const { return stats_.reserved; }
  Bytes live() const { return Bytes(Sum(ShardCounters::kLive)); }
  Bytes pending() const {
    return Bytes(Sum(ShardCounters::kActive) - Sum(ShardCounters::kAllocated));
  }

  // Brings every shard back within its quotas.
  void Rebalance();
  void ResetPeaks();
  // Later allocations get numbers above the result's count of allocations.
  MemoryStats Collect();

 private:
  using Measure = ShardCounters::Measure;

  uint64_t Sum(Measure measure) const;
  uint64_t Peak(Measure measure) const;
  void Cover(ShardCounters& overdrawn, Measure measure);

  std::vector<ShardCounters*> shards_;
  // What concerns reserved memory, and the count of allocations at the last Collect().
  MemoryStats stats_;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_MEMORY_INTERNAL_POOL_MEMORY_COUNTERS_H_
