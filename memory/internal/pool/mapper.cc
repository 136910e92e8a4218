#include "tidegate/memory/internal/pool/mapper.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "tidegate/base/internal/leak.h"
#include "tidegate/base/status.h"
#include "tidegate/memory/internal/pool/deferred_unmap.h"

namespace tidegate::internal {

Mapper::Mapper(std::shared_ptr<SyncManager> sync, std::shared_ptr<BudgetState> budget,
               std::unique_ptr<Backing> backing, LockedHeap& locked)
    : sync_(std::move(sync)),
      budget_(std::move(budget)),
      locked_(locked),
      const_backing_(*backing),
      backing_(std::move(backing)),
      handover_(*sync_, *budget_, locked),
      pauser_(*sync_, *budget_, locked, *this) {}

Mapper::~Mapper() {
  if (!locked_.process().valid()) {
    Leak(std::pair(std::move(backing_), budget_));
    return;
  }
  if (const Bytes live = locked_.counters().live(); live > Bytes()) {
    sync_->options().warn(absl::StrCat(live, " of ", traits().name,
                                       " was never freed and may be in use, so it is leaked"));
    Leak(std::move(backing_));
    return;
  }
  Fence fence = pauser_.copies();
  if (std::optional<Ranges> left = pauser_.still_mapped()) {
    DeferredUnmap::Schedule(sync_, budget_, std::move(backing_), *std::move(left), fence);
    return;
  }
  // Each run of neighbouring freed blocks goes back as one piece.
  DeferredUnmap::Pieces pieces;
  const auto has_memory = [](const Block* block) {
    return block->state == Block::State::kFree || block->state == Block::State::kPending;
  };
  locked_.heap().ForEachFreed([&](const Block* first) {
    fence.Add(first->fence());
    if (has_memory(first->before())) return;
    const Block* last = first;
    while (has_memory(last->after())) last = last->after();
    pieces.emplace_back(first->address, last->end());
  });
  DeferredUnmap::Schedule(sync_, budget_, std::move(backing_), std::move(pieces), fence);
}

absl::Status Mapper::ReserveOnce() {
  if (range_) return absl::OkStatus();
  TG_ASSIGN_OR_RETURN(const std::span<std::byte> range, backing_->Reserve());
  range_ = range;
  if (range.empty()) return absl::OkStatus();
  const HeapLock lock(locked_);
  locked_.AddRange(range, traits().small_size);
  return absl::OkStatus();
}

absl::StatusOr<std::span<std::byte>> Mapper::Range() {
  TG_RETURN_IF_ERROR(locked_.process().Check());
  const MutexLock lock(mu_);
  TG_RETURN_IF_ERROR(ReserveOnce());
  return *range_;
}

absl::Status Mapper::Map(std::span<std::byte> hole, std::span<std::byte> block) {
  // Within a budget, blocks are reused soon.
  const bool in_extents = maps_extents_ && budget_->limit() == Bytes::Unlimited();
  TG_RETURN_IF_ERROR(backing_->Map(hole, in_extents ? Ranges{block} : Ranges()));
  NoteGrowth(Bytes(hole.size()));
  return absl::OkStatus();
}

absl::StatusOr<std::byte*> Mapper::AllocateSegment(Bytes size) {
  TG_ASSIGN_OR_RETURN(std::byte* const segment, backing_->Allocate(size));
  NoteGrowth(size);
  return segment;
}

void Mapper::NoteGrowth(Bytes size) {
  reserved_ += size;
  const HeapLock lock(locked_);
  locked_.counters().Grow(size);
}

absl::StatusOr<Bytes> Mapper::Release(Bytes wanted, const BlockRange& keep) {
  return Release(
      [&](const PlacementSearch& search) { return search.FindReleasable(wanted, keep); });
}

absl::StatusOr<Bytes> Mapper::Release(
    absl::FunctionRef<std::vector<BlockRange>(const PlacementSearch&)> find) {
  // The blocks leave the index before the lock is dropped, so that nobody allocates them. The
  // budget is credited only after the memory is gone.
  std::vector<std::pair<BlockRange, Claim>> claims;
  {
    const HeapLock lock(locked_);
    for (const BlockRange& range : find(search())) {
      claims.emplace_back(range, locked_.heap().ClaimRange(range.first, range.begin, range.end));
    }
  }
  Bytes released;
  absl::Status status;
  for (const auto& [range, claim] : claims) {
    if (status.ok()) status = backing_->GiveBack(range.begin, range.size());
    const HeapLock lock(locked_);
    if (status.ok()) {
      locked_.heap().Discard(claim);
      locked_.counters().Shrink(range.size());
      reserved_ -= range.size();
      released += range.size();
      ++releases_;
    } else {
      locked_.heap().Restore(claim, nullptr);
    }
  }
  budget_->Credit(released);
  TG_RETURN_IF_ERROR(status);
  return released;
}

absl::Status Mapper::Poll(const Fence& fence) {
  for (const Point point : fence) {
    // Two errors are not this request's concern. If another stream has failed, its blocks are never
    // reused. If a capture keeps it from recording an event, its blocks are not reused yet.
    const absl::Status status = sync_->Query(point).status();
    if (!absl::IsAborted(status) && !absl::IsFailedPrecondition(status)) TG_RETURN_IF_ERROR(status);
  }
  return absl::OkStatus();
}

absl::Status Mapper::Await(Fence fence, absl::Duration timeout) {
  TG_RETURN_IF_ERROR(Poll(fence));
  fence.RemoveIf([this](Point point) { return sync_->StateOf(point) != PointState::kQueued; });
  sync_->HostWait(fence, timeout).IgnoreError();
  return absl::OkStatus();
}

Fence Mapper::FreedFence(const Lane* except) {
  Fence fence;
  const HeapLock lock(locked_);
  locked_.heap().ForEachFreed([&fence](const Block* block) { fence.Add(block->fence()); }, except);
  return fence;
}

absl::Status Mapper::PollEverything() {
  TG_RETURN_IF_ERROR(Poll(FreedFence()));
  return handover_.Settle();
}

absl::StatusOr<Bytes> Mapper::Trim() {
  TG_RETURN_IF_ERROR(locked_.process().Check());
  if (frozen()) {
    pauser_.Trim();
    return Bytes();
  }
  // A lazy stream's event is recorded only now, and even an idle GPU takes a moment to pass it.
  constexpr absl::Duration kMoment = absl::Microseconds(500);
  // The Handover may have to finish an earlier round before it starts one for the newest frees.
  for (int round = 0; round < 2; ++round) {
    Fence work = FreedFence();
    MutexLock lock(mu_);
    TG_RETURN_IF_ERROR(PollEverything());
    work.Add(handover_.unfinished());
    lock.Unlock();
    TG_RETURN_IF_ERROR(Await(work, kMoment));
  }
  absl::StatusOr<Bytes> released = Shrink(Bytes::Unlimited());
  const MutexLock lock(mu_);
  maps_extents_ = true;
  return released;
}

absl::StatusOr<Bytes> Mapper::Shrink(Bytes wanted) {
  TG_RETURN_IF_ERROR(locked_.process().Check());
  const MutexLock lock(mu_);
  if (frozen()) return Bytes();
  TG_RETURN_IF_ERROR(PollEverything());
  return Release(wanted, BlockRange());
}

Bytes Mapper::Releasable() {
  const MutexLock layout_lock(mu_);
  if (frozen()) return pauser_.pausing() ? reserved_ : Bytes();
  const HeapLock lock(locked_);
  return search().EstimateReclaim(Bytes(), LaneId()).releasable;
}

void Mapper::AddUsage(Usage& usage) {
  if (frozen()) {
    usage.pending += locked_.stats().reserved;
  } else {
    locked_.AddUsage(usage);
  }
}

Fence Mapper::MarkStreams(const SyncManager& sync) {
  Fence marks;
  if (&sync != sync_.get()) return marks;
  const HeapLock lock(locked_);
  for (const auto& shard : locked_.heap().shards()) {
    for (const auto& lane : shard->lanes()) marks.Add(lane->stream.TryMark());
  }
  return marks;
}

absl::Status Mapper::Freeze() {
  const MutexLock layout_lock(mu_);
  TG_RETURN_IF_ERROR(ReserveOnce());
  if (in_segments()) {
    return absl::UnimplementedError(absl::StrCat(
        "cannot pause a pool in ", traits().name,
        ": it cannot map memory into reserved addresses, so the addresses could not be kept"));
  }
  frozen_ = true;
  const HeapLock lock(locked_);
  locked_.SetPaused(true);
  return absl::OkStatus();
}

void Mapper::Thaw() {
  const MutexLock layout_lock(mu_);
  frozen_ = false;
  const HeapLock lock(locked_);
  locked_.SetPaused(false);
}

absl::Status Mapper::CheckNotFrozen() const {
  if (!frozen()) return absl::OkStatus();
  return absl::FailedPreconditionError("the memory is paused. Resume it first.");
}

absl::Status Mapper::UnmapFrozen(std::span<std::byte> run) {
  const Bytes size(run.size());
  const MutexLock layout_lock(mu_);
  TG_RETURN_IF_ERROR(backing_->GiveBack(run.data(), size));
  reserved_ -= size;
  absent_ += size;
  budget_->Credit(size);
  const HeapLock lock(locked_);
  locked_.counters().Shrink(size);
  return absl::OkStatus();
}

absl::Status Mapper::MapFrozen(std::span<std::byte> run, const Ranges& blocks) {
  const Bytes size(run.size());
  const MutexLock layout_lock(mu_);
  TG_RETURN_IF_ERROR(backing_->Map(run, blocks));
  absent_ -= size;
  NoteGrowth(size);
  return absl::OkStatus();
}

absl::StatusOr<Bytes> Mapper::ShedFrozen() {
  const MutexLock layout_lock(mu_);
  TG_RETURN_IF_ERROR(PollEverything());
  const HeapLock lock(locked_);
  // All ranges are claimed first, because discarding one may delete the first block of another.
  std::vector<Claim> claims;
  for (const BlockRange& range : search().FindReleasable(Bytes::Unlimited(), BlockRange())) {
    claims.push_back(locked_.heap().ClaimRange(range.first, range.begin, range.end));
    absent_ -= range.size();
    ++releases_;
  }
  for (const Claim& claim : claims) locked_.heap().Discard(claim);
  return search().EstimateReclaim(Bytes(), LaneId()).releasable;
}

std::vector<BlockInfo> Mapper::Blocks() {
  if (!locked_.process().valid()) return {};
  // No block is claimed while this lock is held.
  const MutexLock lock(mu_);
  return locked_.Blocks();
}

absl::Status Mapper::CheckInvariants() {
  TG_RETURN_IF_ERROR(locked_.process().Check());
  const MutexLock layout_lock(mu_);
  const HeapLock lock(locked_);
  if (locked_.counters().reserved() != reserved_) {
    return absl::InternalError("broken: the statistics count what is mapped");
  }
  return locked_.heap().CheckInvariants(reserved_ + absent_, locked_.counters().pending());
}

}  // namespace tidegate::internal
