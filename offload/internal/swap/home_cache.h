// Makes a SwapSpace's homes, and keeps those of dead slots for the next of about their size.
//
// It holds at most a quarter more than has ever been in use at once. Thread-safe.

#ifndef TIDEGATE_OFFLOAD_INTERNAL_SWAP_HOME_CACHE_H_
#define TIDEGATE_OFFLOAD_INTERNAL_SWAP_HOME_CACHE_H_

#include <cstddef>
#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <optional>

#include "absl/status/statusor.h"
#include "tidegate/base/internal/mutex.h"
#include "tidegate/offload/internal/host/home_allocator.h"

namespace tidegate::internal {

struct SlotHome {
  Home home;
  // Set where the device is the host.
  std::shared_ptr<MappedHome> mapped;
  // Zero for a home that is not the cache's: a checkpoint, or a piece of a slab, which is cheap.
  Bytes capacity;
};

class HomeCache {
 public:
  // With `mapped`, homes are from that set. Otherwise they are the allocator's own.
  HomeCache(std::shared_ptr<HomeAllocator> allocator, std::optional<MappedHomes> mapped)
      : allocator_(std::move(allocator)), mapped_(std::move(mapped)) {}

  // A home that transfers can write, with no particular contents.
  absl::StatusOr<SlotHome> Take(Bytes size);
  absl::StatusOr<SlotHome> Of(const FileRange& range);
  // `uses` are the transfers that may not have ended.
  void Put(SlotHome home, const Fence& uses, bool reusable);
  void Trim();

 private:
  using Idle = std::list<SlotHome>;

  std::optional<SlotHome> TakeIdle(Bytes capacity);
  absl::StatusOr<SlotHome> Make(Bytes capacity);
  // Takes the oldest idle homes out until they hold no more than `kept`. The caller frees them
  // once it has released the lock.
  Idle Shrink(Bytes kept) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  const std::shared_ptr<HomeAllocator> allocator_;
  std::optional<MappedHomes> mapped_;

  Mutex mu_;
  // Oldest first.
  Idle idle_ ABSL_GUARDED_BY(mu_);
  std::multimap<Bytes, Idle::iterator> by_capacity_ ABSL_GUARDED_BY(mu_);
  Bytes idle_bytes_ ABSL_GUARDED_BY(mu_);
  Bytes used_ ABSL_GUARDED_BY(mu_);
  Bytes peak_used_ ABSL_GUARDED_BY(mu_);
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_OFFLOAD_INTERNAL_SWAP_HOME_CACHE_H_
