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

absl::Status GiveMemoryBlocking(Arbiter& arbiter, Model& model, StorageRecord& storage)
    ABSL_EXCLUSIVE_LOCKS_REQUIRED(arbiter.mu) {
  // Idle storages that lacked homes should go before anything of a higher rank.
  HouseTheHomeless(arbiter.mu, arbiter.residency).IgnoreError();
  model.residency.Fetch(storage, Priority::kLeased).IgnoreError();
  if (storage.device.exists()) return absl::OkStatus();

  TransferEngine& transfers = model.transfers;
  const absl::StatusOr<Allocation> block = Unlocked(arbiter.mu, [&] {
    return transfers.Allocate(storage.footprint, storage.name, /*opportunistic=*/false);
  });
  // Another thread's prefetch may have given it memory meanwhile.
  if (storage.device.exists()) {
    if (block.ok()) transfers.Free(*block);
    return absl::OkStatus();
  }
  if (block.ok()) model.residency.Attach(storage, *block);
  return block.status();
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

// On failure the lease is not pinned.
absl::Status Try(Arbiter& arbiter, Model& model, const LeaseTerms& terms)
    ABSL_EXCLUSIVE_LOCKS_REQUIRED(arbiter.mu) {
  TG_RETURN_IF_ERROR(CheckLease(terms));
  Pin(model, terms);
  absl::Status status = FetchBlocking(arbiter, model, terms);
  if (!status.ok()) Unpin(model, terms);
  return status;
}

absl::Status WaitAndTry(Arbiter& arbiter, Model& model, const LeaseTerms& terms,
                        absl::Duration timeout) ABSL_EXCLUSIVE_LOCKS_REQUIRED(arbiter.mu) {
  Clock& clock = *model.transfers.sync().options().clock;
  const absl::Duration start = clock.Now();
  LeaseQueue::Ticket ticket(arbiter.queue, terms.opener);
  while (true) {
    // Those ahead each have a timeout of their own, so this ends.
    while (!ticket.MayTry()) arbiter.mu.Wait(arbiter.queue_changed);

    ticket.BeginTry();
    arbiter.eviction_error = absl::OkStatus();
    absl::Status status = Try(arbiter, model, terms);
    const bool no_room =
        absl::IsResourceExhausted(status) && arbiter.sharing.CanEverFit(*terms.unit);
    if (no_room) ticket.NoteFailure();
    const absl::Duration waited = clock.Now() - start;
    const bool last_try = !no_room || !ticket.CanWait() || (ticket.stuck() && waited >= timeout);
    if (no_room && last_try && arbiter.eviction_error.ok()) {
      status = MakeContiguousRoom(arbiter, model, *terms.unit);
      if (status.ok()) status = Try(arbiter, model, terms);
    }
    ticket.EndTry();
    arbiter.queue_changed.notify_all();

    if (last_try) {
      if (!absl::IsResourceExhausted(status)) return status;
      TG_RETURN_IF_ERROR(arbiter.eviction_error);
      TG_RETURN_IF_ERROR(arbiter.sharing.CheckFits(model, terms.unit));
      if (!ticket.CanWait() || timeout <= absl::ZeroDuration()) return status;
      return WithContext(status, absl::StrCat("other threads' leases are still open after ",
                                              absl::FormatDuration(timeout)));
    }
    const absl::Duration retry_at = clock.Now() + std::min(kRetryInterval, timeout - waited);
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

absl::Status FetchBlocking(Arbiter& arbiter, Model& model, const LeaseTerms& terms) {
  for (const UnitRecord::Member& member : terms.unit->members) {
    StorageRecord& storage = *member.storage;
    const bool writes = Writes(terms, member);
    if (!storage.device.exists()) TG_RETURN_IF_ERROR(GiveMemoryBlocking(arbiter, model, storage));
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
