// The pools that serve PyTorch on one device, seen as one: the runtime's own, and one for each tag.
// Paused memory is not on the device, so the statistics and the blocks leave it out. Thread-safe.

#ifndef TIDEGATE_EMBED_TORCH_POOLS_H_
#define TIDEGATE_EMBED_TORCH_POOLS_H_

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <forward_list>
#include <string>
#include <utility>
#include <vector>

#include "tidegate/tidegate.h"
#include "tidegate/torch/address_range.h"
#include "tidegate/torch/errors.h"
#include "tidegate/torch/mutex.h"

namespace tidegate::pytorch {

// The tag of the calling thread's allocations, or empty. Each library has its own.
inline thread_local std::string current_tag;

struct Tag {
  std::string name;
  AddressRange range;
  const Tag* older = nullptr;
};

inline void AppendBlock(void* blocks, const tg_block* block) {
  static_cast<std::vector<tg_block>*>(blocks)->push_back(*block);
}

class Pools {
 public:
  explicit Pools(tg_runtime* runtime) : runtime_(runtime) {}

  // These three take no lock. The last two return null if there is no such tag.
  bool has_tags() const { return newest() != nullptr; }
  const Tag* TagOf(const void* address) const {
    const Tag* tag = newest();
    while (tag != nullptr && !tag->range.Contains(address)) tag = tag->older;
    return tag;
  }
  const Tag* Find(const std::string& name) const {
    const Tag* tag = newest();
    while (tag != nullptr && tag->name != name) tag = tag->older;
    return tag;
  }

  const Tag& FindOrAdd(const std::string& name) {
    if (const Tag* const known = Find(name)) return *known;
    Check(tg_tag_create(runtime_, -1, name.c_str()));
    tg_tag_info info = {.struct_size = sizeof(info)};
    Check(tg_tag_describe(runtime_, -1, name.c_str(), &info));
    TORCH_CHECK(info.size > 0, "Tidegate: the tag \"", name,
                "\" needs addresses of its own, and none could be reserved. Either the device has "
                "no virtual memory management, or the limit on addresses (ulimit -v) is too low");
    const MutexLock lock(mu_);
    if (const Tag* const known = Find(name)) return *known;
    newest_ = &tags_.emplace_front(Tag{name, {info.start, info.size}, newest()});
    return tags_.front();
  }

  // REQUIRES: all work on the tag's memory is complete.
  void Pause(const Tag& tag, bool keep) {
    const tg_status status = tg_tag_pause(
        runtime_, -1, tag.name.c_str(), keep ? TG_CONTENTS_KEEP : TG_CONTENTS_DROP, nullptr, 0, -1);
    NoteChange();
    Check(status);
  }

  // False if there is no room. tg_last_error() then says why.
  bool Resume(const Tag& tag) {
    if (!IsPaused(tag)) return true;
    const tg_status status = tg_tag_resume(runtime_, -1, tag.name.c_str(), -1);
    if (status == TG_OUT_OF_MEMORY) return false;
    Check(status);
    // The pause counted as a free of the blocks, so this counts as an allocation of them.
    const tg_memory_stats back = StatsOf(tag);
    const MutexLock lock(mu_);
    resumed_.allocations += back.live_blocks;
    resumed_.total_requested += back.live;
    resumed_.total_allocated += back.allocated;
    Update();
    return true;
  }

  // Call it after allocating or freeing tagged memory. The peak of a sum is not the sum of the
  // peaks, so the peaks are taken over each period in which the tags' memory stands still.
  [[gnu::noinline]] void NoteChange() {
    const MutexLock lock(mu_);
    Update();
  }

  // Call it after allocating untagged memory.
  void NoteAllocation() {
    if (peaks_hidden_.load(std::memory_order_relaxed)) [[unlikely]]
      NoteChange();
  }

  tg_memory_stats Stats() {
    tg_memory_stats own = {.struct_size = sizeof(own)};
    Check(tg_pool_stats(runtime_, -1, &own));
    if (!has_tags()) return own;
    const MutexLock lock(mu_);
    Update();
    return all_;
  }

  void ResetPeaks() {
    Check(tg_pool_reset_peaks(runtime_, -1));
    if (!has_tags()) return;
    const MutexLock lock(mu_);
    all_ = own_ = tagged_ = {};
    Update();
  }

  // In order of address.
  std::vector<tg_block> Blocks() const {
    std::vector<tg_block> blocks;
    Check(tg_pool_blocks(runtime_, -1, AppendBlock, &blocks));
    if (!has_tags()) return blocks;
    for (const Tag* tag = newest(); tag != nullptr; tag = tag->older) {
      if (IsPaused(*tag)) continue;
      Check(tg_tag_blocks(runtime_, -1, tag->name.c_str(), AppendBlock, &blocks));
    }
    std::ranges::sort(blocks, {}, &tg_block::address);
    return blocks;
  }

  void Trim() {
    Check(tg_pool_trim(runtime_, -1, nullptr));
    for (const Tag* tag = newest(); tag != nullptr; tag = tag->older)
      Check(tg_tag_trim(runtime_, -1, tag->name.c_str(), nullptr));
    if (has_tags()) NoteChange();
  }

 private:
  const Tag* newest() const { return newest_.load(std::memory_order_acquire); }

  // These two do not throw, since a free uses them. They fail only after a fork and during exit.
  bool IsPaused(const Tag& tag) const {
    tg_tag_info info = {.struct_size = sizeof(info)};
    tg_tag_describe(runtime_, -1, tag.name.c_str(), &info);
    return info.paused != 0;
  }
  tg_memory_stats StatsOf(const Tag& tag) const {
    tg_memory_stats stats = {.struct_size = sizeof(stats)};
    tg_tag_stats(runtime_, -1, tag.name.c_str(), &stats);
    if (IsPaused(tag)) stats.live = stats.allocated = stats.pending = stats.live_blocks = 0;
    return stats;
  }

  // Adds all that is not a peak or the budget.
  static void Add(tg_memory_stats& to, const tg_memory_stats& more) {
    using S = tg_memory_stats;
    for (const auto field :
         {&S::live, &S::pending, &S::reserved, &S::allocations, &S::allocated, &S::live_blocks,
          &S::total_requested, &S::total_allocated, &S::total_reserved, &S::grown, &S::shrunk})
      to.*field += more.*field;
  }

  // Ends a period, and begins the next. It only reads the runtime's peaks, which have other
  // readers.
  void Update() TG_LOCKS_REQUIRED(mu_) {
    using S = tg_memory_stats;
    S own = {.struct_size = sizeof(own)};
    tg_pool_stats(runtime_, -1, &own);
    const S before = std::exchange(tagged_, resumed_);
    for (const Tag* tag = newest(); tag != nullptr; tag = tag->older) Add(tagged_, StatsOf(*tag));

    const S tagged = tagged_;
    const S all = all_;
    const S seen = std::exchange(own_, own);
    S next = own;
    Add(next, tagged_);
    bool hidden = false;
    const auto follow = [&](uint64_t S::* peak, auto level) {
      next.*peak = std::max(all.*peak, level(next));
      // A peak that has changed was reached in this period.
      if (own.*peak != seen.*peak) next.*peak = std::max(next.*peak, own.*peak + level(before));
      hidden = hidden || own.*peak + level(tagged) > next.*peak;
    };
    follow(&S::peak_live, [](const S& s) { return s.live; });
    follow(&S::peak_allocated, [](const S& s) { return s.allocated; });
    follow(&S::peak_active, [](const S& s) { return s.allocated + s.pending; });
    follow(&S::peak_reserved, [](const S& s) { return s.reserved; });
    follow(&S::peak_live_blocks, [](const S& s) { return s.live_blocks; });
    all_ = next;
    peaks_hidden_.store(hidden, std::memory_order_relaxed);
  }

  tg_runtime* const runtime_;
  std::atomic<const Tag*> newest_ = nullptr;
  // Whether a peak of the runtime's pool dates from when the tags held less. The sum can then reach
  // a new peak without changing that one, so each allocation ends a period.
  std::atomic<bool> peaks_hidden_ = false;

  Mutex mu_;
  std::forward_list<Tag> tags_ TG_GUARDED_BY(mu_);
  // The figures of all pools, of the runtime's own and of the tags', at the last Update().
  tg_memory_stats all_ TG_GUARDED_BY(mu_){};
  tg_memory_stats own_ TG_GUARDED_BY(mu_){};
  tg_memory_stats tagged_ TG_GUARDED_BY(mu_){};
  // What resuming has added to the totals.
  tg_memory_stats resumed_ TG_GUARDED_BY(mu_){};
};

}  // namespace tidegate::pytorch

#endif  // TIDEGATE_EMBED_TORCH_POOLS_H_
