#include "tidegate/offload/internal/scheduler/admission.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "tidegate/base/internal/blocking.h"
#include "tidegate/base/status.h"
#include "tidegate/offload/internal/scheduler/home_provision.h"
#include "tidegate/offload/internal/scheduler/lease_table.h"

namespace tidegate::internal {
namespace {

// Nothing tells the queue that a plain allocation was freed or the budget raised.
constexpr absl::Duration kRetryInterval = absl::Milliseconds(20);

// Whose plain allocations are, nobody knows. Another thread's may be about to be freed, but the
// caller's own never will be, so they are waited for only this long.
constexpr absl::Duration kGraceForAllocations = absl::Milliseconds(250);

absl::Status GiveMemoryBlocking(Arbiter& arbiter, Model& model, StorageRecord& storage)
    ABSL_EXCLUSIVE_LOCKS_REQUIRED(arbiter.mu) {
  // Idle storages that lacked homes should go before anything of a higher rank.
  HouseTheHomeless(arbiter.mu, arbiter.residency).IgnoreError();
  if (storage.device.exists() || model.residency.GiveMemory(storage, Priority::kLeased).ok())
    return absl::OkStatus();

  TransferEngine& transfers = model.transfers;
  const absl::StatusOr<Allocation> block = Unlocked(arbiter.mu, [&] {
    return transfers.Allocate(storage.footprint, storage.name, /*opportunistic=*/false);
  });
  // Another thread's prefetch may have given it memory meanwhile.
  if (storage.device.exists()) {
    if (block.ok()) transfers.Free(*block);
    return absl::OkStatus();
  }
  TG_RETURN_IF_ERROR(block.status());
  model.residency.Attach(storage, *block);

  return absl::OkStatus();
}

// The unit's own storages may be in each other's way. Side by side they take the least.
absl::Status MakeContiguousRoom(Arbiter& arbiter, Model& model, const UnitRecord& unit)
    ABSL_EXCLUSIVE_LOCKS_REQUIRED(arbiter.mu) {
  absl::Status error;
  arbiter.Evict(Bytes::Unlimited(), error);
  Bytes missing;
  for (const UnitRecord::Member& member : unit.members)
    missing += member.storage->device.exists() ? Bytes() : member.storage->footprint;
  TransferEngine& transfers = model.transfers;
  Unlocked(arbiter.mu, [&] { transfers.Consolidate(missing, /*opportunistic=*/false); });
  return error;
}

struct Attempt {
  absl::Status status;
  // The failure was for want of device memory, and not of room for a home, say.
  bool no_room = false;
};

// On failure the lease is not pinned.
Attempt Try(Arbiter& arbiter, Model& model, const LeaseTerms& terms)
    ABSL_EXCLUSIVE_LOCKS_REQUIRED(arbiter.mu) {
  Attempt attempt = {CheckLease(terms)};
  if (!attempt.status.ok()) return attempt;
  Pin(model, terms);
  for (const UnitRecord::Member& member : terms.unit->members) {
    if (attempt.status.ok() && !member.storage->device.exists())
      attempt.status = GiveMemoryBlocking(arbiter, model, *member.storage);
  }
  attempt.no_room = absl::IsResourceExhausted(attempt.status);
  if (attempt.status.ok()) attempt.status = StartLoads(arbiter, model, terms);
  if (!attempt.status.ok()) Unpin(model, terms);
  return attempt;
}

absl::Status WaitAndTry(Arbiter& arbiter, Model& model, const LeaseTerms& terms,
                        absl::Duration timeout) ABSL_EXCLUSIVE_LOCKS_REQUIRED(arbiter.mu) {
  Clock& clock = *model.transfers.sync().options().clock;
  const absl::Duration deadline = clock.Now() + timeout;
  const absl::Duration end_of_grace = clock.Now() + kGraceForAllocations;
  LeaseQueue::Ticket ticket(arbiter.queue, terms.opener);
  while (true) {
    for (absl::Duration now; !ticket.MayTry() && (now = clock.Now()) < deadline;)
      arbiter.mu.WaitFor(arbiter.queue_changed, clock, std::min(deadline - now, absl::Seconds(1)));
    // Another lease's try waits only for work that is already queued.
    while (!ticket.MayTryOutOfTurn()) arbiter.mu.Wait(arbiter.queue_changed);

    ticket.BeginTry();
    arbiter.eviction_error = absl::OkStatus();
    Attempt attempt = Try(arbiter, model, terms);
    const bool may_fit_later = attempt.no_room && arbiter.sharing.CanEverFit(*terms.unit);
    if (may_fit_later) ticket.NoteFailure();
    const bool in_grace =
        may_fit_later && clock.Now() < end_of_grace && arbiter.sharing.ExternalLive() > Bytes();
    const bool last_try =
        !may_fit_later || !(ticket.CanWait() || in_grace) || clock.Now() >= deadline;
    if (may_fit_later && last_try && arbiter.eviction_error.ok()) {
      attempt = {MakeContiguousRoom(arbiter, model, *terms.unit)};
      if (attempt.status.ok()) attempt = Try(arbiter, model, terms);
    }
    ticket.EndTry();
    arbiter.queue_changed.notify_all();

    if (!attempt.no_room) return attempt.status;
    if (last_try) {
      TG_RETURN_IF_ERROR(arbiter.eviction_error);
      TG_RETURN_IF_ERROR(arbiter.sharing.CheckFits(model, terms.unit));
      if (!arbiter.queue.has_holders()) return attempt.status;
      if (!ticket.CanWait() || timeout <= absl::ZeroDuration())
        return WithContext(attempt.status, "open leases keep their storages on the device");
      return WithContext(attempt.status, absl::StrCat("other threads' leases are still open after ",
                                                      absl::FormatDuration(timeout)));
    }
    const absl::Duration retry_at = std::min(clock.Now() + kRetryInterval, deadline);
    for (absl::Duration now; ticket.stuck() && (now = clock.Now()) < retry_at;)
      arbiter.mu.WaitFor(arbiter.queue_changed, clock, retry_at - now);
  }
}

}  // namespace

void Pin(Model& model, const LeaseTerms& terms) {
  AddLease(terms);
  for (const UnitRecord::Member& member : terms.unit->members)
    model.residency.Requeue(*member.storage);
}

void Unpin(Model& model, const LeaseTerms& terms) {
  RemoveLease(terms);
  for (const UnitRecord::Member& member : terms.unit->members)
    model.residency.Requeue(*member.storage);
}

absl::Status StartLoads(Arbiter& arbiter, Model& model, const LeaseTerms& terms) {
  for (const UnitRecord::Member& member : terms.unit->members) {
    StorageRecord& storage = *member.storage;
    const bool writes = Writes(terms, member);

    if (model.residency.BlockedOnHome(storage, writes))
      TG_RETURN_IF_ERROR(ProvideHome(arbiter.mu, storage));
    TG_RETURN_IF_ERROR(model.residency.Fetch(storage, Priority::kLeased, writes));
  }
  return absl::OkStatus();
}

absl::Status AdmitInTurn(Arbiter& arbiter, Model& model, const LeaseTerms& terms,
                         absl::Duration timeout) {
  if (CallbackScope::active())
    return absl::FailedPreconditionError("a callback or evictor may not wait for a lease's memory");
  absl::Status status = WaitAndTry(arbiter, model, terms, timeout);
  arbiter.queue_changed.notify_all();
  return status;
}

}  // namespace tidegate::internal
