// Allocating and freeing off the fast paths, and the figures. The rest is in allocator_layout.cc.

#include "tidegate/memory/internal/allocator.h"

#include <bit>
#include <span>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "tidegate/base/internal/leak.h"
#include "tidegate/base/status.h"
#include "tidegate/memory/internal/deferred_unmap.h"

namespace tidegate::internal {
namespace {

// Stands in for a birth that has to be marked outside the lock, since that can be a driver call.
constexpr Point kBirthIsNewMark(StreamId{0xFFFF}, Epoch{1});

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
  return absl::ResourceExhaustedError(absl::StrCat(
      "cannot allocate ", size, ": the largest request is ", Allocator::kLargestRequest));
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
  if (!annotating_) return;
  heap_.ListenForReclaims([this](const std::byte* address, Bytes size) {
    Notify({.what = Notice::What::kFreeCompleted, .address = address, .size = size});
  });
}

Allocator::~Allocator() {
  if (!process_.valid()) {
    Leak(std::pair(std::move(backing_), budget_));
    return;
  }
  if (tally_.live() > Bytes()) {
    sync_->options().warn(absl::StrCat(tally_.live(), " of ", backing_->traits().name,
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
  DeferredUnmap::Leave(sync_, budget_.ledger_, std::move(backing_), std::move(held), fence);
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
  TG_RETURN_IF_ERROR(Place(size, {stream}, options, allocation));
  // Only now is the block's old fence ordered on the stream, so that this one point covers it.
  if (allocation.birth_ == kBirthIsNewMark) allocation.birth_ = sync_->Mark(stream);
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
  TG_RETURN_IF_ERROR(Place(size, lane, options, allocation));
  Annotate(Annotation::What::kAllocate, allocation, stream, options.label, options.where);
  return allocation;
}

absl::StatusOr<Allocation> Allocator::AllocateAt(std::byte* address, Bytes size, Point owner,
                                                 StreamHandle stream,
                                                 const AllocateOptions& options) {
  if (size == Bytes() || size > kLargestRequest ||
      (reinterpret_cast<uintptr_t>(address) & mask_) != 0)
    return NotFreedThere(address, size);
  const LaneId lane = {.graph = owner};
  std::byte* const end = address + Aligned(size).count();
  Allocation allocation;
  allocation.size_ = size;
  while (true) {
    std::unique_lock lock(lock_);
    const std::vector<Block*> freed = survey().FindFreedBy(lane, address, end);
    if (freed.empty()) return NotFreedThere(address, size);
    Fence others;
    for (const Block* block : freed) others.Add(block->others);
    if (sync_->IsComplete(others)) {
      const Claim claim = heap_.ClaimRange(freed.front(), address, end);
      Block* const free = heap_.AdoptAlone(claim, heap_.OpenLane(lane));
      HandOutTo(lane, free, Aligned(size), options.label, allocation);
      break;
    }
    lock.unlock();
    TG_RETURN_IF_ERROR(sync_->HostWait(others, options.timeout));
  }
  Annotate(Annotation::What::kAllocate, allocation, stream, options.label, options.where);
  return allocation;
}

absl::Status Allocator::Place(Bytes size, const LaneId& lane, const AllocateOptions& options,
                              Allocation& allocation) {
  size = Aligned(size);
  {
    const std::scoped_lock lock(lock_);
    if (Block* free = FindReady(size, heap_.FindLane(LaneFor(size, lane)))) {
      HandOutTo(lane, free, size, options.label, allocation);
      return absl::OkStatus();
    }
  }
  Request request = {size, options, lane, allocation, backing_->traits().capacity};
  return Serve(request);
}

void Allocator::HandOutTo(const LaneId& lane, Block* free, Bytes size, std::string_view label,
                          Allocation& allocation) {
  const bool others_used_it = free->shared && !sync_->IsComplete(free->others);
  HandOut(free, size, label, allocation);
  if (lane.is_private()) {
    allocation.birth_ = lane.graph;
    // The lane may have a new tenant by the time of the free, so the block remembers its stream.
    if (lane.stream != Stream()) allocation.block_->users.push_back(lane.stream);
    // For the same reason it stays off the fast path of Free(), which would drop the birth.
    allocation.block_->shared = true;
  } else if (others_used_it) {
    allocation.birth_ = kBirthIsNewMark;
  }
}

absl::StatusOr<Allocation> Allocator::AllocateForHost(Bytes size, Bytes alignment,
                                                      const AllocateOptions& options) {
  TG_RETURN_IF_ERROR(process_.Check());
  if (!std::has_single_bit(alignment.count()) || alignment > 1_GiB) {
    return absl::InvalidArgumentError(absl::StrCat("an alignment of ", alignment.count(),
                                                   " bytes is not a power of two up to 1 GiB"));
  }
  Allocation allocation;
  if (size == Bytes()) return allocation;
  if (size > kLargestRequest) return TooLarge(size);
  allocation.size_ = size;
  const Bytes slack = alignment - std::min(alignment, backing_->traits().alignment);
  TG_RETURN_IF_ERROR(Place(size + slack, LaneId(), options, allocation));
  allocation.data_ += -reinterpret_cast<uintptr_t>(allocation.data_) & (alignment.count() - 1);
  Annotate(Annotation::What::kAllocate, allocation, std::nullopt, options.label, options.where);
  return allocation;
}

absl::Status Allocator::ReserveForHost(Bytes size) {
  TG_RETURN_IF_ERROR(process_.Check());
  if (size == Bytes()) return absl::OkStatus();
  if (size > kLargestRequest) return TooLarge(size);
  Allocation none;
  const AllocateOptions options;
  Request request = {Aligned(size), options, LaneId(), none, backing_->traits().capacity, true};
  return Serve(request);
}

std::optional<Allocation> Allocator::Recall(Block* block, const void* data) const {
  if (block == nullptr) return std::nullopt;
  Allocation allocation;
  // An arena's allocation may be aligned to some way into its block.
  allocation.data_ = block->address + (static_cast<const std::byte*>(data) - block->address);
  allocation.size_ = block->requested;
  allocation.birth_ = block->birth;
  allocation.owner_ = this;
  allocation.block_ = block;
  allocation.serial_ = block->serial;
  return allocation;
}

absl::Status Allocator::Use(const Allocation& allocation, const Stream& stream) {
  TG_RETURN_IF_ERROR(sync_->Wait(stream, allocation.birth_));
  if (allocation.block_ == nullptr) return absl::OkStatus();
  if (stream.device() != device_) {
    TG_RETURN_IF_ERROR(sync_->backend().EnablePeerAccess(stream.device(), device_));
  }
  return RecordStream(allocation, stream);
}

absl::Status Allocator::RecordStream(const Allocation& allocation, const Stream& stream) {
  TG_RETURN_IF_ERROR(process_.Check());
  // A failed stream is recorded too: its mark never completes, so the block is never reused.
  if (absl::Status usable = sync_->Check(stream); !usable.ok() && !absl::IsAborted(usable))
    return usable;
  if (allocation.block_ == nullptr) return absl::OkStatus();
  const Point graph_point = sync_->IsCapturing(stream) ? sync_->Mark(stream) : Point();
  const std::scoped_lock lock(lock_);
  if (!IsLive(allocation)) return NotLive();
  if (graph_point != allocation.birth_) allocation.block_->others.Add(graph_point);
  std::vector<Stream>& users = allocation.block_->users;
  // A slot's earlier tenant is complete, so the list is no longer than there are slots.
  std::erase_if(users, [&](const Stream& user) { return user.id() == stream.id(); });
  const Block& block = *allocation.block_;
  if (stream != block.lane->stream || block.lane->is_private() ||
      block.serial < block.lane->first_serial)
    users.push_back(stream);
  allocation.block_->NoteSharing();
  return absl::OkStatus();
}

absl::StatusOr<Fence> Allocator::UsesOf(const Allocation& allocation) {
  const Block* const block = allocation.block_;
  Fence uses;
  if (block == nullptr) return uses;
  TG_RETURN_IF_ERROR(process_.Check());
  absl::InlinedVector<Stream, 3> users;
  {
    const std::scoped_lock lock(lock_);
    if (!IsLive(allocation)) return NotLive();
    users.assign(block->users.begin(), block->users.end());
    // An earlier tenant's work is complete, and a private lane's stream is among the users.
    const Lane& lane = *block->lane;
    if (block->serial >= lane.first_serial && lane.stream != Stream() && !lane.is_private())
      users.push_back(lane.stream);
  }
  // Outside the lock, because an eager stream's mark is a driver call.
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
  TG_RETURN_IF_ERROR(process_.Check());
  for (const Point point : uses) {
    if (sync_->StateOf(point) == PointState::kNeverIssued) return sync_->Query(point).status();
  }
  // Even unused, the block is not safe for others before its previous users are done.
  Fence fence = uses;
  fence.Add(allocation.birth_);
  std::unique_lock lock(lock_);
  // Work on a host timeline has yet to make its calls, so to a checker the owner is not done.
  const auto on_host = [this](Point point) { return sync_->StateOf(point) == PointState::kOnHost; };
  if (annotating_ && IsLive(allocation) && std::ranges::none_of(fence, on_host)) {
    const Stream home = block->lane->stream;
    lock.unlock();
    Annotate(Annotation::What::kFree, allocation, HandleOf(home), block->label, where);
    lock.lock();
  }
  if (!IsLive(allocation)) return NotLive();
  Point own;
  for (const Point point : fence) {
    // A graph may have taken over the slot of an older block, which it must not reuse.
    const bool is_input =
        point != allocation.birth_ && sync_->StateOf(point) == PointState::kInGraph;
    if (point.stream() == block->lane->slot() && !is_input) {
      own = point;
    } else {
      block->others.Add(point);
    }
  }
  block->users.clear();
  block->NoteSharing();
  block->own = own;
  Notice notice = {.what = Notice::What::kFreeRequested,
                   .where = where,
                   .address = allocation.data_,
                   .size = allocation.size_};
  const Bytes aside = heap_.aside();
  tally_.Remove(allocation.size_, block->size);
  heap_.Release(block);
  if (!annotating_) return absl::OkStatus();
  // Under the lock, or the block's next owner could be announced first.
  Notify(notice);
  notice.what = Notice::What::kFreeCompleted;
  if (heap_.aside() == aside) Notify(notice);
  return absl::OkStatus();
}

void Allocator::Annotate(Annotation::What what, const Allocation& allocation,
                         std::optional<StreamHandle> stream, std::string_view label,
                         std::source_location where) const {
  if (!annotating_) return;
  sync_->backend().Annotate({what, allocation.data_, allocation.size_, stream, label, where});
  if (what != Annotation::What::kAllocate) return;
  Notify({Notice::What::kAllocated, stream, label, where, std::nullopt, allocation.data_,
          allocation.size_});
}

void Allocator::Notify(Notice notice) const {
  notice.device = backing_->traits().device;
  sync_->backend().Notify(notice);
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
  if (!process_.valid()) return {};
  const std::scoped_lock lock(lock_);
  heap_.ReclaimAside();
  return tally_.stats(heap_.aside());
}

void Allocator::ResetPeaks() {
  if (!process_.valid()) return;
  const std::scoped_lock lock(lock_);
  tally_.ResetPeaks(heap_.aside());
}

std::vector<BlockInfo> Allocator::Blocks() {
  if (!process_.valid()) return {};
  std::vector<BlockInfo> blocks;
  {
    // With the layout's lock, no block is claimed.
    const std::scoped_lock layout_lock(layout_mu_);
    const std::scoped_lock lock(lock_);
    heap_.ReclaimAside();
    heap_.ForEachBlock([&](const Block& block) {
      if (block.state == Block::State::kHole) return;
      BlockInfo& info = blocks.emplace_back(BlockInfo{block.address, block.size});
      if (block.state == Block::State::kLive) info.state = BlockInfo::State::kLive;
      if (block.state == Block::State::kAside) info.state = BlockInfo::State::kPending;
      const Lane& lane = *block.lane;
      if (block.state == Block::State::kLive && block.serial < lane.first_serial) return;
      info.stream = HandleOf(lane.stream);
      if (sync_->StateOf(lane.graph) == PointState::kInGraph) info.owner = lane.graph;
    });
  }
  std::ranges::sort(blocks, {}, &BlockInfo::address);
  return blocks;
}

absl::Status Allocator::CheckInvariants() {
  TG_RETURN_IF_ERROR(process_.Check());
  const std::scoped_lock layout_lock(layout_mu_);
  const std::scoped_lock lock(lock_);
  return heap_.CheckInvariants(tally_.reserved());
}

}  // namespace tidegate::internal
