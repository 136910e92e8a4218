#include "tidegate/memory/internal/pool/placer.h"

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "tidegate/base/internal/leak.h"
#include "tidegate/base/status.h"
#include "tidegate/memory/internal/pool/deferred_unmap.h"

namespace tidegate::internal {

Placer::Placer(std::shared_ptr<SyncManager> sync, std::shared_ptr<BudgetState> budget,
               std::unique_ptr<Backing> backing, LockedHeap& locked)
    : sync_(std::move(sync)),
      budget_(std::move(budget)),
      locked_(locked),
      const_backing_(*backing),
      backing_(std::move(backing)),
      pauser_(*sync_, *budget_, locked, *this) {}

Placer::~Placer() {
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

absl::Status Placer::Serve(Request request) {
  TG_RETURN_IF_ERROR(CheckNotFrozen());
  request.shard = &locked_.OpenShard(request.lane);
  if (!request.new_segment && !budget_->has_waiters()) {
    TG_ASSIGN_OR_RETURN(const bool met, TryIndex(request));
    if (met) return absl::OkStatus();
  }
  if (locked_.spent() != LockedHeap::Spent::kNone) TG_RETURN_IF_ERROR(ReturnSpent(request));
  request.ceiling = traits().capacity;
  const auto attempt = [&] {
    const MutexLock lock(mu_);
    return Attempt(request);
  };
  if (request.options.opportunistic) {
    if (budget_->has_waiters()) return absl::ResourceExhaustedError("");
    TG_ASSIGN_OR_RETURN(const std::optional<Shortfall> shortfall, attempt());
    return shortfall ? absl::ResourceExhaustedError("") : absl::OkStatus();
  }
  const auto describe = [&] {
    const std::string_view label = request.options.label;
    const Bytes device_limit = std::max(request.ceiling, traits().granule);
    return absl::StrCat("cannot allocate ", request.size,
                        label.empty() ? "" : absl::StrCat(" for \"", label, "\""), " in ",
                        traits().name,
                        device_limit < budget_->limit()
                            ? absl::StrCat(", which can hold no more than ", device_limit)
                            : "");
  };
  if (RoundUp(request.size, traits().granule) > std::min(budget_->limit(), traits().capacity)) {
    std::string what = describe();
    if (request.size <= budget_->limit() && request.size <= traits().capacity) {
      absl::StrAppend(&what, ", where memory is taken ", traits().granule, " at a time");
    }
    return absl::ResourceExhaustedError(budget_->Explain(what));
  }
  return budget_->Serve({attempt, describe, this, request.options.timeout});
}

absl::Status Placer::ReturnSpent(const Request& request) {
  constexpr absl::Duration kLongestWait = absl::Seconds(1);
  // A private lane may be a capture's, during which the host must not wait.
  const bool may_wait = !request.options.opportunistic && !request.lane.is_private();
  Fence work;
  HeapLock lock(locked_);
  const bool waits = locked_.spent() == LockedHeap::Spent::kNew;
  if (waits && !may_wait) return absl::OkStatus();
  if (waits) locked_.SetSpent(LockedHeap::Spent::kAwaited);
  locked_.heap().ForEachSpent([&](Block* block) {
    // Plain reuse would come after all that the stream has waited for since the free, and some
    // programs rely on that. So unmapping does too.
    if (waits) block->own = std::max(block->own, block->lane->stream.TryMark());
    work.Add(block->fence());
  });
  lock.Unlock();
  TG_RETURN_IF_ERROR(Poll(work));
  work.RemoveIf([this](Point point) { return sync_->StateOf(point) != PointState::kQueued; });
  if (waits) sync_->HostWait(work, std::min(kLongestWait, request.options.timeout)).IgnoreError();

  const MutexLock placer_lock(mu_);
  if (frozen()) return absl::OkStatus();
  TG_ASSIGN_OR_RETURN(const Bytes released,
                      Release([](const PlacementSearch& search) { return search.FindSpent(); }));
  bool left = false;
  lock.Lock();
  const PlacementSearch after = search();
  locked_.heap().ForEachSpent([&](const Block* block) { left |= after.HasExtents(block); });
  if (!left) locked_.SetSpent(LockedHeap::Spent::kNone);
  reuses_large_blocks_ |= left || released > Bytes();
  return absl::OkStatus();
}

absl::Status Placer::ReserveOnce() {
  if (range_) return absl::OkStatus();
  TG_ASSIGN_OR_RETURN(const std::span<std::byte> range, backing_->Reserve());
  range_ = range;
  if (range.empty()) return absl::OkStatus();
  const HeapLock lock(locked_);
  locked_.AddRange(range, traits().small_size);
  return absl::OkStatus();
}

absl::StatusOr<std::span<std::byte>> Placer::Range() {
  TG_RETURN_IF_ERROR(locked_.process().Check());
  const MutexLock lock(mu_);
  TG_RETURN_IF_ERROR(ReserveOnce());
  return *range_;
}

absl::StatusOr<std::optional<Shortfall>> Placer::Attempt(Request& request) {
  TG_RETURN_IF_ERROR(CheckNotFrozen());
  TG_RETURN_IF_ERROR(ReserveOnce());
  {
    const SpinLockHolder lock(*request.shard);
    request.lane = locked_.LaneFor(request.size, request.lane);
    request.shard->OpenLane(request.lane);
  }
  const Stream& stream = request.lane.stream;
  // Another program that filled the device may have freed memory since the last attempt.
  request.ceiling = traits().capacity;
  while (true) {
    if (stream != Stream()) TG_RETURN_IF_ERROR(sync_->Check(stream));
    const Bytes ceiling = request.ceiling;
    std::optional<Placement> best;
    bool met = false;
    if (!request.new_segment) {
      TG_ASSIGN_OR_RETURN(met, TryIndex(request));
    }
    if (!met && !request.new_segment) {
      TG_RETURN_IF_ERROR(PollCandidates(request));
      TG_ASSIGN_OR_RETURN(met, TryPlace(request, /*cheaply=*/true, best));
    }
    if (!met && in_segments()) {
      TG_ASSIGN_OR_RETURN(met, TrySegment(request));
    }
    if (!met) TG_RETURN_IF_ERROR(PollEverything());
    if (!met && !request.new_segment) {
      TG_ASSIGN_OR_RETURN(met, TryPlace(request, /*cheaply=*/false, best));
    }
    if (met) return std::nullopt;

    // Defragment: unmap what is free elsewhere, to pay for the place that needs the least.
    const Bytes to_map = best ? best->to_map : RoundUp(request.size, traits().granule);
    // A device that refuses to map does not say how much it lacks, so everything free is unmapped.
    const bool refused = request.ceiling < ceiling;
    const Bytes wanted = refused ? Bytes::Unlimited() : Excess(to_map, Headroom(request));
    TG_ASSIGN_OR_RETURN(Bytes released, Release(wanted, best ? best->range : BlockRange()));
    if (released > Bytes() || refused) continue;

    const Shortfall shortfall = Measure(request, to_map);
    if (shortfall.eventually == Bytes() && best && IsIdle()) {
      // The request should fit, but not at this place. Unmap this one too, to pay for another.
      TG_ASSIGN_OR_RETURN(released, Release(Bytes::Unlimited(), BlockRange()));
      if (released > Bytes()) continue;
    }
    return shortfall;
  }
}

absl::StatusOr<bool> Placer::TryIndex(Request& request) {
  Shard& shard = *request.shard;
  SpinLockHolder lock(shard);
  const LaneId id = locked_.LaneFor(request.size, request.lane);
  const Lane* const lane = shard.FindLane(id);
  if (lane == nullptr) return false;
  Block* free = locked_.FindReady(shard, request.size, lane);
  if (free == nullptr) {
    PollPacer& pacer = shard.pacer();
    if (!pacer.due()) shard.ReclaimPending();
    const bool polled = std::exchange(request.polled, false);
    if (pacer.due() || (!polled && shard.Find(*lane, request.size) == nullptr &&
                        pacer.WorthTrying(shard.counters().pending(), locked_.reserved()))) {
      const Fence pending = shard.pending_fence();
      lock.Unlock();
      TG_RETURN_IF_ERROR(Poll(pending));
      lock.Lock();
      shard.ReclaimPending();
      pacer.NotePoll(locked_.reserved());
      request.polled = true;
      // The stream may have been retired meanwhile, and its lane be another's.
      if (shard.FindLane(id) != lane) return false;
    }
    free = shard.Find(*lane, request.size);
    if (free == nullptr || locked_.paused()) return false;
  }
  locked_.HandOut(id, free, request.size, request.options.label, request.allocation);
  locked_.FinishAllocating(shard, lock);
  return true;
}

absl::Status Placer::PollCandidates(const Request& request) {
  Fence candidates;
  HeapLock lock(locked_);
  for (const auto& shard : locked_.heap().shards()) {
    shard->Watch();
    shard->ReclaimPending();
    // A stream that has stopped allocating never polls for its own pending blocks.
    if (shard.get() == request.shard ||
        !shard->pacer().WorthTrying(shard->counters().pending(), reserved_))
      continue;
    candidates.Add(shard->pending_fence());
    shard->pacer().NotePoll(reserved_);
  }
  if (!candidates.empty()) {
    lock.Unlock();
    TG_RETURN_IF_ERROR(Poll(std::exchange(candidates, {})));
    lock.Lock();
    locked_.heap().ReclaimPending();
  }
  locked_.heap().ForEachCandidate(request.size, [&](const Block* block) {
    if (block->lane->slot() != request.lane.slot()) candidates.Add(block->fence());
  });
  lock.Unlock();
  return Poll(candidates);
}

absl::StatusOr<bool> Placer::TryPlace(Request& request, bool cheaply,
                                      std::optional<Placement>& best) {
  const Bytes headroom = Headroom(request);
  HeapLock lock(locked_);
  // While there is room, a small lane takes enough for its next blocks too.
  const Bytes ample = request.lane.small ? traits().granule / 2 : request.size;
  best = cheaply ? search().PlaceCheaply(ample, request.lane, headroom)
                 : search().PlaceAnywhere(request.size, request.lane, headroom);
  if (cheaply && (!best || best->to_map > Bytes()) && IsScattered(ample)) {
    const Lane* const own = locked_.heap().FindLane(request.lane);
    lock.Unlock();
    Fence freed = FreedFence(own);
    freed.RemoveIf([&](Point point) { return point.stream() == request.lane.slot(); });
    TG_RETURN_IF_ERROR(Poll(freed));
    lock.Lock();
    best = search().PlaceAcrossLanes(ample, request.lane, headroom);
    if (!best || best->to_map > Bytes()) reserved_at_failed_search_ = reserved_;
  }
  if (!best || best->to_map > headroom) return false;
  Claim claim = locked_.heap().ClaimRange(best->range.first, best->range.begin, best->range.end);
  lock.Unlock();

  const absl::StatusOr<bool> ready = Prepare(claim, request, best->to_map);

  lock.Lock();
  Lane& lane = request.shard->OpenLane(request.lane);
  const bool has_extents = backing_->extents().Overlap(best->range.begin, best->range.end);
  if (!ready.value_or(false)) {
    locked_.heap().Restore(claim, has_extents ? &locked_.SpentLaneOf(lane) : &lane);
    return ready;
  }
  // A block with extents must start where they were planned for it.
  Block* const free =
      has_extents ? locked_.heap().AdoptAlone(claim, lane) : locked_.heap().Adopt(claim, lane);
  locked_.HandOut(request.lane, free, request.size, request.options.label, request.allocation);
  if (has_extents) {
    Block* const block = LockedHeap::BlockOf(request.allocation);
    block->has_extents = block->shared = true;
    if (free != block) {
      request.shard->Detach(free);
      request.shard->MergeAndLink(free);
    }
  }
  return true;
}

bool Placer::IsScattered(Bytes size) const {
  const Bytes free = Excess(reserved_, locked_.counters().live() + locked_.counters().pending());
  const Bytes much = reserved_ / 16;
  return locked_.heap().lane_count() > 1 && free >= std::max(size, much) &&
         reserved_ >= reserved_at_failed_search_ + much;
}

absl::StatusOr<bool> Placer::Prepare(Claim& claim, Request& request, Bytes to_map) {
  if (!budget_->TryCharge(to_map)) return false;  // Another pool was quicker.
  const absl::Cleanup refund = [&] { budget_->Credit(to_map); };
  // Within a budget, blocks are reused soon, and a graph reuses its own at once.
  Ranges requested;
  if (!reuses_large_blocks_ && budget_->limit() == Bytes::Unlimited() && !request.lane.is_private())
    requested.emplace_back(claim.pieces.front().block->address, request.size.count());
  Fence fence;
  for (auto& [block, mapped] : claim.pieces) {
    fence.Add(block->fence());
    if (mapped) continue;
    const absl::Status status = backing_->Map({block->address, block->end()}, requested);
    TG_ASSIGN_OR_RETURN(mapped, NoteGrowth(request, block->size, status));
    if (!mapped) return false;
    to_map -= block->size;
  }
  fence.RemoveIf(
      [&](Point point) { return point == request.lane.graph || sync_->IsComplete(point); });
  if (!fence.empty()) TG_RETURN_IF_ERROR(sync_->Wait(request.lane.stream, fence));
  return true;
}

absl::StatusOr<bool> Placer::TrySegment(Request& request) {
  const Bytes least = RoundUp(request.size, traits().granule);
  Bytes size = backing_->PreferredSegment(request.size, reserved_);
  if (request.new_segment || size > Headroom(request)) size = least;
  if (size > Headroom(request) || !budget_->TryCharge(size)) return false;
  const absl::StatusOr<std::byte*> memory = backing_->Allocate(size);
  if (absl::StatusOr<bool> grown = NoteGrowth(request, size, memory.status()); !memory.ok()) {
    budget_->Credit(size);
    return grown;
  }
  const HeapLock lock(locked_);
  Block* free = locked_.heap().Adopt(locked_.heap().AddSegment({*memory, size.count()}),
                                     request.shard->OpenLane(request.lane));
  if (!request.new_segment)
    locked_.HandOut(request.lane, free, request.size, request.options.label, request.allocation);
  return true;
}

absl::StatusOr<bool> Placer::NoteGrowth(Request& request, Bytes size, const absl::Status& status) {
  if (absl::IsResourceExhausted(status)) {
    // Other programs use part of the device. From here on that limits the request as a budget
    // would.
    request.ceiling = reserved_ + size - traits().granule;
    return false;
  }
  TG_RETURN_IF_ERROR(status);
  reserved_ += size;
  const HeapLock lock(locked_);
  locked_.counters().Grow(size);
  return true;
}

absl::StatusOr<Bytes> Placer::Release(Bytes wanted, const BlockRange& keep) {
  return Release(
      [&](const PlacementSearch& search) { return search.FindReleasable(wanted, keep); });
}

absl::StatusOr<Bytes> Placer::Release(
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
      reserved_at_failed_search_ = {};
    } else {
      locked_.heap().Restore(claim, nullptr);
    }
  }
  budget_->Credit(released);
  TG_RETURN_IF_ERROR(status);
  return released;
}

absl::Status Placer::Poll(const Fence& fence) {
  for (const Point point : fence) {
    // Two errors are not this request's concern. If another stream has failed, its blocks are never
    // reused. If a capture keeps it from recording an event, its blocks are not reused yet.
    const absl::Status status = sync_->Query(point).status();
    if (!absl::IsAborted(status) && !absl::IsFailedPrecondition(status)) TG_RETURN_IF_ERROR(status);
  }
  return absl::OkStatus();
}

Fence Placer::FreedFence(const Lane* except) {
  Fence fence;
  const HeapLock lock(locked_);
  locked_.heap().ForEachFreed([&fence](const Block* block) { fence.Add(block->fence()); }, except);
  return fence;
}

absl::Status Placer::PollEverything() { return Poll(FreedFence()); }

bool Placer::IsIdle() {
  return std::ranges::none_of(FreedFence(), [this](Point point) {
    const PointState state = sync_->StateOf(point);
    return state == PointState::kQueued || state == PointState::kOnHost;
  });
}

Bytes Placer::Headroom(const Request& request) const {
  return std::min(budget_->headroom(), Excess(request.ceiling, reserved_));
}

Shortfall Placer::Measure(const Request& request, Bytes to_map) {
  HeapLock lock(locked_);
  const ReclaimEstimate estimate = search().EstimateReclaim(request.size, request.lane);
  lock.Unlock();
  const Bytes whole = RoundUp(request.size, traits().granule);
  const Bytes room = std::min(budget_->headroom() + estimate.releasable,
                              Excess(request.ceiling + estimate.releasable, reserved_));
  Shortfall shortfall = {.now = Excess(to_map, Headroom(request))};
  if (in_segments()) {
    const bool reuses = estimate.to_map && !request.new_segment;
    shortfall.eventually = reuses ? Bytes() : Excess(whole, room);
  } else {
    // With no gap in the address range that is large enough, only evicting can help.
    shortfall.eventually = estimate.to_map ? Excess(*estimate.to_map, room) : whole;
  }
  return shortfall;
}

absl::StatusOr<Bytes> Placer::Trim() {
  TG_RETURN_IF_ERROR(locked_.process().Check());
  if (frozen()) {
    pauser_.Trim();
    return Bytes();
  }
  // A lazy stream's event is recorded only now, and even an idle GPU takes a moment to pass it.
  constexpr absl::Duration kGrace = absl::Milliseconds(1);
  Fence queued = FreedFence();
  TG_RETURN_IF_ERROR(Poll(queued));
  queued.RemoveIf([this](Point point) { return sync_->StateOf(point) != PointState::kQueued; });
  sync_->HostWait(queued, kGrace).IgnoreError();
  absl::StatusOr<Bytes> released = Shrink(Bytes::Unlimited());
  const MutexLock lock(mu_);
  reuses_large_blocks_ = false;
  return released;
}

absl::StatusOr<Bytes> Placer::Shrink(Bytes wanted) {
  TG_RETURN_IF_ERROR(locked_.process().Check());
  const MutexLock lock(mu_);
  if (frozen()) return Bytes();
  TG_RETURN_IF_ERROR(PollEverything());
  return Release(wanted, BlockRange());
}

Bytes Placer::Releasable() {
  const MutexLock placer_lock(mu_);
  if (frozen()) return pauser_.pausing() ? reserved_ : Bytes();
  const HeapLock lock(locked_);
  return search().EstimateReclaim(Bytes(), LaneId()).releasable;
}

void Placer::AddUsage(Usage& usage) {
  if (frozen()) {
    usage.pending += locked_.stats().reserved;
  } else {
    locked_.AddUsage(usage);
  }
}

absl::Status Placer::Freeze() {
  const MutexLock placer_lock(mu_);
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

void Placer::Thaw() {
  const MutexLock placer_lock(mu_);
  frozen_ = false;
  const HeapLock lock(locked_);
  locked_.SetPaused(false);
}

absl::Status Placer::CheckNotFrozen() const {
  if (!frozen()) return absl::OkStatus();
  return absl::FailedPreconditionError("the memory is paused. Resume it first.");
}

absl::Status Placer::UnmapFrozen(std::span<std::byte> run) {
  const Bytes size(run.size());
  const MutexLock placer_lock(mu_);
  TG_RETURN_IF_ERROR(backing_->GiveBack(run.data(), size));
  reserved_ -= size;
  absent_ += size;
  budget_->Credit(size);
  const HeapLock lock(locked_);
  locked_.counters().Shrink(size);
  return absl::OkStatus();
}

absl::Status Placer::MapFrozen(std::span<std::byte> run, const Ranges& blocks) {
  const Bytes size(run.size());
  const MutexLock placer_lock(mu_);
  TG_RETURN_IF_ERROR(backing_->Map(run, blocks));
  reserved_ += size;
  absent_ -= size;
  const HeapLock lock(locked_);
  locked_.counters().Grow(size);
  return absl::OkStatus();
}

absl::StatusOr<Bytes> Placer::ShedFrozen() {
  const MutexLock placer_lock(mu_);
  TG_RETURN_IF_ERROR(PollEverything());
  const HeapLock lock(locked_);
  // All ranges are claimed first, because discarding one may delete the first block of another.
  std::vector<Claim> claims;
  for (const BlockRange& range : search().FindReleasable(Bytes::Unlimited(), BlockRange())) {
    claims.push_back(locked_.heap().ClaimRange(range.first, range.begin, range.end));
    absent_ -= range.size();
    reserved_at_failed_search_ = {};
  }
  for (const Claim& claim : claims) locked_.heap().Discard(claim);
  return search().EstimateReclaim(Bytes(), LaneId()).releasable;
}

std::vector<BlockInfo> Placer::Blocks() {
  if (!locked_.process().valid()) return {};
  // No block is claimed while this lock is held.
  const MutexLock lock(mu_);
  return locked_.Blocks();
}

absl::Status Placer::CheckInvariants() {
  TG_RETURN_IF_ERROR(locked_.process().Check());
  const MutexLock placer_lock(mu_);
  const HeapLock lock(locked_);
  if (locked_.counters().reserved() != reserved_) {
    return absl::InternalError("broken: the statistics count what is mapped");
  }
  return locked_.heap().CheckInvariants(reserved_ + absent_, locked_.counters().pending());
}

}  // namespace tidegate::internal
