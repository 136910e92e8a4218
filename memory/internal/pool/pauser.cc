#include "tidegate/memory/internal/pool/pauser.h"

#include <algorithm>
#include <string>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "tidegate/base/internal/blocking.h"
#include "tidegate/base/internal/leak.h"
#include "tidegate/base/status.h"
#include "tidegate/memory/internal/pool/mapper.h"

namespace tidegate::internal {
namespace {

// The contents are saved in chunks of this many granules.
constexpr uint64_t kGranulesInAChunk = 32;

// Returns the runs of neighbouring blocks that are `wanted`.
Ranges RunsOf(const std::vector<BlockUse>& blocks,
              absl::FunctionRef<bool(const BlockUse&)> wanted) {
  Ranges runs;
  for (const BlockUse& block : blocks) {
    if (!wanted(block)) continue;
    if (!runs.empty() && runs.back().data() + runs.back().size() == block.address) {
      runs.back() = {runs.back().data(), runs.back().size() + block.size.count()};
    } else {
      runs.emplace_back(block.address, block.size.count());
    }
  }
  return runs;
}

Ranges RunsOf(const std::vector<BlockUse>& blocks) {
  return RunsOf(blocks, [](const BlockUse&) { return true; });
}

}  // namespace

Pauser::~Pauser() {
  if (saved_ == nullptr) return;
  if (!locked_.process().valid()) {
    Leak(std::move(saved_));
  } else if (!sync_.IsComplete(copies_)) {
    sync_.ReleaseWhenComplete(copies_, [saved = std::move(saved_)] {}).IgnoreError();
  }
}

bool Pauser::Turn::Take(Clock& clock, absl::Duration timeout) {
  Backoff backoff(clock, given_, timeout);
  while (!TryTake()) {
    if (!backoff.Pause(/*will_be_notified=*/true)) return false;
  }
  return true;
}

void Pauser::Turn::Give() {
  taken_.store(false, std::memory_order_release);
  given_.Notify();
}

absl::StatusOr<absl::Duration> Pauser::TakeTurn(const char* verb, absl::Duration timeout) {
  TG_RETURN_IF_ERROR(locked_.process().Check());
  if (CallbackScope::active()) {
    return absl::FailedPreconditionError(
        absl::StrCat("a callback or evictor may not ", verb, " a pool, since that waits"));
  }
  if (turn_.TryTake()) return timeout;
  Clock& clock = *sync_.options().clock;
  const absl::Duration start = clock.Now();
  if (turn_.Take(clock, timeout))
    return std::max(timeout - (clock.Now() - start), absl::ZeroDuration());
  return absl::DeadlineExceededError(
      absl::StrCat("cannot ", verb, " the pool within ", absl::FormatDuration(timeout),
                   ": another thread is pausing, resuming or trimming it"));
}

absl::Status Pauser::Pause(const PauseOptions& options) {
  TG_ASSIGN_OR_RETURN(const absl::Duration timeout, TakeTurn("pause", options.timeout));
  const absl::Cleanup give = [this] { turn_.Give(); };
  turn_.AssertHeld();
  if (still_mapped_) return UnmapAll();

  pausing_ = true;
  const absl::Cleanup done = [this] { pausing_ = false; };
  TG_RETURN_IF_ERROR(mapper_.Freeze());
  absl::Status status = AwaitWork(options.uses, timeout);
  if (status.ok() && options.keep) status = Save();
  if (!status.ok()) {
    // If this fails too, copies may still be reading the memory, so the pool stays frozen.
    Thaw().IgnoreError();
    return WithContext(status, "cannot pause the pool");
  }
  still_mapped_ = RunsOf(locked_.Uses());
  if (!options.keep) saved_ = nullptr;
  saved_size_ = saved_ != nullptr ? saved_->size() : Bytes();
  return UnmapAll();
}

absl::Status Pauser::AwaitWork(const Fence& uses, absl::Duration timeout) {
  Fence work;
  {
    const SpinLockHolder lock(work_lock_);
    work = work_;
  }
  std::vector<Stream> users;
  for (const BlockUse& block : locked_.Uses()) {
    work.Add(block.fence);
    for (const Stream& user : block.users) {
      if (std::ranges::find(users, user) == users.end()) users.push_back(user);
    }
  }
  for (const Stream& user : users) work.Add(sync_.Mark(user));
  for (const Point point : uses) {
    if (sync_.StateOf(point) == PointState::kNeverIssued) return sync_.Query(point).status();
  }
  work.Add(uses);
  work.Add(copies_);
  return sync_.HostWait(work, timeout);
}

absl::Status Pauser::Save() {
  const std::vector<BlockUse> blocks = locked_.Uses();
  const Ranges held = HeldRanges(blocks);
  saved_ = nullptr;
  if (held.empty()) return absl::OkStatus();
  AnnounceCopies(blocks);
  saved_ = std::make_unique<SavedContents>(sync_.backend(),
                                           kGranulesInAChunk * mapper_.backing().traits().granule);
  return RunCopies([&, &saved = *saved_](StreamHandle on) { return saved.Save(held, on); });
}

absl::Status Pauser::RunCopies(absl::FunctionRef<absl::Status(StreamHandle)> submit) {
  TG_ASSIGN_OR_RETURN(const Stream stream,
                      sync_.NewStream("pause", mapper_.backing().traits().device.value_or(0)));
  absl::Status status = submit(stream.handle());
  copies_ = sync_.Mark(stream);
  // The copies wait for nothing else, so they need no timeout.
  status.Update(sync_.HostWait(copies_));
  status.Update(sync_.Retire(stream));
  return status;
}

absl::Status Pauser::UnmapAll() {
  TG_RETURN_IF_ERROR(sync_.HostWait(copies_));
  for (Ranges& runs = *still_mapped_; !runs.empty(); runs.pop_back()) {
    TG_RETURN_IF_ERROR(WithContext(mapper_.UnmapFrozen(runs.back()),
                                   "the pool is paused, but still has some of its memory"));
  }
  return absl::OkStatus();
}

absl::Status Pauser::Resume(absl::Duration timeout) {
  TG_ASSIGN_OR_RETURN(timeout, TakeTurn("resume", timeout));
  const absl::Cleanup give = [this] { turn_.Give(); };
  turn_.AssertHeld();
  if (!still_mapped_) return mapper_.frozen() ? Thaw() : absl::OkStatus();
  TG_RETURN_IF_ERROR(UnmapAll());

  needed_ = Bytes();
  device_full_ = false;
  const auto attempt = [this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(turn_) { return TryToMap(); };
  const auto describe = [this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(turn_) {
    return absl::StrCat(
        "cannot resume ", needed_ > Bytes() ? absl::StrCat(needed_) : std::string("a pool"), " in ",
        mapper_.backing().traits().name, device_full_ ? ", which has no room for it" : "");
  };
  absl::Status status = budget_.Serve({attempt, describe, &mapper_, timeout});
  if (status.ok() && saved_ != nullptr) {
    const Ranges held = HeldRanges(locked_.Uses());
    status = RunCopies([&, &saved = *saved_](StreamHandle on) { return saved.Restore(held, on); });
  }
  if (status.ok()) return Thaw();
  UnmapAll().IgnoreError();  // The next call tries again.
  return status;
}

absl::StatusOr<std::optional<Shortfall>> Pauser::TryToMap() {
  TG_ASSIGN_OR_RETURN(const Bytes pending, mapper_.ShedFrozen());
  const Ranges runs = RunsOf(locked_.Uses());
  needed_ = Bytes();
  for (const std::span<std::byte> run : runs) needed_ += Bytes(run.size());
  device_full_ = false;
  if (Excess(needed_, pending) > budget_.limit()) {
    // Evicting could not help, so nothing is evicted.
    return absl::ResourceExhaustedError(budget_.Explain(
        absl::StrCat("cannot resume ", needed_, " in ", mapper_.backing().traits().name)));
  }
  if (!budget_.TryCharge(needed_)) {
    const Bytes lacking = Excess(needed_, budget_.headroom());
    return Shortfall{lacking, Excess(lacking, pending)};
  }
  const Backing::Traits& traits = mapper_.backing().traits();
  const Ranges large =
      traits.has_extents
          ? locked_.MarkForExtents(Extents::LeastBlock(traits.granule, traits.capacity))
          : Ranges();
  Bytes left = needed_;
  for (const std::span<std::byte> run : runs) {
    if (absl::Status mapped = mapper_.MapFrozen(run, large); !mapped.ok()) {
      budget_.Credit(left);
      if (!absl::IsResourceExhausted(mapped)) return mapped;
      // The device does not say how much it lacks. All that is left to map is sure to be enough.
      device_full_ = true;
      TG_RETURN_IF_ERROR(UnmapAll());
      return Shortfall{left, Excess(left, pending)};
    }
    still_mapped_->push_back(run);
    left -= Bytes(run.size());
  }
  return std::nullopt;
}

absl::Status Pauser::Thaw() {
  TG_RETURN_IF_ERROR(sync_.HostWait(copies_));
  if (still_mapped_ || saved_ != nullptr) AnnounceOwners(/*remapped=*/still_mapped_.has_value());
  still_mapped_.reset();
  saved_ = nullptr;
  saved_size_ = Bytes();
  mapper_.Thaw();
  return absl::OkStatus();
}

void Pauser::Trim() {
  if (!turn_.TryTake()) return;
  const absl::Cleanup give = [this] { turn_.Give(); };
  turn_.AssertHeld();
  if (!still_mapped_ || saved_ == nullptr || !sync_.IsComplete(copies_)) return;
  saved_->KeepOnly(HeldRanges(locked_.Uses()));
  saved_size_ = saved_->size();
}

void Pauser::NoteWork(const Fence& work) {
  const SpinLockHolder lock(work_lock_);
  const size_t before = work_.size();
  work_.Add(work);
  if (work_.size() > before) work_.RemoveIf([this](Point p) { return sync_.IsComplete(p); });
}

bool Pauser::IsHeld(const BlockUse& block) const {
  const auto in_graph = [this](Point p) { return sync_.StateOf(p) == PointState::kInGraph; };
  return block.live || std::ranges::any_of(block.fence, in_graph);
}

Ranges Pauser::HeldRanges(const std::vector<BlockUse>& blocks) const {
  return RunsOf(blocks, [this](const BlockUse& block) { return IsHeld(block); });
}

void Pauser::AnnounceCopies(const std::vector<BlockUse>& blocks) const {
  if (!locked_.annotating()) return;
  for (const BlockUse& block : blocks) {
    if (!IsHeld(block)) continue;
    sync_.backend().Annotate({Annotation::What::kAllocate, block.address, block.size, std::nullopt,
                              block.label, std::source_location::current()});
  }
}

void Pauser::AnnounceOwners(bool remapped) const {
  if (!locked_.annotating()) return;
  const std::source_location here = std::source_location::current();
  for (const BlockUse& block : locked_.Uses()) {
    if (block.live && !remapped) continue;
    sync_.backend().Annotate({block.live ? Annotation::What::kAllocate : Annotation::What::kFree,
                              block.address, block.size, std::nullopt, block.label, here});
    if (!block.live) continue;
    sync_.backend().Notify({Notice::What::kAllocated, std::nullopt, block.label, here,
                            mapper_.backing().traits().device, block.address, block.size});
  }
}

}  // namespace tidegate::internal
