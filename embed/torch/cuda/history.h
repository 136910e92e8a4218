// One GPU's part of torch.cuda.memory._record_memory_history(): the latest events, and the stack
// that allocated each live block. Thread-safe.

#ifndef TIDEGATE_EMBED_TORCH_CUDA_HISTORY_H_
#define TIDEGATE_EMBED_TORCH_CUDA_HISTORY_H_

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include "tidegate/tidegate.h"
#include "tidegate/torch/cuda/types.h"
#include "tidegate/torch/mutex.h"
#include "tidegate/torch/pools.h"

namespace tidegate::pytorch {

class History {
 public:
  struct Settings {
    bool enabled = false;
    caching::CreateContextFn gather = nullptr;
    size_t most_entries = 0;
    caching::RecordContext when = caching::RecordContext::NEVER;
    std::set<TraceEntry::Action> skipped;
  };

  // `native` keeps the metadata that the user attaches to events.
  History(c10::DeviceIndex device, Pools& pools, caching::CUDAAllocator& native)
      : device_(device), pools_(pools), native_(native) {}

  // Whether the Note...() calls would do anything.
  bool active() const { return active_.load(std::memory_order_relaxed); }

  void Configure(Settings settings, bool clear);
  void AddTracker(caching::AllocatorTraceTracker tracker);
  // The calling thread's stack of what torch.compile is working on, which is attached to its
  // events.
  static std::vector<std::string>& CompileContexts();

  // Gathering a stack may take Python's lock, so call these under none of your own.
  void NoteAllocation(void* address, size_t size, cudaStream_t stream, MempoolId pool);
  void NoteFree(void* address, size_t size);
  void NoteOutOfMemory(size_t size, size_t device_free, cudaStream_t stream);
  // Records what has been mapped or unmapped since the last call.
  void NoteMappings();

  // Returns the stack that allocated the block, or null if none was recorded.
  Context ContextOf(const void* address);
  std::vector<TraceEntry> entries();

 private:
  struct Origin {
    cudaStream_t stream = nullptr;
    MempoolId pool;
    Context context;
  };

  // The calling thread's stack, if the settings ask for at least `level`.
  Context Gather(caching::RecordContext level);
  void Record(TraceEntry::Action action, uintptr_t address, size_t size, const Origin& origin)
      TG_LOCKS_REQUIRED(mu_);
  void Activate() TG_LOCKS_REQUIRED(mu_);
  // Where mappings begin (+1) and end (-1).
  std::map<uintptr_t, int> MappedEdges() const TG_LOCKS_REQUIRED(mu_);

  const c10::DeviceIndex device_;
  Pools& pools_;
  caching::CUDAAllocator& native_;
  std::atomic<bool> active_ = false;

  Mutex mu_;
  Settings settings_ TG_GUARDED_BY(mu_);
  std::vector<caching::AllocatorTraceTracker> trackers_ TG_GUARDED_BY(mu_);
  std::deque<TraceEntry> entries_ TG_GUARDED_BY(mu_);
  std::unordered_map<const void*, Origin> origins_ TG_GUARDED_BY(mu_);
  // The mappings as they were last recorded, and how often the pool had grown or shrunk by then.
  std::map<uintptr_t, int> mapped_edges_ TG_GUARDED_BY(mu_);
  uint64_t layout_changes_ TG_GUARDED_BY(mu_) = 0;
};

}  // namespace tidegate::pytorch

#endif  // TIDEGATE_EMBED_TORCH_CUDA_HISTORY_H_
