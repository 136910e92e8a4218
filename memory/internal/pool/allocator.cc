#include "tidegate/memory/internal/pool/allocator.h"

#include <algorithm>
#include <bit>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "tidegate/base/status.h"
#include "tidegate/memory/internal/pool/placement_search.h"

namespace tidegate::internal {
namespace {

constexpr Bytes kLargestRequest = LockedHeap::kLargestRequest;

absl::Status NotFreedThere(const std::byte* address, Bytes size) {
  return absl::InvalidArgumentError(
      absl::StrFormat("the %v at %p are not all free memory of this private pool", size, address));
}

std::optional<StreamHandle> HandleOf(const Stream& stream) {
  return stream != Stream() ? std::optional(stream.handle()) : std::nullopt;
}

absl::Status NotLive() {
  return absl::InvalidArgumentError("the allocation was already freed, or is from another pool");
}

absl::Status TooLarge(Bytes size) {
  return absl::ResourceExhaustedError(
      absl::StrCat("cannot allocate ", size, ": the largest request is ", kLargestRequest));
}

}  // namespace

std::shared_ptr<Allocator> Allocator::Create(std::shared_ptr<SyncManager> sync, Budget budget,
                                             std::unique_ptr<Backing> backing) {
  auto allocator =
      std::make_shared<Allocator>(std::move(sync), std::move(budget), std::move(backing));
  allocator->budget_.state_->AddClient(std::shared_ptr<Mapper>(allocator, &allocator->mapper_));
  return allocator;
}

Allocator::Allocator(std::shared_ptr<SyncManager> sync, Budget budget,
                     std::unique_ptr<Backing> backing)
    : sync_(std::move(sync)),
      budget_(std::move(budget)),
      device_(backing->traits().device.value_or(0)),
      locked_(*sync_, *budget_.state_, backing->traits().alignment),
      mapper_(sync_, budget_.state_, std::move(backing), locked_),
      placer_(*sync_, *budget_.state_, locked_, mapper_) {
  if (!locked_.annotating()) return;
  locked_.heap().ListenForReclaims([this](const std::byte* address, Bytes size) {
    Notify({.what = Notice::What::kFreeCompleted, .address = address, .size = size});
  });
}

absl::StatusOr<Allocation> Allocator::AllocateSlowly(Bytes size, const Stream& stream,
                                                     const AllocateOptions& options) {
  TG_RETURN_IF_ERROR(sync_->Check(stream));
  if (stream.device() != device_) {
    return absl::InvalidArgumentError(absl::StrCat("the stream is on device ", stream.device(),
                                                   ", but the pool is on device ", device_));
  }
  if (sync_->IsCapturing(stream))
    return AllocatePrivately(size, {stream, sync_->Mark(stream)}, stream.handle(), options);
  Allocation allocation;
  if (size == Bytes()) return allocation;
  if (size > kLargestRequest) return TooLarge(size);
  allocation.size_ = size;
  TG_RETURN_IF_ERROR(placer_.Serve({locked_.Aligned(size), options, {stream}, allocation}));
  // The mark is taken only now that the block's old fence is ordered on the stream, so that this
  // one point covers that fence.
  if (allocation.birth_ == LockedHeap::kBirthIsNewMark) allocation.birth_ = sync_->Mark(stream);
  Annotate(Annotation::What::kAllocate, allocation, stream.handle(), options.label, options.where);
  return allocation;
}

absl::StatusOr<Allocation> Allocator::AllocatePrivately(Bytes size, const LaneId& lane,
                                                        StreamHandle stream,
                                                        const AllocateOptions& options) {
  Allocation allocation;
  if (size == Bytes()) return allocation;
  if (size > kLargestRequest) return TooLarge(size);
  allocation.size_ = size;
  TG_RETURN_IF_ERROR(placer_.Serve({locked_.Aligned(size), options, lane, allocation}));
  Annotate(Annotation::What::kAllocate, allocation, stream, options.label, options.where);
  return allocation;
}

absl::StatusOr<Allocation> Allocator::AllocateAt(std::byte* address, Bytes size, Point owner,
                                                 StreamHandle stream,
                                                 const AllocateOptions& options) {
  if (size == Bytes() || size > kLargestRequest ||
      reinterpret_cast<uintptr_t>(address) % backing().traits().alignment.count() != 0)
    return NotFreedThere(address, size);
  const LaneId lane = {.graph = owner};
  std::byte* const end = address + locked_.Aligned(size).count();
  Allocation allocation;
  allocation.size_ = size;
  Shard& shard = locked_.OpenShard(lane);
  while (true) {
    HeapLock lock(locked_);
    TG_RETURN_IF_ERROR(mapper_.CheckNotFrozen());
    Heap& heap = locked_.heap();
    const std::vector<Block*> freed =
        PlacementSearch(heap, *sync_, backing()).FindFreedBy(lane, address, end);
    if (freed.empty()) return NotFreedThere(address, size);
    Fence others;
    for (const Block* block : freed) others.Add(block->others);
    if (sync_->IsComplete(others)) {
      const Claim claim = heap.ClaimRange(freed.front(), address, end);
      Block* const free = heap.AdoptAlone(claim, shard.OpenLane(lane));
      locked_.HandOut(lane, free, locked_.Aligned(size), options.label, allocation);
      break;
    }
    lock.Unlock();
    TG_RETURN_IF_ERROR(sync_->HostWait(others, options.timeout));
  }
  Annotate(Annotation::What::kAllocate, allocation, stream, options.label, options.where);
  return allocation;
}

absl::StatusOr<Allocation> Allocator::AllocateForHost(Bytes size, Bytes alignment,
                                                      const AllocateOptions& options) {
  const auto slowly = [&] { return AllocateForHostSlowly(size, alignment, options); };
  const bool aligned_anyway =
      std::has_single_bit(alignment.count()) && alignment <= backing().traits().alignment;
  return aligned_anyway ? QuicklyOr(size, nullptr, options, slowly) : slowly();
}

absl::StatusOr<Allocation> Allocator::AllocateForHostSlowly(Bytes size, Bytes alignment,
                                                            const AllocateOptions& options) {
  TG_RETURN_IF_ERROR(process().Check());
  if (!std::has_single_bit(alignment.count()) || alignment > 1_GiB) {
    return absl::InvalidArgumentError(absl::StrCat("an alignment of ", alignment.count(),
                                                   " bytes is not a power of two up to 1 GiB"));
  }
  Allocation allocation;
  if (size == Bytes()) return allocation;
  if (size > kLargestRequest) return TooLarge(size);
  allocation.size_ = size;
  const Bytes slack = Excess(alignment, backing().traits().alignment);
  TG_RETURN_IF_ERROR(placer_.Serve({locked_.Aligned(size + slack), options, LaneId(), allocation}));
  allocation.data_ += -reinterpret_cast<uintptr_t>(allocation.data_) & (alignment.count() - 1);
  Annotate(Annotation::What::kAllocate, allocation, std::nullopt, options.label, options.where);
  return allocation;
}

absl::Status Allocator::ReserveForHost(Bytes size) {
  TG_RETURN_IF_ERROR(process().Check());
  if (size == Bytes()) return absl::OkStatus();
  if (size > kLargestRequest) return TooLarge(size);
  Allocation none;
  const AllocateOptions options;
  return placer_.Serve({locked_.Aligned(size), options, LaneId(), none, /*new_segment=*/true});
}

absl::Status Allocator::Use(const Allocation& allocation, const Stream& stream) {
  TG_RETURN_IF_ERROR(sync_->Wait(stream, allocation.birth_));
  if (allocation.block_ == nullptr) return absl::OkStatus();
  TG_RETURN_IF_ERROR(mapper_.CheckNotFrozen());
  if (stream.device() != device_) {
    TG_RETURN_IF_ERROR(sync_->backend().EnablePeerAccess(stream.device(), device_));
  }
  return RecordStream(allocation, stream);
}

absl::Status Allocator::RecordStream(const Allocation& allocation, const Stream& stream) {
  TG_RETURN_IF_ERROR(process().Check());
  // A failed stream is recorded too: its mark never completes, so the block is never reused.
  if (absl::Status usable = sync_->Check(stream); !usable.ok() && !absl::IsAborted(usable))
    return usable;
  if (allocation.block_ == nullptr) return absl::OkStatus();
  // Only a stream that cannot be marked at once may be capturing.
  const bool capturing = stream.TryMark() == Point() && sync_->IsCapturing(stream);
  const Point graph_point = capturing ? sync_->Mark(stream) : Point();
  Shard* const shard = locked_.ShardOf(allocation);
  if (shard == nullptr) return NotLive();
  const SpinLockHolder lock(*shard);
  if (!LockedHeap::IsLive(allocation)) return NotLive();
  LockedHeap::AddUser(*allocation.block_, stream,
                      graph_point != allocation.birth_ ? graph_point : Point());
  return absl::OkStatus();
}

absl::StatusOr<Fence> Allocator::UsesOf(const Allocation& allocation) {
  Fence uses;
  if (allocation.block_ == nullptr) return uses;
  TG_RETURN_IF_ERROR(process().Check());
  Shard* const shard = locked_.ShardOf(allocation);
  if (shard == nullptr) return NotLive();
  absl::InlinedVector<Stream, 3> users;
  {
    const SpinLockHolder lock(*shard);
    if (!LockedHeap::IsLive(allocation)) return NotLive();
    users = LockedHeap::UsersOf(*allocation.block_);
  }
  // The streams are marked outside the lock, because marking an eager one is a driver call.
  for (const Stream& user : users) uses.Add(sync_->Mark(user));
  return uses;
}

absl::Status Allocator::FreeWithUsers(const Allocation& allocation, Fence uses,
                                      std::source_location where) {
  TG_ASSIGN_OR_RETURN(const Fence known, UsesOf(allocation));
  uses.Add(known);
  return Free(allocation, uses, where);
}

absl::Status Allocator::Free(const Allocation& allocation, const Fence& uses,
                             std::source_location where) {
  Block* const block = allocation.block_;
  if (block == nullptr) return absl::OkStatus();
  TG_RETURN_IF_ERROR(process().Check());
  for (const Point point : uses) {
    if (sync_->StateOf(point) == PointState::kNeverIssued) return sync_->Query(point).status();
  }
  // Even a block that was never used is not safe for other streams until its previous owners' work
  // is done, which its birth covers.
  Fence fence = uses;
  fence.Add(allocation.birth_);
  Shard* const shard = locked_.ShardOf(allocation);
  if (shard == nullptr) return NotLive();
  SpinLockHolder lock(*shard);
  // The checker is not told of a free while host work, such as a file read, still uses the block.
  // That work has yet to announce its accesses, which would look like uses after the free.
  const auto on_host = [this](Point point) { return sync_->StateOf(point) == PointState::kOnHost; };
  if (locked_.annotating() && LockedHeap::IsLive(allocation) &&
      std::ranges::none_of(fence, on_host)) {
    const Stream stream = block->lane->stream;
    lock.Unlock();
    Annotate(Annotation::What::kFree, allocation, HandleOf(stream), block->label, where);
    lock.Lock();
  }
  if (!LockedHeap::IsLive(allocation)) return NotLive();
  const bool reusable = locked_.Free(allocation, fence);
  if (!locked_.annotating()) return absl::OkStatus();
  Notice notice = {.what = Notice::What::kFreeRequested,
                   .where = where,
                   .address = allocation.data_,
                   .size = allocation.size_};
  // The tracer is told under the lock. Otherwise the block's next owner could be announced first.
  Notify(notice);
  notice.what = Notice::What::kFreeCompleted;
  if (reusable) Notify(notice);
  return absl::OkStatus();
}

void Allocator::Annotate(Annotation::What what, const Allocation& allocation,
                         std::optional<StreamHandle> stream, std::string_view label,
                         std::source_location where) const {
  if (!locked_.annotating()) return;
  sync_->backend().Annotate({what, allocation.data_, allocation.size_, stream, label, where});
  if (what != Annotation::What::kAllocate) return;
  Notify({Notice::What::kAllocated, stream, label, where, std::nullopt, allocation.data_,
          allocation.size_});
}

void Allocator::Notify(Notice notice) const {
  notice.device = backing().traits().device;
  sync_->backend().Notify(notice);
}

}  // namespace tidegate::internal
