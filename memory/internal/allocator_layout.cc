// What an allocation tries when its stream's index has no block for it, cheapest first, and giving
// memory back. All of it may call the driver.

#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "tidegate/base/status.h"
#include "tidegate/memory/internal/allocator.h"

namespace tidegate::internal {
namespace {

Bytes Excess(Bytes amount, Bytes allowed) { return amount - std::min(amount, allowed); }

}  // namespace

absl::Status Allocator::Serve(Request& request) {
  const Backing::Traits& traits = backing_->traits();
  const auto attempt = [&] {
    const std::scoped_lock lock(layout_mu_);
    return Attempt(request);
  };
  if (request.options.opportunistic) {
    if (ledger_.has_waiters()) return absl::ResourceExhaustedError("");
    TG_ASSIGN_OR_RETURN(const std::optional<Shortfall> shortfall, attempt());
    return shortfall ? absl::ResourceExhaustedError("") : absl::OkStatus();
  }
  const auto describe = [&] {
    const std::string_view label = request.options.label;
    const Bytes device_limit = std::max(request.ceiling, traits.granule);
    return absl::StrCat("cannot allocate ", request.size,
                        label.empty() ? "" : absl::StrCat(" for \"", label, "\""), " in ",
                        traits.name,
                        device_limit < ledger_.limit()
                            ? absl::StrCat(", which can hold no more than ", device_limit)
                            : "");
  };
  if (RoundUp(request.size, traits.granule) > std::min(ledger_.limit(), traits.capacity)) {
    std::string what = describe();
    if (request.size <= ledger_.limit() && request.size <= traits.capacity) {
      absl::StrAppend(&what, ", where memory is taken ", traits.granule, " at a time");
    }
    return absl::ResourceExhaustedError(ledger_.Explain(what));
  }
  return ledger_.Serve({attempt, describe, this, request.options.timeout});
}

absl::Status Allocator::ReserveOnce() {
  if (range_) return absl::OkStatus();
  TG_ASSIGN_OR_RETURN(const std::span<std::byte> range, backing_->Reserve());
  const std::scoped_lock lock(lock_);
  range_ = range;
  if (range.empty()) return absl::OkStatus();
  heap_.AddRange(range);
  small_size_ = backing_->traits().small_size;
  return absl::OkStatus();
}

absl::StatusOr<std::span<std::byte>> Allocator::Range() {
  TG_RETURN_IF_ERROR(process_.Check());
  const std::scoped_lock lock(layout_mu_);
  TG_RETURN_IF_ERROR(ReserveOnce());
  return *range_;
}

absl::StatusOr<std::optional<Shortfall>> Allocator::Attempt(Request& request) {
  TG_RETURN_IF_ERROR(ReserveOnce());
  request.lane = LaneFor(request.size, request.lane);
  const Stream& stream = request.lane.stream;
  // Whoever filled the device may have given way since the last attempt.
  request.ceiling = backing_->traits().capacity;
  while (true) {
    if (stream != Stream()) TG_RETURN_IF_ERROR(sync_->Check(stream));
    const Bytes ceiling = request.ceiling;
    std::optional<Placement> best;
    bool met = false;
    if (!request.new_segment) {
      TG_ASSIGN_OR_RETURN(met, TryIndex(request));
    }
    if (!met && !request.new_segment) {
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
    const Bytes to_map = best ? best->to_map : RoundUp(request.size, backing_->traits().granule);
    // A device that refused has not said how much it lacks, so it gets all there is.
    const bool refused = request.ceiling < ceiling;
    const Bytes wanted = refused ? Bytes::Unlimited() : Excess(to_map, Headroom(request));
    TG_ASSIGN_OR_RETURN(Bytes released, Release(wanted, best ? best->extent : Extent()));
    if (released > Bytes() || refused) continue;

    const Shortfall shortfall = Measure(request, to_map);
    if (shortfall.eventually == Bytes() && best && IsIdle()) {
      // Another place is better once this one is unmapped too.
      TG_ASSIGN_OR_RETURN(released, Release(Bytes::Unlimited(), Extent()));
      if (released > Bytes()) continue;
    }
    return shortfall;
  }
}

absl::StatusOr<bool> Allocator::TryIndex(Request& request) {
  std::unique_lock lock(lock_);
  const Lane& lane = heap_.OpenLane(request.lane);
  heap_.ReclaimAside();
  PollPacer& pacer = heap_.pacer();
  if (pacer.due() || (heap_.Find(lane, request.size) == nullptr &&
                      pacer.WorthTrying(heap_.aside(), tally_.reserved()))) {
    const Fence aside = heap_.aside_fence();
    lock.unlock();
    TG_RETURN_IF_ERROR(Poll(aside));
    lock.lock();
    heap_.ReclaimAside();
    pacer.NotePoll(tally_.reserved());
  }
  if (Block* free = heap_.Find(lane, request.size)) {
    HandOutTo(request.lane, free, request.size, request.options.label, request.allocation);
    return true;
  }
  // Before growing, find out whether another stream is done with a block that would do.
  Fence candidates;
  heap_.ForEachCandidate(request.size, [&](const Block* block) {
    if (block->lane->slot() != lane.slot()) candidates.Add(block->fence());
  });
  lock.unlock();
  TG_RETURN_IF_ERROR(Poll(candidates));
  return false;
}

absl::StatusOr<bool> Allocator::TryPlace(Request& request, bool cheaply,
                                         std::optional<Placement>& best) {
  const Bytes headroom = Headroom(request);
  std::unique_lock lock(lock_);
  // While there is room, a small lane takes enough for its next blocks too.
  const Bytes ample = request.lane.small ? backing_->traits().granule / 2 : request.size;
  best = cheaply ? survey().PlaceCheaply(ample, request.lane, headroom)
                 : survey().PlaceAnywhere(request.size, request.lane, headroom);
  if (cheaply && (!best || best->to_map > Bytes()) && IsScattered(ample)) {
    const Lane* const own = heap_.FindLane(request.lane);
    lock.unlock();
    Fence freed = FreedFence(own);
    freed.RemoveIf([&](Point point) { return point.stream() == request.lane.slot(); });
    TG_RETURN_IF_ERROR(Poll(freed));
    lock.lock();
    best = survey().PlaceAcrossLanes(ample, request.lane, headroom);
    if (!best || best->to_map > Bytes()) looked_in_vain_at_ = tally_.reserved();
  }
  if (!best || best->to_map > headroom) return false;
  Claim claim = heap_.ClaimRange(best->extent.first, best->extent.begin, best->extent.end);
  lock.unlock();

  const absl::StatusOr<bool> ready = Prepare(claim, request, best->to_map);

  lock.lock();
  Lane& lane = heap_.OpenLane(request.lane);
  if (ready.value_or(false)) {
    HandOutTo(request.lane, heap_.Adopt(claim, lane), request.size, request.options.label,
              request.allocation);
  } else {
    heap_.Restore(claim, &lane);
  }
  return ready;
}

bool Allocator::IsScattered(Bytes size) const {
  const Bytes free = Excess(tally_.reserved(), tally_.live() + heap_.aside());
  const Bytes much = tally_.reserved() / 16;
  return heap_.lane_count() > 1 && free >= std::max(size, much) &&
         tally_.reserved() >= looked_in_vain_at_ + much;
}

absl::StatusOr<bool> Allocator::Prepare(Claim& claim, Request& request, Bytes to_map) {
  if (!ledger_.TryCharge(to_map)) return false;  // Another pool was quicker.
  const absl::Cleanup refund = [&] { ledger_.Credit(to_map); };
  Fence fence;
  for (auto& [block, mapped] : claim.pieces) {
    fence.Add(block->fence());
    if (mapped) continue;
    TG_ASSIGN_OR_RETURN(std::byte* const memory, Obtain(request, block->address, block->size));
    if (memory == nullptr) return false;
    mapped = true;
    to_map -= block->size;
  }
  fence.RemoveIf(
      [&](Point point) { return point == request.lane.graph || sync_->IsComplete(point); });
  if (!fence.empty()) TG_RETURN_IF_ERROR(sync_->Wait(request.lane.stream, fence));
  return true;
}

absl::StatusOr<bool> Allocator::TrySegment(Request& request) {
  const Bytes least = RoundUp(request.size, backing_->traits().granule);
  Bytes size = backing_->PreferredSegment(request.size, tally_.reserved());
  if (request.new_segment || size > Headroom(request)) size = least;
  if (size > Headroom(request) || !ledger_.TryCharge(size)) return false;
  const absl::StatusOr<std::byte*> memory = Obtain(request, nullptr, size);
  if (memory.value_or(nullptr) == nullptr) {
    ledger_.Credit(size);
    TG_RETURN_IF_ERROR(memory.status());
    return false;
  }
  const std::scoped_lock lock(lock_);
  Block* free =
      heap_.Adopt(heap_.AddSegment({*memory, size.count()}), heap_.OpenLane(request.lane));
  if (!request.new_segment)
    HandOutTo(request.lane, free, request.size, request.options.label, request.allocation);
  return true;
}

absl::StatusOr<std::byte*> Allocator::Obtain(Request& request, std::byte* address, Bytes size) {
  absl::StatusOr<std::byte*> memory = backing_->Obtain(address, size);
  if (absl::IsResourceExhausted(memory.status())) {
    // Others hold part of the device. From here on that limits the request as a budget would.
    request.ceiling = tally_.reserved() + size - backing_->traits().granule;
    return nullptr;
  }
  if (memory.ok()) {
    const std::scoped_lock lock(lock_);
    tally_.Grow(size);
  }
  return memory;
}

absl::StatusOr<Bytes> Allocator::Release(Bytes wanted, const Extent& keep) {
  // Out of the index before the lock is dropped; credited only after the memory is gone.
  std::vector<std::pair<Extent, Claim>> claims;
  {
    const std::scoped_lock lock(lock_);
    for (const Extent& extent : survey().FindReleasable(wanted, keep)) {
      claims.emplace_back(extent, heap_.ClaimRange(extent.first, extent.begin, extent.end));
    }
  }
  Bytes released;
  absl::Status status;
  for (const auto& [extent, claim] : claims) {
    if (status.ok()) status = backing_->GiveBack(extent.begin, extent.size());
    const std::scoped_lock lock(lock_);
    if (status.ok()) {
      heap_.Discard(claim);
      tally_.Shrink(extent.size());
      released += extent.size();
      looked_in_vain_at_ = {};
    } else {
      heap_.Restore(claim, nullptr);
    }
  }
  ledger_.Credit(released);
  TG_RETURN_IF_ERROR(status);
  return released;
}

absl::Status Allocator::Poll(const Fence& fence) {
  for (const Point point : fence) {
    // Another stream's failure only means that its memory is never reused, and a capture that keeps
    // it from being sealed means that its memory is not reused yet.
    const absl::Status status = sync_->Query(point).status();
    if (!absl::IsAborted(status) && !absl::IsFailedPrecondition(status)) TG_RETURN_IF_ERROR(status);
  }
  return absl::OkStatus();
}

Fence Allocator::FreedFence(const Lane* except) {
  Fence fence;
  const std::scoped_lock lock(lock_);
  heap_.ForEachFreed([&fence](const Block* block) { fence.Add(block->fence()); }, except);
  return fence;
}

absl::Status Allocator::PollEverything() { return Poll(FreedFence()); }

bool Allocator::IsIdle() {
  return std::ranges::none_of(FreedFence(), [this](Point point) {
    const PointState state = sync_->StateOf(point);
    return state == PointState::kQueued || state == PointState::kOnHost;
  });
}

Bytes Allocator::Headroom(const Request& request) const {
  return std::min(ledger_.headroom(), Excess(request.ceiling, tally_.reserved()));
}

Shortfall Allocator::Measure(const Request& request, Bytes to_map) {
  std::unique_lock lock(lock_);
  const ReclaimEstimate outlook = survey().LookAhead(request.size, request.lane);
  lock.unlock();
  const Bytes whole = RoundUp(request.size, backing_->traits().granule);
  const Bytes room = std::min(ledger_.headroom() + outlook.releasable,
                              Excess(request.ceiling + outlook.releasable, tally_.reserved()));
  Shortfall shortfall = {.now = Excess(to_map, Headroom(request))};
  if (in_segments()) {
    const bool reuses = outlook.to_map && !request.new_segment;
    shortfall.eventually = reuses ? Bytes() : Excess(whole, room);
  } else {
    // With no gap in the address range that is large enough, only evicting can help.
    shortfall.eventually = outlook.to_map ? Excess(*outlook.to_map, room) : whole;
  }
  return shortfall;
}

absl::StatusOr<Bytes> Allocator::Trim() {
  TG_RETURN_IF_ERROR(process_.Check());
  // A lazy stream's event is recorded only now, and even an idle GPU takes a moment to pass it.
  constexpr absl::Duration kGrace = absl::Milliseconds(1);
  Fence queued = FreedFence();
  TG_RETURN_IF_ERROR(Poll(queued));
  queued.RemoveIf([this](Point point) { return sync_->StateOf(point) != PointState::kQueued; });
  sync_->HostWait(queued, kGrace).IgnoreError();
  return Shrink(Bytes::Unlimited());
}

absl::StatusOr<Bytes> Allocator::Shrink(Bytes wanted) {
  TG_RETURN_IF_ERROR(process_.Check());
  const std::scoped_lock lock(layout_mu_);
  TG_RETURN_IF_ERROR(PollEverything());
  return Release(wanted, Extent());
}

Bytes Allocator::Releasable() {
  const std::scoped_lock layout_lock(layout_mu_);
  const std::scoped_lock lock(lock_);
  return survey().LookAhead(Bytes(), LaneId()).releasable;
}

}  // namespace tidegate::internal
