#include "tidegate/torch/cuda/history.h"

#include <c10/util/ApproximateClock.h>

#include <utility>

namespace tidegate::pytorch {

using caching::RecordContext;

void History::Configure(Settings settings, bool clear) {
  const MutexLock lock(mu_);
  settings_ = std::move(settings);
  if (clear || !settings_.enabled) entries_.clear();
  // Frees go unseen from here on, so the origins would be taken for those of later blocks.
  if (!settings_.enabled) origins_.clear();
  Activate();
}

void History::AddTracker(caching::AllocatorTraceTracker tracker) {
  const MutexLock lock(mu_);
  trackers_.push_back(std::move(tracker));
  Activate();
}

void History::Activate() {
  const bool wanted = settings_.enabled || !trackers_.empty();
  if (wanted && !active()) mapped_edges_ = MappedEdges();
  active_ = wanted;
}

std::vector<std::string>& History::CompileContexts() {
  thread_local std::vector<std::string> contexts;
  return contexts;
}

Context History::Gather(RecordContext level) {
  MutexLock lock(mu_);
  const auto gather = settings_.enabled && settings_.when >= level ? settings_.gather : nullptr;
  lock.Unlock();
  return gather != nullptr ? gather() : nullptr;
}

void History::NoteAllocation(void* address, size_t size, cudaStream_t stream, MempoolId pool) {
  if (!active()) return;
  NoteMappings();
  const Origin origin = {stream, pool, Gather(RecordContext::STATE)};
  const MutexLock lock(mu_);
  origins_[address] = origin;
  Record(TraceEntry::ALLOC, reinterpret_cast<uintptr_t>(address), size, origin);
}

void History::NoteFree(void* address, size_t size) {
  if (!active()) return;
  const Context here = Gather(RecordContext::ALL);
  const MutexLock lock(mu_);
  Origin origin;
  if (auto known = origins_.extract(address)) origin = std::move(known.mapped());
  if (here != nullptr) origin.context = here;
  // The pool does not say when other streams are done with a block, so both events come at once.
  for (const auto action : {TraceEntry::FREE_REQUESTED, TraceEntry::FREE_COMPLETED})
    Record(action, reinterpret_cast<uintptr_t>(address), size, origin);
}

void History::NoteOutOfMemory(size_t size, size_t device_free, cudaStream_t stream) {
  if (!active()) return;
  NoteMappings();
  const Origin origin = {stream, {}, Gather(RecordContext::STATE)};
  const MutexLock lock(mu_);
  Record(TraceEntry::OOM, device_free, size, origin);
}

void History::NoteMappings() {
  if (!active()) return;
  const MutexLock lock(mu_);
  const tg_memory_stats stats = pools_.Stats();
  if (std::exchange(layout_changes_, stats.grown + stats.shrunk) == layout_changes_) return;
  std::map<uintptr_t, int> change = MappedEdges();
  for (const auto& [address, step] : std::exchange(mapped_edges_, change)) change[address] -= step;
  // The running sum is 1 over what is newly mapped, and -1 over what was unmapped.
  int sum = 0;
  uintptr_t start = 0;
  for (const auto& [address, step] : change) {
    if (step == 0) continue;
    if (sum != 0)
      Record(sum > 0 ? TraceEntry::SEGMENT_MAP : TraceEntry::SEGMENT_UNMAP, start, address - start,
             {});
    sum += step;
    start = address;
  }
}

std::map<uintptr_t, int> History::MappedEdges() const {
  std::map<uintptr_t, int> edges;
  for (const tg_block& block : pools_.Blocks()) {
    const auto start = reinterpret_cast<uintptr_t>(block.address);
    if (edges.erase(start) == 0) edges[start] = 1;
    edges[start + block.size] = -1;
  }
  return edges;
}

void History::Record(TraceEntry::Action action, uintptr_t address, size_t size,
                     const Origin& origin) {
  TraceEntry entry(action, device_, address, size, origin.stream, origin.pool,
                   c10::getApproximateTime(),
                   settings_.when >= RecordContext::ALLOC ? origin.context : nullptr,
                   CompileContexts().empty() ? "N/A" : CompileContexts().back());
#if TG_TORCH_VERSION >= 210
  entry.user_metadata_ = native_.getUserMetadata();
#endif
  for (const caching::AllocatorTraceTracker& tracker : trackers_) tracker(entry);
  if (!settings_.enabled || settings_.skipped.contains(action)) return;
  // A snapshot has microseconds since the epoch.
  entry.time_.t_ = c10::getTimeSinceEpoch() / 1000;
  entries_.push_back(std::move(entry));
  while (entries_.size() > settings_.most_entries) entries_.pop_front();
}

Context History::ContextOf(const void* address) {
  const MutexLock lock(mu_);
  const auto known = origins_.find(address);
  return known != origins_.end() ? known->second.context : nullptr;
}

std::vector<TraceEntry> History::entries() {
  const MutexLock lock(mu_);
  return {entries_.begin(), entries_.end()};
}

}  // namespace tidegate::pytorch
