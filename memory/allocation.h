// What a Pool or a PinnedArena hands out, and the statistics that both keep. All are plain values
// that any thread may copy.

#ifndef TIDEGATE_MEMORY_ALLOCATION_H_
#define TIDEGATE_MEMORY_ALLOCATION_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <source_location>
#include <string_view>

#include "absl/time/time.h"
#include "tidegate/base/bytes.h"
#include "tidegate/device/handles.h"
#include "tidegate/memory/budget.h"
#include "tidegate/sync/point.h"

namespace tidegate {

namespace internal {
class Allocator;
class LockedHeap;
struct Block;
// The number of shards, each with its own lock, that a pool can have.
inline constexpr uint64_t kShardCount = 64;
}  // namespace internal

// A copyable handle that must be freed exactly once; Blob and HostBuffer do that themselves.
class Allocation {
 public:
  // The empty allocation, which needs no memory. Freeing it does nothing.
  Allocation() = default;

  std::byte* data() const { return data_; }
  // The size that was requested, before rounding.
  Bytes size() const { return size_; }
  // Work of the memory's previous owners may be running until this point. It is null if there is
  // none.
  Point birth() const { return birth_; }
  // Is above MemoryStats::allocations as it was read before this allocation, and no more than it is
  // afterwards. Allocations on different streams can have the same number.
  uint64_t number() const { return serial_ / internal::kShardCount; }

 private:
  friend class internal::Allocator;
  friend class internal::LockedHeap;

  std::byte* data_ = nullptr;
  Bytes size_;
  Point birth_;
  const internal::LockedHeap* owner_ = nullptr;
  internal::Block* block_ = nullptr;
  uint64_t serial_ = 0;
};

struct AllocateOptions {
  // Names the memory in errors and reports. It is not copied: it must outlive the allocation.
  std::string_view label;
  // How long to wait for pending frees when the budget is full. Zero never waits.
  absl::Duration timeout = kDefaultMemoryTimeout;
  std::source_location where = std::source_location::current();
  // Takes only memory that is to spare, as a prefetch should. The request does not wait, evict or
  // overtake one that waits, and its kResourceExhausted has no message, so failing is cheap.
  bool opportunistic = false;
};

struct MemoryStats {
  // The bytes that are allocated and not yet freed, as requested.
  Bytes live;
  // The bytes that are freed but cannot be reused until work on another stream is ordered or
  // complete. It leaves out what a graph or a PrivatePool keeps for its own reuse.
  Bytes pending;
  // The bytes that have been taken from the system. This is what the budget counts.
  Bytes reserved;
  Bytes peak_live;
  Bytes peak_reserved;
  uint64_t allocations = 0;

  // As `live`, but rounded up to the alignment.
  Bytes allocated;
  Bytes peak_allocated;
  // The peak of `allocated` plus `pending`.
  Bytes peak_active;
  uint64_t live_blocks = 0;
  uint64_t peak_live_blocks = 0;
  // All that was ever added to `live`, `allocated` and `reserved`.
  Bytes total_requested;
  Bytes total_allocated;
  Bytes total_reserved;
  // How often memory was taken from the system, and given back.
  uint64_t grown = 0;
  uint64_t shrunk = 0;
};

// One block of a pool's memory, as a snapshot lists it.
struct BlockInfo {
  enum class State : uint8_t { kLive, kPending, kFree };

  std::byte* address = nullptr;
  // The size, rounded up to the alignment.
  Bytes size;
  State state = State::kFree;
  // The stream that reuses the block once it is freed. Unset for AllocateSync() and for a
  // PrivatePool.
  std::optional<StreamHandle> stream;
  // The point of the graph or PrivatePool that reuses the block, or null.
  Point owner;
};

}  // namespace tidegate

#endif  // TIDEGATE_MEMORY_ALLOCATION_H_
