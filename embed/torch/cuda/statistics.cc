#include "tidegate/torch/cuda/statistics.h"

namespace tidegate::pytorch {
namespace {

// One quantity: what there is now, its peak, and all that was ever added to it.
struct Figure {
  uint64_t current;
  uint64_t peak;
  uint64_t total;
};

void AddFigure(c10::CachingAllocator::StatArray& stats, Figure now, Figure baseline) {
  using c10::CachingAllocator::StatType;
  for (const StatType type : {StatType::AGGREGATE, StatType::LARGE_POOL}) {
    c10::CachingAllocator::Stat& stat = stats[static_cast<size_t>(type)];
    stat.current += now.current;
    stat.peak += now.peak;
    stat.allocated += now.total - baseline.total;
    stat.freed += (now.total - now.current) - (baseline.total - baseline.current);
  }
}

}  // namespace

void Statistics::AddTo(DeviceStats& stats) {
  const MutexLock lock(mu_);
  const tg_memory_stats now = pools_.Stats();
  const auto add = [&](c10::CachingAllocator::StatArray& to, auto figure_of) TG_LOCKS_REQUIRED(
                       mu_) { AddFigure(to, figure_of(now), figure_of(baseline_)); };
  using S = const tg_memory_stats&;
  const auto blocks = [](S s) { return Figure{s.live_blocks, s.peak_live_blocks, s.allocations}; };
  add(stats.allocation, blocks);
  add(stats.active, blocks);
  add(stats.requested_bytes, [](S s) { return Figure{s.live, s.peak_live, s.total_requested}; });
  add(stats.allocated_bytes,
      [](S s) { return Figure{s.allocated, s.peak_allocated, s.total_allocated}; });
  add(stats.active_bytes,
      [](S s) { return Figure{s.allocated + s.pending, s.peak_active, s.total_allocated}; });
  add(stats.reserved_bytes,
      [](S s) { return Figure{s.reserved, s.peak_reserved, s.total_reserved}; });
  stats.num_device_alloc += now.grown - baseline_.grown;
  stats.num_device_free += now.shrunk - baseline_.shrunk;
  stats.num_alloc_retries += retries_;
  stats.num_ooms += failures_;
}

void Statistics::ResetPeaks() { pools_.ResetPeaks(); }

void Statistics::ResetAccumulated() {
  const MutexLock lock(mu_);
  baseline_ = pools_.Stats();
  retries_ = failures_ = 0;
}

}  // namespace tidegate::pytorch
