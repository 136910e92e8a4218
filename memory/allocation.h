// What a Pool or a PinnedArena hands out, and the figures that both keep.

#ifndef TIDEGATE_MEMORY_ALLOCATION_H_
#define TIDEGATE_MEMORY_ALLOCATION_H_

#include <cstddef>
#include <cstdint>
#include <source_location>
#include <string_view>

#include "absl/time/time.h"
#include "tidegate/base/bytes.h"
#include "tidegate/memory/budget.h"
#include "tidegate/sync/point.h"

namespace tidegate {

namespace internal {
class Allocator;
struct Block;
}  // namespace internal

// A copyable handle that must be freed exactly once; Blob and HostBuffer do that themselves.
class Allocation {
 public:
  // The empty allocation, which needs no memory. Freeing it does nothing.
  Allocation() = default;

  std::byte* data() const { return data_; }
  // As requested.
  Bytes size() const { return size_; }
  // The memory's previous users may be at work until this point.
  Point birth() const { return birth_; }

 private:
  friend class internal::Allocator;

  std::byte* data_ = nullptr;
  Bytes size_;
  Point birth_;
  const internal::Allocator* owner_ = nullptr;
  internal::Block* block_ = nullptr;
  uint64_t serial_ = 0;
};

struct AllocateOptions {
  // Names the memory in errors and reports. It is not copied: it must outlive the allocation.
  std::string_view label;
  // How long to wait for pending frees when the budget is full. Zero never waits.
  absl::Duration timeout = kDefaultMemoryTimeout;
  std::source_location where = std::source_location::current();
};

struct MemoryStats {
  // Allocated and not freed, as requested.
  Bytes live;
  // Freed, but set aside until work on another stream is ordered or complete.
  Bytes pending;
  // Held from the system. This is what the budget counts.
  Bytes reserved;
  Bytes peak_live;
  Bytes peak_reserved;
  uint64_t allocations = 0;
};

}  // namespace tidegate

#endif  // TIDEGATE_MEMORY_ALLOCATION_H_
