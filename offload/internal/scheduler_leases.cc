// Opening and closing leases.

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "tidegate/base/internal/quote.h"
#include "tidegate/device/trace/span.h"
#include "tidegate/offload/internal/plan/pass.h"
#include "tidegate/offload/internal/scheduler.h"

namespace tidegate::internal {
namespace {

// A tracer gives the work under a lease the name of its unit.
void Label(SyncManager& sync, Notice::What what, const LeaseTerms& terms, std::string_view unit) {
  Backend& backend = sync.backend();
  if (!backend.wants_annotations() || (terms.stream && !sync.Check(*terms.stream).ok())) return;
  backend.Notify({what, terms.stream ? std::optional(terms.stream->handle()) : std::nullopt, unit});
}

}  // namespace

Scheduler::OpenLease Scheduler::OpenLeaseOf(const LeaseTerms& terms, const Member& member) {
  return {terms.stream, member.written || terms.access == LeaseAccess::kWrite};
}

absl::StatusOr<Lease> Scheduler::Acquire(LeaseTerms terms) {
  TG_RETURN_IF_ERROR(CheckTerms(terms));
  TG_RETURN_IF_ERROR(Refresh());
  Count(terms, /*opening=*/true);
  const bool announced = Withdraw(terms.unit);
  led_by_caller_ = itinerary_.Visit(terms.unit) && announced;
  CatchUp();
  const StallTimer::Wait wait = Meter(terms);
  absl::Status status = Bring(terms);
  if (status.ok()) status = OrderAfterEarlierUses(terms);
  if (wait != nullptr) meter_.EndWait(terms.stream, wait);
  if (!status.ok()) {
    Count(terms, /*opening=*/false);
    return status;
  }

  // The lease may well close after the capture has ended.
  const bool capturing = terms.stream && sync_->IsCapturing(*terms.stream);
  const Point graph_point = capturing ? sync_->Mark(*terms.stream) : Point();
  for (const Member& member : units_[Index(terms.unit)]) {
    const bool writes = OpenLeaseOf(terms, member).writes;
    if (writes) member.storage->NoteWrite();
    if (writes && capturing) member.storage->written_by_graph = true;
    (writes ? member.storage->last_write : member.storage->reads).Add(graph_point);
    residence_.Annotate(*member.storage, writes, terms.stream, terms.where);
  }
  Label(*sync_, Notice::What::kBegin, terms, request_.units[Index(terms.unit)].name);
  terms.serial = leases_taken_++;
  if (!order_declared_) itinerary_.NoteOpen(terms.unit, terms.serial);
  Lease lease;
  lease.scheduler_ = shared_from_this();
  lease.terms_ = terms;
  return lease;
}

absl::Status Scheduler::CheckTerms(const LeaseTerms& terms) {
  TG_RETURN_IF_ERROR(CheckId(terms.unit, request_));
  if (terms.stream) {
    TG_RETURN_IF_ERROR(sync_->Check(*terms.stream));
    if (terms.stream->device() != pool_.device()) {
      TG_RETURN_IF_ERROR(sync_->backend().EnablePeerAccess(terms.stream->device(), pool_.device()));
    }
  } else if (!device_.host_accessible) {
    return absl::FailedPreconditionError(absl::StrCat("the processor cannot reach the memory of ",
                                                      device_.name, ". Name a stream."));
  }
  const bool capturing = terms.stream && sync_->IsCapturing(*terms.stream);
  for (const Member& member : units_[Index(terms.unit)]) {
    const Storage& storage = *member.storage;
    const OpenLease wanted = OpenLeaseOf(terms, member);
    if (capturing && !storage.held) {
      return absl::FailedPreconditionError(absl::StrCat(
          "unit ", Quote(request_.units[Index(terms.unit)].name),
          " can move, and a graph would keep its addresses. Call Hold() for it first."));
    }
    TG_RETURN_IF_ERROR(wanted.writes ? storage.CheckWritable() : storage.CheckContents());
    for (const OpenLease& open : storage.leases) {
      if (open.stream == wanted.stream || !(open.writes || wanted.writes)) continue;
      return absl::FailedPreconditionError(absl::StrCat(
          "cannot ", wanted.writes ? "write " : "read ", Quote(storage.name), " while a lease to ",
          open.writes ? "write" : "read", " it is open ",
          open.stream ? "on another stream" : "on the host", ". Close that lease first."));
    }
  }
  return absl::OkStatus();
}

void Scheduler::Count(const LeaseTerms& terms, bool opening) {
  for (const Member& member : units_[Index(terms.unit)]) {
    auto& leases = member.storage->leases;
    if (opening) {
      leases.push_back(OpenLeaseOf(terms, member));
    } else {
      leases.erase(std::ranges::find(leases, OpenLeaseOf(terms, member)));
    }
    Relist(*member.storage);
  }
}

StallTimer::Wait Scheduler::Meter(const LeaseTerms& terms) {
  if (!request_.units[Index(terms.unit)].computes) {
    meter_.EndPass();
    return nullptr;
  }
  const uint64_t pass = itinerary_.pass();
  if (std::exchange(metered_pass_, pass) != pass && order_declared_) meter_.EndPass();
  // Where nothing moves, the stream is spared the readings.
  meter_.NoteLease(streams_ ? terms.stream : std::nullopt, itinerary_.order().size());
  if (!meter_.in_pass()) return nullptr;
  Fence transfers;
  for (const Member& member : units_[Index(terms.unit)]) {
    const Storage& storage = *member.storage;
    if (!storage.has_memory() || (storage.at_home && !storage.on_device))
      return meter_.BeginWait(terms.stream);
    residence_.AddTransfers(storage, OpenLeaseOf(terms, member).writes, transfers);
  }
  const bool ready = sync_->IsComplete(transfers) ||
                     (terms.stream && sync_->IsOrdered(transfers, *terms.stream)) ||
                     sync_->Query(transfers).value_or(false);
  return ready ? nullptr : meter_.BeginWait(terms.stream);
}

absl::Status Scheduler::Bring(const LeaseTerms& terms) {
  const Members& members = units_[Index(terms.unit)];
  absl::Status status = Fetch(terms.unit, Urgency::kNeeded);
  if (absl::IsResourceExhausted(status)) {
    // The unit's own storages may be in each other's way. Side by side they take the least.
    Count(terms, /*opening=*/false);
    absl::Status trouble;
    Evict(Bytes::Unlimited(), Reach::kResident, trouble);
    Count(terms, /*opening=*/true);
    TG_RETURN_IF_ERROR(trouble);
    Bytes missing;
    for (const Member& member : members)
      missing += member.storage->has_memory() ? Bytes() : member.storage->footprint;
    residence_.Consolidate(missing);
    status = Fetch(terms.unit, Urgency::kNeeded);
    if (absl::IsResourceExhausted(status)) {
      TG_ASSIGN_OR_RETURN(const Plan plan, PlanWithin(budget_.limit(), Bytes()));
      if (request_.budget < std::max(missing, plan.smallest_budget)) {
        return TooSmall(plan, request_.budget < missing ? terms.unit : plan.largest_unit);
      }
    }
  }
  TG_RETURN_IF_ERROR(status);
  TG_RETURN_IF_ERROR(residence_.SealLoads());
  FetchAhead();
  for (const Member& member : members) TG_RETURN_IF_ERROR(AwaitLoad(*member.storage));
  return absl::OkStatus();
}

absl::Status Scheduler::AwaitLoad(Storage& storage) {
  std::optional<TraceSpan> span;
  Backend& backend = sync_->backend();
  if (storage.loading != nullptr && backend.wants_annotations() &&
      !sync_->IsComplete(storage.loading->done))
    span.emplace(backend, std::nullopt, absl::StrCat("wait for ", storage.name),
                 storage.memory.data());
  // A prefetch may have failed long ago, for a cause that is gone.
  for (bool retried = false;;) {
    absl::Status status = residence_.AwaitLoad(storage, absl::Milliseconds(1));
    // A load that has ended can have failed with that code too, such as for want of staging.
    if (absl::IsDeadlineExceeded(status) && storage.loading != nullptr) {
      FetchAhead();  // Write-backs that have ended meanwhile make room.
    } else if (status.ok() || storage.on_device || std::exchange(retried, true)) {
      return status;
    } else {
      TG_RETURN_IF_ERROR(residence_.Load(storage));
    }
  }
}

absl::Status Scheduler::OrderAfterEarlierUses(const LeaseTerms& terms) {
  Fence earlier;
  for (const Member& member : units_[Index(terms.unit)]) {
    earlier.Add(member.storage->last_write);
    if (OpenLeaseOf(terms, member).writes) earlier.Add(member.storage->reads);
  }
  if (!terms.stream) return sync_->HostWait(earlier);
  // A capture can follow outside work only once that has finished.
  if (sync_->IsCapturing(*terms.stream)) TG_RETURN_IF_ERROR(residence_.AwaitLoadStream());
  return sync_->Wait(*terms.stream, earlier);
}

absl::Status Scheduler::Release(const LeaseTerms& terms) {
  Label(*sync_, Notice::What::kEnd, terms, request_.units[Index(terms.unit)].name);
  const Members& members = units_[Index(terms.unit)];
  for (const Member& member : members) {
    residence_.Annotate(*member.storage, OpenLeaseOf(terms, member).writes, terms.stream,
                        terms.where);
  }
  meter_.Extend(streams_ && itinerary_.between_passes() ? terms.stream : std::nullopt);
  Point done;
  if (terms.stream) {
    // The load that takes its memory must wait for this work, and for none that comes later.
    const bool streamed = !std::ranges::all_of(
        members, [](const Member& member) { return member.storage->resident; });
    if (streamed) done = sync_->Record(*terms.stream).value_or(Point());
    if (done == Point()) done = sync_->Mark(*terms.stream);
  }
  for (const Member& member : members) {
    (OpenLeaseOf(terms, member).writes ? member.storage->last_write : member.storage->reads)
        .Add(done);
  }
  last_work_ = done;
  Count(terms, /*opening=*/false);
  if (!order_declared_) itinerary_.NoteClose(terms.serial);
  if (depth_ > 1) return absl::OkStatus();  // An evictor closed it, in the middle of a fetch.

  others_peak_ = std::max(others_peak_, OthersLive());
  for (const Member& member : members) {
    // If this fails, so will the eviction, which has a caller to tell.
    if (streams_ && member.storage->idle()) residence_.Store(*member.storage).IgnoreError();
  }
  FetchAhead();
  return absl::OkStatus();
}

absl::StatusOr<std::span<std::byte>> Scheduler::Find(const LeaseTerms& terms, StorageId id,
                                                     bool to_write) {
  const Members& members = units_[Index(terms.unit)];
  const auto member =
      std::ranges::lower_bound(members, id, {}, [](const Member& m) { return m.storage->id; });
  const bool covered = member != members.end() && member->storage->id == id &&
                       (!to_write || OpenLeaseOf(terms, *member).writes);
  return covered ? member->storage->bytes() : std::span<std::byte>();
}

}  // namespace tidegate::internal
