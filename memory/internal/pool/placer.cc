#include "tidegate/memory/internal/pool/placer.h"

#include <algorithm>
#include <span>
#include <string>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "tidegate/base/status.h"

namespace tidegate::internal {

absl::Status Placer::Serve(Request request) {
  TG_RETURN_IF_ERROR(mapper_.CheckNotFrozen());
  request.shard = &locked_.OpenShard(request.lane);
  if (!request.new_segment && !budget_.has_waiters()) {
    TG_ASSIGN_OR_RETURN(const bool met, TryIndex(request));
    if (met) return absl::OkStatus();
  }
  absl::Duration timeout = request.options.timeout;
  // A private lane may be a capture's, during which the host must not wait.
  if (spent_.may_exist() && !request.options.opportunistic && !request.lane.is_private()) {
    Clock& clock = *sync_.options().clock;
    const absl::Duration start = clock.Now();
    TG_RETURN_IF_ERROR(spent_.Return(request.lane, timeout));
    timeout = std::max(timeout - (clock.Now() - start), absl::ZeroDuration());
  }
  request.ceiling = traits().capacity;
  const auto attempt = [&] {
    const MutexLock lock(mapper_.mu());
    return Attempt(request);
  };
  if (request.options.opportunistic) {
    if (budget_.has_waiters()) return absl::ResourceExhaustedError("");
    TG_ASSIGN_OR_RETURN(const std::optional<Shortfall> shortfall, attempt());
    return shortfall ? absl::ResourceExhaustedError("") : absl::OkStatus();
  }
  const auto describe = [&] {
    const std::string_view label = request.options.label;
    const Bytes device_limit = std::max(request.ceiling, traits().granule);
    return absl::StrCat("cannot allocate ", request.size,
                        label.empty() ? "" : absl::StrCat(" for \"", label, "\""), " in ",
                        traits().name,
                        device_limit < budget_.limit()
                            ? absl::StrCat(", which can hold no more than ", device_limit)
                            : "");
  };
  if (RoundUp(request.size, traits().granule) > std::min(budget_.limit(), traits().capacity)) {
    std::string what = describe();
    if (request.size <= budget_.limit() && request.size <= traits().capacity) {
      absl::StrAppend(&what, ", where memory is taken ", traits().granule, " at a time");
    }
    return absl::ResourceExhaustedError(budget_.Explain(what));
  }
  return budget_.Serve({attempt, describe, &mapper_, timeout});
}

absl::StatusOr<std::optional<Shortfall>> Placer::Attempt(Request& request) {
  TG_RETURN_IF_ERROR(mapper_.CheckNotFrozen());
  TG_RETURN_IF_ERROR(mapper_.ReserveOnce());
  {
    const SpinLockHolder lock(*request.shard);
    request.lane = locked_.LaneFor(request.size, request.lane);
    request.shard->OpenLane(request.lane);
  }
  const Stream& stream = request.lane.stream;
  // Another program that filled the device may have freed memory since the last attempt.
  request.ceiling = traits().capacity;
  while (true) {
    if (stream != Stream()) TG_RETURN_IF_ERROR(sync_.Check(stream));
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
    if (!met && mapper_.in_segments()) {
      TG_ASSIGN_OR_RETURN(met, TrySegment(request));
    }
    if (!met) TG_RETURN_IF_ERROR(mapper_.PollEverything());
    if (!met && !request.new_segment) {
      TG_ASSIGN_OR_RETURN(met, TryPlace(request, /*cheaply=*/false, best));
    }
    if (met) return std::nullopt;

    // Defragment: unmap what is free elsewhere, to pay for the place that needs the least.
    const Bytes to_map = best ? best->to_map : RoundUp(request.size, traits().granule);
    // A device that refuses to map does not say how much it lacks, so everything free is unmapped.
    const bool refused = request.ceiling < ceiling;
    const Bytes wanted = refused ? Bytes::Unlimited() : Excess(to_map, Headroom(request));
    TG_ASSIGN_OR_RETURN(Bytes released, mapper_.Release(wanted, best ? best->range : BlockRange()));
    if (released > Bytes() || refused) continue;

    const Shortfall shortfall = Measure(request, to_map);
    if (shortfall.eventually == Bytes() && best && IsIdle()) {
      // The request should fit, but not at this place. Unmap this one too, to pay for another.
      TG_ASSIGN_OR_RETURN(released, mapper_.Release(Bytes::Unlimited(), BlockRange()));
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
      TG_RETURN_IF_ERROR(mapper_.Poll(pending));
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
        !shard->pacer().WorthTrying(shard->counters().pending(), mapper_.reserved()))
      continue;
    candidates.Add(shard->pending_fence());
    shard->pacer().NotePoll(mapper_.reserved());
  }
  if (!candidates.empty()) {
    lock.Unlock();
    TG_RETURN_IF_ERROR(mapper_.Poll(std::exchange(candidates, {})));
    lock.Lock();
    locked_.heap().ReclaimPending();
  }
  locked_.heap().ForEachCandidate(request.size, [&](const Block* block) {
    if (block->lane->slot() != request.lane.slot()) candidates.Add(block->fence());
  });
  lock.Unlock();
  return mapper_.Poll(candidates);
}

absl::StatusOr<bool> Placer::TryPlace(Request& request, bool cheaply,
                                      std::optional<Placement>& best) {
  const Bytes headroom = Headroom(request);
  HeapLock lock(locked_);
  // While there is room, a small lane takes enough for its next blocks too.
  const Bytes ample = request.lane.small ? traits().granule / 2 : request.size;
  best = cheaply ? mapper_.search().PlaceCheaply(ample, request.lane, headroom)
                 : mapper_.search().PlaceAnywhere(request.size, request.lane, headroom);
  if (cheaply && (!best || best->to_map > Bytes()) && IsScattered(ample)) {
    const Lane* const own = locked_.heap().FindLane(request.lane);
    lock.Unlock();
    Fence freed = mapper_.FreedFence(own);
    freed.RemoveIf([&](Point point) { return point.stream() == request.lane.slot(); });
    TG_RETURN_IF_ERROR(mapper_.Poll(freed));
    lock.Lock();
    best = mapper_.search().PlaceAcrossLanes(ample, request.lane, headroom);
    if (!best || best->to_map > Bytes()) failed_search_ = {mapper_.reserved(), mapper_.releases()};
  }
  if (!best || best->to_map > headroom) return false;
  Claim claim = locked_.heap().ClaimRange(best->range.first, best->range.begin, best->range.end);
  lock.Unlock();

  absl::StatusOr<bool> ready = Prepare(claim, request, *best);
  // This stands for the undeclared work that the stream now follows, so that no other gets ahead.
  const Point ordered =
      best->unsettled && ready.value_or(false) ? sync_.Mark(request.lane.stream) : Point();

  lock.Lock();
  Lane& lane = request.shard->OpenLane(request.lane);
  const bool has_extents = mapper_.backing().extents().Overlap(best->range.begin, best->range.end);
  if (!ready.value_or(false)) {
    locked_.heap().Restore(claim, has_extents ? &locked_.SpentLaneOf(lane) : &lane);
    return ready;
  }
  // A block with extents must start where they were planned for it.
  Block* const free =
      has_extents ? locked_.heap().AdoptAlone(claim, lane) : locked_.heap().Adopt(claim, lane);
  free->own = std::max(free->own, ordered);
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
  const Bytes free =
      Excess(mapper_.reserved(), locked_.counters().live() + locked_.counters().pending());
  const Bytes much = mapper_.reserved() / 16;
  const Bytes searched_at =
      failed_search_.releases == mapper_.releases() ? failed_search_.reserved : Bytes();
  return locked_.heap().lane_count() > 1 && free >= std::max(size, much) &&
         mapper_.reserved() >= searched_at + much;
}

absl::StatusOr<bool> Placer::Prepare(Claim& claim, Request& request, const Placement& place) {
  Bytes to_map = place.to_map;
  if (!budget_.TryCharge(to_map)) return false;  // Another pool was quicker.
  const absl::Cleanup refund = [&] { budget_.Credit(to_map); };
  // A graph reuses its own blocks at once, so they get no extents.
  const std::span<std::byte> requested(claim.pieces.front().block->address,
                                       request.lane.is_private() ? 0 : request.size.count());
  Fence fence;
  for (auto& [block, mapped] : claim.pieces) {
    fence.Add(block->fence());
    if (mapped) continue;
    const absl::Status status = mapper_.Map({block->address, block->end()}, requested);
    if (!status.ok()) return Refused(request, block->size, status);
    mapped = true;
    to_map -= block->size;
  }
  fence.RemoveIf(
      [&](Point point) { return point == request.lane.graph || sync_.IsComplete(point); });
  if (!fence.empty()) TG_RETURN_IF_ERROR(sync_.Wait(request.lane.stream, fence));
  if (place.unsettled)
    TG_RETURN_IF_ERROR(mapper_.handover().OrderAfterAllStreams(request.lane.stream));
  return true;
}

absl::StatusOr<bool> Placer::TrySegment(Request& request) {
  const Bytes least = RoundUp(request.size, traits().granule);
  Bytes size = mapper_.backing().PreferredSegment(request.size, mapper_.reserved());
  if (request.new_segment || size > Headroom(request)) size = least;
  if (size > Headroom(request) || !budget_.TryCharge(size)) return false;
  const absl::StatusOr<std::byte*> memory = mapper_.AllocateSegment(size);
  if (!memory.ok()) {
    budget_.Credit(size);
    return Refused(request, size, memory.status());
  }
  const HeapLock lock(locked_);
  Block* free = locked_.heap().Adopt(locked_.heap().AddSegment({*memory, size.count()}),
                                     request.shard->OpenLane(request.lane));
  if (!request.new_segment)
    locked_.HandOut(request.lane, free, request.size, request.options.label, request.allocation);
  return true;
}

absl::StatusOr<bool> Placer::Refused(Request& request, Bytes size, const absl::Status& error) {
  if (!absl::IsResourceExhausted(error)) return error;
  // Other programs use part of the device. From here on that limits the request as a budget would.
  request.ceiling = mapper_.reserved() + size - traits().granule;
  return false;
}

bool Placer::IsIdle() {
  return mapper_.handover().unfinished().empty() &&
         std::ranges::none_of(mapper_.FreedFence(), [this](Point point) {
           const PointState state = sync_.StateOf(point);
           return state == PointState::kQueued || state == PointState::kOnHost;
         });
}

Bytes Placer::Headroom(const Request& request) const {
  return std::min(budget_.headroom(), Excess(request.ceiling, mapper_.reserved()));
}

Shortfall Placer::Measure(const Request& request, Bytes to_map) {
  HeapLock lock(locked_);
  const ReclaimEstimate estimate = mapper_.search().EstimateReclaim(request.size, request.lane);
  lock.Unlock();
  const Bytes whole = RoundUp(request.size, traits().granule);
  const Bytes room = std::min(budget_.headroom() + estimate.releasable,
                              Excess(request.ceiling + estimate.releasable, mapper_.reserved()));
  Shortfall shortfall = {.now = Excess(to_map, Headroom(request))};
  if (mapper_.in_segments()) {
    const bool reuses = estimate.to_map && !request.new_segment;
    shortfall.eventually = reuses ? Bytes() : Excess(whole, room);
  } else {
    // With no gap in the address range that is large enough, only evicting can help.
    shortfall.eventually = estimate.to_map ? Excess(*estimate.to_map, room) : whole;
  }
  return shortfall;
}

}  // namespace tidegate::internal
