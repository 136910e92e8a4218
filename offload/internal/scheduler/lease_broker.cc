#include "tidegate/offload/internal/scheduler/lease_broker.h"

#include <algorithm>
#include <memory>
#include <thread>
#include <utility>

#include "absl/container/inlined_vector.h"
#include "absl/strings/str_cat.h"
#include "tidegate/base/internal/blocking.h"
#include "tidegate/base/internal/quote.h"
#include "tidegate/base/status.h"
#include "tidegate/device/trace/span.h"
#include "tidegate/offload/internal/scheduler/admission.h"
#include "tidegate/offload/internal/scheduler/home_provision.h"
#include "tidegate/offload/internal/scheduler/lease_table.h"

namespace tidegate::internal {
namespace {

using Member = UnitRecord::Member;

// The work on the lease's storages that its own must follow.
Fence EarlierWork(const LeaseTerms& terms) {
  Fence earlier;
  for (const Member& member : terms.unit->members) {
    earlier.Add(member.storage->device.last_write);
    if (Writes(terms, member)) earlier.Add(member.storage->device.reads);
  }
  return earlier;
}

bool NothingToFollow(const LeaseTerms& terms) {
  return std::ranges::all_of(terms.unit->members, [&](const Member& member) {
    const StorageRecord& storage = *member.storage;
    return storage.state == StorageState::kClean && storage.device.last_write.empty() &&
           !Writes(terms, member);
  });
}

bool IsStreamed(const UnitRecord& unit) {
  return !std::ranges::all_of(unit.members,
                              [](const Member& member) { return member.storage->resident; });
}

absl::Status CheckCapturable(const UnitRecord& unit) {
  // Aliases are kept coherent when a lease opens, and a graph's launches take no lease.
  for (const Member& member : unit.members) {
    if (member.storage->aliases.empty()) continue;
    return absl::FailedPreconditionError(absl::StrCat(
        "a graph cannot use ", Quote(member.storage->name), ", since it is a part or has parts"));
  }
  if (std::ranges::all_of(unit.members,
                          [](const Member& member) { return member.storage->holds > 0; }))
    return absl::OkStatus();
  return absl::FailedPreconditionError(
      absl::StrCat("unit ", Quote(unit.name),
                   " can move, and a graph would keep its addresses. Call Hold() for it first."));
}

}  // namespace

LeaseBroker::LeaseBroker(Arbiter& arbiter, Model& model, DeviceInfo device, absl::Duration timeout)
    : arbiter_(arbiter),
      model_(&model),
      sync_(model.transfers.sync()),
      wddm_(model.transfers.wddm()),
      device_(std::move(device)),
      device_index_(model.transfers.load_stream().device()),
      timeout_(timeout),
      annotating_(sync_.backend().wants_annotations()) {}

absl::Status LeaseBroker::Open(UnitId unit, LeaseTerms& terms) {
  TG_RETURN_IF_ERROR(CheckStream(terms.stream));
  const bool capturing = terms.stream && sync_.IsCapturing(*terms.stream);
  terms.opener = std::this_thread::get_id();

  const MutexLock lock(arbiter_.mu);
  if (model_->residency.should_compact() && !capturing) Compact();
  TG_ASSIGN_OR_RETURN(terms.unit, model_->table.Find(unit));
  TG_RETURN_IF_ERROR(Prepare(terms, capturing));
  // From here on the mutex may be released, and this keeps the unit from being removed.
  ++terms.unit->leases;
  const StallTimer::Wait stall = TimeStall(terms);
  for (const Member& member : terms.unit->members) {
    if (terms.unit->on_demand && member.storage->is_part() && !capturing)
      CacheFromFile(arbiter_.mu, *member.storage->whole);
  }
  absl::Status status = Admit(terms);
  if (status.ok()) {
    RunAhead();
    status = FollowEarlierWork(terms, capturing);
    if (!status.ok()) Dismiss(terms);
  }
  if (stall) model_->timer.EndWait(terms.stream, stall);
  if (!status.ok()) {
    --terms.unit->leases;
    return status;
  }
  NoteUses(terms, capturing);
  terms.serial = model_->replanner.NoteOpen(*terms.unit);
  return absl::OkStatus();
}

absl::Status LeaseBroker::CheckStream(const std::optional<Stream>& stream) const {
  if (!stream) {
    if (device_.host_accessible) return absl::OkStatus();
    return absl::FailedPreconditionError(absl::StrCat("the processor cannot reach the memory of ",
                                                      device_.name, ". Name a stream."));
  }
  TG_RETURN_IF_ERROR(sync_.Check(*stream));
  if (stream->device() == device_index_) return absl::OkStatus();
  return sync_.backend().EnablePeerAccess(stream->device(), device_index_);
}

void LeaseBroker::Compact() {
  if (model_->activity.mid_pass() || CallbackScope::active()) return;
  const Bytes size = model_->residency.EvictForCompaction();
  model_->replanner.RestartVerdict();
  TransferEngine* const transfers = &model_->transfers;
  Unlocked(arbiter_.mu, [&] { transfers->Consolidate(size, /*opportunistic=*/false); });
}

absl::Status LeaseBroker::Prepare(const LeaseTerms& terms, bool capturing) {
  if (capturing) TG_RETURN_IF_ERROR(CheckCapturable(*terms.unit));
  TG_RETURN_IF_ERROR(CheckLease(terms));
  TG_RETURN_IF_ERROR(arbiter_.sharing.Refresh(*model_));
  // A pass is measured in steps of the order, and a unit on demand is none.
  if (terms.unit->on_demand && model_->activity.mid_pass() &&
      model_->prefetcher.order().size() > 0) {
    arbiter_.sharing.CountHint(*model_);
  } else {
    arbiter_.sharing.CountLease(*model_);
  }
  terms.unit->last_pass = model_->activity.passes();
  Pin(*model_, terms);
  // For weights that are only read, this leaves the steps that follow nothing to look at.
  for (const Member& member : terms.unit->members) {
    Fence& last_write = member.storage->device.last_write;
    if (!last_write.empty() && sync_.IsComplete(last_write)) last_write.Clear();
  }
  model_->prefetcher.Visit(terms.unit->id);
  return absl::OkStatus();
}

StallTimer::Wait LeaseBroker::TimeStall(const LeaseTerms& terms) {
  StallTimer& timer = model_->timer;
  if (!terms.unit->computes) {
    timer.EndPass();
    return {};
  }
  const AccessOrder& order = model_->prefetcher.order();
  if (std::exchange(timed_repetition_, order.repetition()) != order.repetition() &&
      model_->replanner.order_declared())
    timer.EndPass();
  // Where nothing moves, the stream is spared the events.
  timer.NoteLease(model_->residency.streams() ? terms.stream : std::nullopt, order.pass_length());
  if (!timer.in_pass()) return {};

  Fence transfers;
  for (const Member& member : terms.unit->members) {
    const StorageRecord& storage = *member.storage;
    if (!storage.device.exists() || storage.state == StorageState::kAtHome)
      return timer.BeginWait(terms.stream);
    model_->transfers.AddTransfers(storage, Writes(terms, member), transfers);
  }
  const bool ready = transfers.empty() || sync_.IsComplete(transfers) ||
                     (terms.stream && sync_.IsOrdered(transfers, *terms.stream)) ||
                     sync_.Query(transfers).value_or(false);
  return ready ? StallTimer::Wait() : timer.BeginWait(terms.stream);
}

absl::Status LeaseBroker::Admit(const LeaseTerms& terms) {
  absl::Status status;
  bool must_wait = !arbiter_.queue.MayPass(terms.opener);
  // Nothing is loaded until all have memory, since making room for the last may move the first.
  for (const Member& member : terms.unit->members) {
    if (!must_wait && !member.storage->device.exists())
      must_wait = !model_->residency.GiveMemory(*member.storage, Priority::kLeased).ok();
  }
  for (const Member& member : terms.unit->members) {
    if (must_wait || !status.ok()) break;
    status = model_->residency.Fetch(*member.storage, Priority::kLeased, Writes(terms, member));
    must_wait = absl::IsResourceExhausted(status);
  }
  if (must_wait || !status.ok()) {
    Unpin(*model_, terms);
    if (!must_wait) return status;
    TG_RETURN_IF_ERROR(AdmitInTurn(arbiter_, *model_, terms, timeout_));
  }
  arbiter_.queue.NoteOpen(terms.opener);
  status = model_->transfers.SealLoads();
  if (!status.ok()) Dismiss(terms);
  return status;
}

void LeaseBroker::Dismiss(const LeaseTerms& terms) {
  Unpin(*model_, terms);
  arbiter_.queue.NoteClose(terms.opener);
  if (!arbiter_.queue.empty()) arbiter_.queue_changed.notify_all();
}

absl::Status LeaseBroker::FollowEarlierWork(const LeaseTerms& terms, bool capturing) {
  if (wddm_.active() && terms.stream && !capturing && IsStreamed(*terms.unit)) {
    TG_RETURN_IF_ERROR(Unlocked(
        arbiter_.mu, [this, last = model_->last_work] { return wddm_.AwaitCompute(last); }));
  }
  if (!capturing && NothingToFollow(terms)) return absl::OkStatus();
  TG_RETURN_IF_ERROR(AwaitOnHost(terms));
  if (!terms.stream) return absl::OkStatus();
  if (!capturing) return sync_.Wait(*terms.stream, EarlierWork(terms));
  // A capture can follow outside work only once that has finished.
  return Unlocked(arbiter_.mu,
                  [&, loads = model_->transfers.load_stream(), earlier = EarlierWork(terms)] {
                    TG_RETURN_IF_ERROR(sync_.HostWait(loads));
                    return sync_.Wait(*terms.stream, earlier);
                  });
}

absl::Status LeaseBroker::AwaitOnHost(const LeaseTerms& terms) {
  // One failure is not final: a prefetch may have failed long ago, for a cause that is gone.
  for (int failures = 0;;) {
    Fence blocking = EarlierWork(terms);
    blocking.RemoveIf([&](Point point) {
      const PointState state = sync_.StateOf(point);
      return terms.stream ? state != PointState::kOnHost : state == PointState::kComplete;
    });
    absl::InlinedVector<std::pair<StorageRecord*, std::shared_ptr<const Transfer>>, 4> loads;
    bool missing = false;
    for (const Member& member : terms.unit->members) {
      StorageRecord& storage = *member.storage;
      if (storage.state == StorageState::kLoading)
        loads.emplace_back(&storage, storage.device.load);
      missing = missing || storage.state == StorageState::kAtHome;
      if (!Writes(terms, member)) TG_RETURN_IF_ERROR(storage.CheckReadable());
    }
    if (missing) {
      TG_RETURN_IF_ERROR(StartLoads(arbiter_, *model_, terms));
      TG_RETURN_IF_ERROR(model_->transfers.SealLoads());
      continue;
    }
    if (loads.empty() && blocking.empty()) return absl::OkStatus();

    absl::Status failure;
    for (const auto& [storage, load] : loads) {
      if (!sync_.IsComplete(load->done)) {
        std::optional<TraceSpan> span;
        if (annotating_)
          span.emplace(sync_.backend(), std::nullopt, "wait for " + storage->name,
                       storage->device.data);
        Clock& clock = *sync_.options().clock;
        const absl::Duration start = clock.Now();
        TG_RETURN_IF_ERROR(AwaitWhilePrefetching(load->done));
        waited_ += clock.Now() - start;
      }
      model_->transfers.Reap(*storage);
      failure.Update(About(*storage, "load", load->status));
    }
    if (!failure.ok() && ++failures == 2) return failure;
    TG_RETURN_IF_ERROR(AwaitWhilePrefetching(blocking));
    // If the fence is still incomplete it has a graph's point, which completes only when the graph
    // is gone. Another round would find the same fence.
    if (loads.empty() && !sync_.IsComplete(blocking)) return absl::OkStatus();
  }
}

absl::Status LeaseBroker::AwaitWhilePrefetching(const Fence& fence) {
  while (!sync_.IsComplete(fence)) {
    // Write-backs that end meanwhile make room for more loads.
    const absl::Duration timeout =
        model_->residency.awaits_pool() ? absl::Milliseconds(1) : absl::InfiniteDuration();
    absl::Status status = Unlocked(arbiter_.mu, [&] { return sync_.HostWait(fence, timeout); });
    if (!absl::IsDeadlineExceeded(status)) return status;
    RunAhead();
  }
  return absl::OkStatus();
}

void LeaseBroker::NoteUses(const LeaseTerms& terms, bool capturing) {
  // The lease may well close after the capture has ended, so the graph's point is taken now.
  const Point graph = capturing ? sync_.Mark(*terms.stream) : Point();
  for (const Member& member : terms.unit->members) {
    StorageRecord& storage = *member.storage;
    const bool writes = Writes(terms, member);
    Residency::NoteUse(storage);
    if (writes) {
      TransferEngine::NoteWrite(storage);
      if (!storage.aliases.empty()) model_->residency.NoteStale();
      storage.device.written_by_graph = storage.device.written_by_graph || capturing;
    }
    (writes ? storage.device.last_write : storage.device.reads).Add(graph);
    if (annotating_) model_->transfers.Annotate(storage, writes, terms.stream, terms.where);
  }
  Label(Notice::What::kBegin, terms);
}

void LeaseBroker::Close(const LeaseTerms& terms) {
  const MutexLock lock(arbiter_.mu);
  Model& model = *model_;
  const UnitRecord& unit = *terms.unit;
  Label(Notice::What::kEnd, terms);
  if (annotating_) {
    for (const Member& member : unit.members)
      model.transfers.Annotate(*member.storage, Writes(terms, member), terms.stream, terms.where);
  }
  // Where nothing moves, the clock and the pool's figures are read only at the end of the order.
  const bool streams = model.residency.streams();
  const bool ends_order = model.prefetcher.order().between_passes();
  if (streams || ends_order)
    model.timer.Extend(streams && ends_order ? terms.stream : std::nullopt);

  Point done;
  if (terms.stream && IsStreamed(unit)) {
    // The load that takes its memory must wait for this work, and for none that comes later.
    done = sync_.Record(*terms.stream).value_or(Point());
    wddm_.Flush(done).IgnoreError();
  }
  if (terms.stream && done == Point()) done = sync_.Mark(*terms.stream);
  model.last_work = done;
  for (const Member& member : unit.members) {
    DeviceCopy& device = member.storage->device;
    (Writes(terms, member) ? device.last_write : device.reads).Add(done);
  }
  Dismiss(terms);
  --terms.unit->leases;
  model.replanner.NoteClose(terms.serial);

  if (streams || ends_order) arbiter_.sharing.ObserveExternal();
  if (model.activity.PassIsOver(model.prefetcher.order().pass_length()))
    arbiter_.sharing.EndPass(model, /*explicitly=*/false);
  for (const Member& member : unit.members) {
    if (unit.on_demand) model.residency.RankByUse(*member.storage, model.activity.passes());
    model.residency.WriteBehind(*member.storage);
  }
  RunAhead();
}

absl::Status LeaseBroker::Hint(UnitId unit) {
  const MutexLock lock(arbiter_.mu);
  TG_ASSIGN_OR_RETURN(const UnitRecord* const record, model_->table.Find(unit));
  TG_RETURN_IF_ERROR(arbiter_.sharing.Refresh(*model_));
  arbiter_.sharing.CountHint(*model_);
  model_->prefetcher.Hint(unit, record->on_demand);
  if (record->on_demand) {
    // It has room of its own, so it waits for that and displaces no step that was loaded ahead.
    RunAhead();
    return absl::OkStatus();
  }
  absl::Status status;
  for (const Member& member : record->members) {
    if (!status.ok() || arbiter_.queue.starved()) break;
    status = model_->residency.Fetch(*member.storage, Priority::kHinted);
  }
  TG_RETURN_IF_ERROR(model_->transfers.SealLoads());
  return absl::IsResourceExhausted(status) ? absl::OkStatus() : status;
}

void LeaseBroker::EndPass() {
  const MutexLock lock(arbiter_.mu);
  model_->prefetcher.EndPass();
  model_->timer.EndPass();
  model_->replanner.EndPass();
  arbiter_.sharing.EndPass(*model_, /*explicitly=*/true);
  if (!model_->replanner.stale()) RunAhead();
}

void LeaseBroker::RunAhead() {
  if (CallbackScope::active()) return;
  // The second round evicts what the first found in its way without a home. An error here waits for
  // the lease that needs the room, and meets it again.
  for (int round = 0; round < 2; ++round) {
    if (!arbiter_.residency.homeless.empty()) {
      HouseTheHomeless(arbiter_.mu, arbiter_.residency).IgnoreError();
    } else if (round > 0) {
      return;
    }
    if (model_->residency.dormant() || (!arbiter_.queue.empty() && arbiter_.queue.starved()))
      return;
    if (model_->residency.TakeLostPrefetch()) model_->prefetcher.Rewind();
    model_->prefetcher.RunAhead();
  }
}

// A tracer gives the work under a lease the name of its unit.
void LeaseBroker::Label(Notice::What what, const LeaseTerms& terms) const {
  if (!annotating_ || (terms.stream && !sync_.Check(*terms.stream).ok())) return;
  sync_.backend().Notify({what, terms.stream ? std::optional(terms.stream->handle()) : std::nullopt,
                          terms.unit->name});
}

}  // namespace tidegate::internal
