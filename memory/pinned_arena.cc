#include "tidegate/memory/pinned_arena.h"

#include <utility>

#include "tidegate/memory/internal/pool/allocator.h"

namespace tidegate {

PinnedArena::PinnedArena(std::shared_ptr<SyncManager> sync, Budget budget, ArenaOptions options) {
  const absl::StatusOr<DeviceInfo> device = sync->backend().DescribeDevice(0);
  const bool pin = options.pin.value_or(!device.ok() || !device->host_accessible);
  auto backing =
      internal::Backing::ForHost(sync->backend(), options.chunk, pin, sync->options().warn);
  allocator_ = internal::Allocator::Create(std::move(sync), std::move(budget), std::move(backing));
}

absl::Status PinnedArena::Reserve(Bytes total) { return allocator_->ReserveForHost(total); }

absl::StatusOr<Allocation> PinnedArena::Allocate(Bytes size, Bytes alignment,
                                                 const AllocateOptions& options) {
  return allocator_->AllocateForHost(size, alignment, options);
}

absl::Status PinnedArena::Free(const Allocation& allocation, const Fence& uses,
                               std::source_location where) {
  return allocator_->Free(allocation, uses, where);
}

absl::StatusOr<Bytes> PinnedArena::Trim() { return allocator_->mapper().Trim(); }

MemoryStats PinnedArena::stats() const { return allocator_->locked_heap().stats(); }
void PinnedArena::ResetPeaks() { allocator_->locked_heap().ResetPeaks(); }
Bytes PinnedArena::pinned() const { return allocator_->backing().pinned(); }

Budget PinnedArena::budget() const { return allocator_->budget(); }
SyncManager& PinnedArena::sync() const { return *allocator_->sync(); }

}  // namespace tidegate
