#include "tidegate/memory/pool.h"

#include <utility>

#include "tidegate/base/status.h"
#include "tidegate/memory/internal/pool/allocator.h"

namespace tidegate {

absl::StatusOr<Pool> Pool::Create(std::shared_ptr<SyncManager> sync, Budget budget, int device,
                                  const PoolOptions& options) {
  TG_ASSIGN_OR_RETURN(auto backing, internal::Backing::ForDevice(sync->backend(), device, options));
  return Pool(internal::Allocator::Create(std::move(sync), std::move(budget), std::move(backing)));
}

Pool::Pool(std::shared_ptr<internal::Allocator> allocator) : allocator_(std::move(allocator)) {}

absl::StatusOr<Allocation> Pool::Allocate(Bytes size, const Stream& stream,
                                          const AllocateOptions& options) {
  return allocator_->Allocate(size, stream, options);
}

absl::StatusOr<Allocation> Pool::AllocateSync(Bytes size, const AllocateOptions& options) {
  return allocator_->AllocateForHost(size, 1_B, options);
}

absl::Status Pool::Use(const Allocation& allocation, const Stream& stream) {
  return allocator_->Use(allocation, stream);
}

absl::Status Pool::RecordStream(const Allocation& allocation, const Stream& stream) {
  return allocator_->RecordStream(allocation, stream);
}

absl::Status Pool::Free(const Allocation& allocation, std::source_location where) {
  return allocator_->Free(allocation, where);
}

absl::Status Pool::Free(const Allocation& allocation, const Fence& uses,
                        std::source_location where) {
  return allocator_->Free(allocation, uses, where);
}

absl::StatusOr<Fence> Pool::UsesOf(const Allocation& allocation) {
  return allocator_->UsesOf(allocation);
}

absl::StatusOr<Bytes> Pool::Trim() { return allocator_->mapper().Trim(); }

absl::Status Pool::Pause(const PauseOptions& options) {
  return allocator_->mapper().pauser().Pause(options);
}

absl::Status Pool::Resume(absl::Duration timeout) {
  return allocator_->mapper().pauser().Resume(timeout);
}

bool Pool::paused() const { return allocator_->mapper().frozen(); }
Bytes Pool::saved() const { return allocator_->mapper().pauser().saved(); }

MemoryStats Pool::stats() const { return allocator_->locked_heap().stats(); }
absl::Status Pool::SetSmallBlockLimit(Bytes largest) {
  if (largest > granule() / 2)
    return absl::InvalidArgumentError("a small block cannot take more than half of a granule");
  const absl::StatusOr<std::span<std::byte>> range = Range();
  if (range.ok() && !range->empty()) allocator_->locked_heap().SetSmallSize(largest);
  return range.status();
}

void Pool::ExpectUndeclaredUses() { allocator_->mapper().handover().Enable(); }

bool Pool::expects_undeclared_uses() const { return allocator_->mapper().handover().enabled(); }

void Pool::ResetPeaks() { allocator_->locked_heap().ResetPeaks(); }

std::vector<BlockInfo> Pool::Blocks() const { return allocator_->mapper().Blocks(); }
absl::StatusOr<std::span<std::byte>> Pool::Range() { return allocator_->mapper().Range(); }

int Pool::device() const { return allocator_->backing().traits().device.value_or(0); }
Bytes Pool::granule() const { return allocator_->backing().traits().granule; }
Budget Pool::budget() const { return allocator_->budget(); }
SyncManager& Pool::sync() const { return *allocator_->sync(); }

absl::Status Pool::CheckInvariants() const { return allocator_->mapper().CheckInvariants(); }

}  // namespace tidegate
