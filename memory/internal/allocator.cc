// Allocating from an index, freeing, and the figures. The rest is in allocator_layout.cc.

#include "tidegate/memory/internal/allocator.h"

#include <bit>
#include <span>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "tidegate/base/internal/leak.h"
#include "tidegate/base/status.h"

namespace tidegate::internal {
namespace {

// Leaves room to round any request up.
constexpr Bytes kLargestRequest = FreeIndex::kSizeLimit / 4;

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
  allocator->ledger_.AddHolder(allocator);
  return allocator;
}

Allocator::Allocator(std::shared_ptr<SyncManager> sync, Budget budget,
                     std::unique_ptr<Backing> backing)
    : sync_(std::move(sync)),
      budget_(std::move(budget)),
      ledger_(*budget_.ledger_),
      backing_(std::move(backing)),
      mask_(backing_->traits().alignment.count() - 1),
      device_(backing_->traits().device.value_or(0)),
      annotating_(sync_->backend().wants_annotations()),
      heap_(*sync_) {
  if (!backing_->traits().range.empty()) heap_.AddRange(backing_->traits().range);
}

Allocator::~Allocator() {
  if (stats_.live > Bytes()) {
    sync_->options().warn(absl::StrCat(stats_.live, " of ", backing_->traits().name,
                                       " was never freed and may be in use, so it is leaked"));
    Leak(std::move(backing_));
    return;
  }
  Fence fence;
  std::vector<std::span<std::byte>> held;
  const auto has_memory = [](const Block* block) {
    return block->state == Block::State::kFree || block->state == Block::State::kAside;
  };
  heap_.ForEachFreed([&](const Block* first) {
    fence.Add(first->fence());
    if (has_memory(first->previous)) return;
    const Block* last = first;
    while (has_memory(last->next)) last = last->next;
    held.emplace_back(first->address, last->end());
  });
  auto give_back = [held = std::move(held), backing = std::move(backing_), budget = budget_] {
    for (const std::span<std::byte> memory : held) {
      const Bytes size(memory.size());
      if (backing->GiveBack(memory.data(), size).ok()) budget.ledger_->Credit(size);
    }
  };
  if (sync_->Query(fence).value_or(false)) {
    give_back();
  } else {
    sync_->ReleaseWhenComplete(fence, std::move(give_back)).IgnoreError();
  }
}

[[gnu::always_inline]] inline absl::Status Allocator::Place(Bytes size,
                                                            const AllocateOptions& options,
                                                            Allocation& allocation) {
  size = Aligned(size);
  if (!ledger_.has_waiters()) [[likely]] {
    const std::scoped_lock lock(lock_);
    const Lane* lane = heap_.FindLane(allocation.stream_);
    if (lane != nullptr && heap_.aside() <= poll_above_) [[likely]] {
      if (Block* free = heap_.Find(*lane, size)) [[likely]] {
        HandOut(free, size, options.label, allocation);
        return absl::OkStatus();
      }
    }
  }
  Request request = {size, options, allocation, backing_->traits().capacity};
  return Serve(request);
}

absl::StatusOr<Allocation> Allocator::Allocate(Bytes size, const Stream& stream,
                                               const AllocateOptions& options) {
  // Built where the caller will find it: the handle is too large to copy for nothing.
  absl::StatusOr<Allocation> result(std::in_place);
  const auto allocate = [&](Allocation& allocation) -> absl::Status {
    TG_RETURN_IF_ERROR(sync_->Check(stream));
    if (stream.device() != device_) [[unlikely]] {
      return absl::InvalidArgumentError(absl::StrCat("the stream is on device ", stream.device(),
                                                     ", but the pool is on device ", device_));
    }
    if (size == Bytes()) return absl::OkStatus();
    if (size > kLargestRequest) [[unlikely]] {
      return TooLarge(size);
    }
    allocation.size_ = size;
    allocation.stream_ = stream;
    TG_RETURN_IF_ERROR(Place(size, options, allocation));
    // Only now is the block's old fence ordered on the stream, so that this one point covers it.
    allocation.birth_ = sync_->Mark(stream);
    if (annotating_) [[unlikely]] {
      Annotate(Annotation::What::kAllocate, allocation, options.label, options.where);
    }
    return absl::OkStatus();
  };
  if (absl::Status status = allocate(*result); !status.ok()) [[unlikely]] {
    result = std::move(status);
  }
  return result;
}

absl::StatusOr<Allocation> Allocator::AllocateForHost(Bytes size, Bytes alignment,
                                                      const AllocateOptions& options) {
  if (!std::has_single_bit(alignment.count()) || alignment > 1_GiB) {
    return absl::InvalidArgumentError(absl::StrCat("an alignment of ", alignment.count(),
                                                   " bytes is not a power of two up to 1 GiB"));
  }
  Allocation allocation;
  if (size == Bytes()) return allocation;
  if (size > kLargestRequest) return TooLarge(size);
  allocation.size_ = size;
  const Bytes slack = alignment - std::min(alignment, backing_->traits().alignment);
  TG_RETURN_IF_ERROR(Place(size + slack, options, allocation));
  allocation.data_ += -reinterpret_cast<uintptr_t>(allocation.data_) % alignment.count();
  if (annotating_) Annotate(Annotation::What::kAllocate, allocation, options.label, options.where);
  return allocation;
}

absl::Status Allocator::ReserveForHost(Bytes size) {
  if (size == Bytes()) return absl::OkStatus();
  if (size > kLargestRequest) return TooLarge(size);
  Allocation none;
  const AllocateOptions options;
  Request request = {Aligned(size), options, none, backing_->traits().capacity, true};
  return Serve(request);
}

bool Allocator::IsLive(const Allocation& allocation) const {
  return allocation.owner_ == this && allocation.block_->state == Block::State::kLive &&
         allocation.block_->serial == allocation.serial_;
}

absl::Status Allocator::Use(const Allocation& allocation, const Stream& stream) {
  TG_RETURN_IF_ERROR(sync_->Wait(stream, allocation.birth_));
  if (allocation.block_ == nullptr) return absl::OkStatus();
  if (stream.device() != device_) {
    TG_RETURN_IF_ERROR(sync_->backend().EnablePeerAccess(stream.device(), device_));
  }
  const std::scoped_lock lock(lock_);
  if (!IsLive(allocation)) return NotLive();
  std::vector<Stream>& users = allocation.block_->users;
  // A slot's earlier tenant is complete, so the list is no longer than there are slots.
  std::erase_if(users, [&](const Stream& user) { return user.id() == stream.id(); });
  if (stream != allocation.stream_) users.push_back(stream);
  return absl::OkStatus();
}

absl::Status Allocator::Free(const Allocation& allocation, std::source_location where) {
  Block* const block = allocation.block_;
  if (block == nullptr) return absl::OkStatus();
  if (allocation.owner_ != this) return NotLive();
  // Marks are taken outside the lock, because an eager stream's is a driver call.
  const Point own = sync_->Mark(allocation.stream_);
  absl::InlinedVector<Stream, 2> users;
  {
    const std::scoped_lock lock(lock_);
    if (!IsLive(allocation)) [[unlikely]] {
      return NotLive();
    }
    if (block->users.empty() && !annotating_) [[likely]] {
      block->own = own;
      stats_.live -= allocation.size_;
      heap_.Release(block);
      return absl::OkStatus();
    }
    users.assign(block->users.begin(), block->users.end());
  }
  Fence uses = own;
  for (const Stream& user : users) uses.Add(sync_->Mark(user));
  return Free(allocation, uses, where);
}

absl::Status Allocator::Free(const Allocation& allocation, const Fence& uses,
                             std::source_location where) {
  Block* const block = allocation.block_;
  if (block == nullptr) return absl::OkStatus();
  // Even unused, the block is not safe for others before its previous users are done.
  Point own = allocation.birth_;
  Fence others;
  for (const Point point : uses) {
    if (sync_->StateOf(point) == PointState::kNeverIssued) return sync_->Query(point).status();
    if (point.stream() == allocation.stream_.id()) {
      own = std::max(own, point);
    } else {
      others.Add(point);
    }
  }
  std::unique_lock lock(lock_);
  if (annotating_ && IsLive(allocation)) {
    lock.unlock();
    Annotate(Annotation::What::kFree, allocation, block->label, where);
    lock.lock();
  }
  if (!IsLive(allocation)) return NotLive();
  block->own = own;
  block->others = std::move(others);
  block->users.clear();
  stats_.live -= allocation.size_;
  heap_.Release(block);
  return absl::OkStatus();
}

void Allocator::Annotate(Annotation::What what, const Allocation& allocation,
                         std::string_view label, std::source_location where) const {
  Annotation annotation = {what, allocation.data_, allocation.size_, std::nullopt, label, where};
  if (allocation.stream_ != Stream()) annotation.stream = allocation.stream_.handle();
  sync_->backend().Annotate(annotation);
}

void Allocator::AddUsage(Usage& usage) {
  const std::scoped_lock lock(lock_);
  heap_.ForEachBlock([&](const Block& block) {
    if (block.state == Block::State::kLive) {
      usage.live += block.size;
      usage.live_by_label[std::string(block.label)] += block.size;
    } else if (block.state == Block::State::kFree || block.state == Block::State::kAside) {
      (sync_->IsComplete(block.fence()) ? usage.free : usage.pending) += block.size;
    }
  });
}

MemoryStats Allocator::stats() {
  const std::scoped_lock lock(lock_);
  heap_.ReclaimAside();
  MemoryStats stats = stats_;
  stats.pending = heap_.aside();
  return stats;
}

void Allocator::ResetPeaks() {
  const std::scoped_lock lock(lock_);
  stats_.peak_live = stats_.live;
  stats_.peak_reserved = stats_.reserved;
}

absl::Status Allocator::CheckInvariants() {
  const std::scoped_lock layout_lock(layout_mu_);
  const std::scoped_lock lock(lock_);
  return heap_.CheckInvariants(stats_.reserved);
}

}  // namespace tidegate::internal
