#include "tidegate/tests/stress/random/interpreter.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "tidegate/base/status.h"
#include "tidegate/device/check/checker.h"

namespace tidegate::test {
namespace {

using Call = ForwardingBackend::Call;

// Far more than the simulator ever puts an event off.
constexpr int kMostRounds = 1000;

// Whether the library may go on without telling the caller that this call failed.
bool HasFallback(Call call, const absl::Status& failure) {
  switch (call) {
    // Marks and polls return no status. They try again later, or fail the stream.
    case Call::kCreateEvent:
    case Call::kRecordEvent:
    case Call::kQueryEvent:
    // Pageable memory, plain allocations, and pinning although it may not help.
    case Call::kPin:
    case Call::kReserve:
    case Call::kDescribeDevice:
    // Destructors have nobody to tell.
    case Call::kDestroyStream:
    case Call::kDestroyEvent:
    case Call::kFree:
    case Call::kUnmap:
    case Call::kUnreserve:
    case Call::kUnpin:
      return true;
    // The pool makes room and asks again.
    case Call::kAllocate:
    case Call::kMap:
      return absl::IsResourceExhausted(failure);
    default:
      return false;
  }
}

}  // namespace

Interpreter::Interpreter(const Program& program, const Conditions& conditions)
    : program_(program),
      conditions_(conditions),
      dice_(~program.sim.seed),
      sim_(SimBackend::Open(program.sim).value()),
      backend_(sim_),
      budget_(program.sim.has_extents ? Bytes::Unlimited() : program.budget, *this) {
  sim_->FailCall(conditions.failing_call, conditions.failure);
  if (conditions.check) {
    backend_ = Checker::Create(backend_, {.on_race = [this](const Race& race) {
                                 Violate(race.message);
                                 sim_->Drain();  // The memory may be about to be unmapped, and a
                                                 // crash would lose the report.
                               }});
  }
  if (conditions.wrap) backend_ = conditions.wrap(backend_);
  const auto warn = [this](std::string_view message) {
    if (!faulted()) Violate(absl::StrCat("a warning: ", message));
  };
  sync_ = SyncManager::Create(backend_, {.polling = Polling::kManual, .clock = this, .warn = warn});
  if (program.evicts) budget_.AddEvictor([this](Bytes /*wanted*/) { return Evict(); });
}

Outcome Interpreter::Run() && {
  for (; step_index_ < program_.steps.size() && outcome_.violation.empty(); ++step_index_) {
    Judge([this] { return Take(program_.steps[step_index_]); });
    if (step_index_ % 8 == 7) CheckPools();
  }
  DropEverything();
  CheckPools();
  if (!program_.ends_abruptly) Judge([this] { return CheckProgress(); });
  ShutDown();
  // Work that nobody waited for must still find its memory as it was left.
  sim_->Drain();
  CheckNothingLeaked();
  outcome_.backend_calls = sim_->calls();
  outcome_.failed_call = sim_->failed_call();
  return std::move(outcome_);
}

absl::Status Interpreter::Take(const Step& step) {
#define TG_METHOD(name, weight) &Interpreter::name,
  static constexpr std::array kMethods = {TG_STEP_KINDS(TG_METHOD)};
#undef TG_METHOD
  if (!MayRunWhilePaused(step.kind)) TG_RETURN_IF_ERROR(ResumeAll());
  return (this->*kMethods[static_cast<size_t>(step.kind)])(step);
}

void Interpreter::WaitFor(std::condition_variable& /*signal*/, std::unique_lock<std::mutex>& lock,
                          absl::Duration duration) {
  now_ += duration;
  lock.unlock();
  if (!file_io_.empty()) FinishFileIo({}).IgnoreError();
  lock.lock();
  if (++pauses_ < kMostRounds) return;
  Violate("a wait never ends");
  now_ = absl::InfiniteDuration();
}

void Interpreter::Violate(std::string_view what) {
  if (!outcome_.violation.empty()) return;
  outcome_.violation = step_index_ < program_.steps.size()
                           ? absl::StrCat("during step ", step_index_, ": ", what)
                           : absl::StrCat("after the last step: ", what);
}

bool Interpreter::MayHaveFailedAStream() const {
  const std::optional<Call> call = sim_->failed_call();
  // A query that fails, or an eager stream's mark, leaves progress unknown.
  return call && (absl::IsAborted(conditions_.failure) || call == Call::kQueryEvent ||
                  call == Call::kRecordEvent || call == Call::kCreateEvent);
}

void Interpreter::Judge(absl::FunctionRef<absl::Status()> action) {
  const bool faulted_before = faulted();
  pauses_ = 0;
  const absl::Status status = action();
  if (!faulted_before && faulted()) {
    failure_reported_ = !status.ok() && !absl::IsCancelled(status);
    if (!failure_reported_ && !HasFallback(*sim_->failed_call(), conditions_.failure)) {
      Violate("the failure of a backend call was swallowed");
    }
    if (status.code() == conditions_.failure.code()) return;
  }
  if (status.ok() || (absl::IsAborted(status) && MayHaveFailedAStream())) return;
  if (absl::IsCancelled(status) || absl::IsResourceExhausted(status)) {
    ++outcome_.steps_refused;
    return;
  }
  Violate(status.ToString());
}

void Interpreter::CheckPools() {
  Bytes reserved;
  for (const std::optional<Pool>& pool : pools_) {
    if (!pool) continue;
    if (const absl::Status sound = pool->CheckInvariants(); !sound.ok()) Violate(sound.message());
    reserved += pool->stats().reserved;
  }
  if (reserved != budget_.used() || reserved > budget_.limit()) {
    Violate(absl::StrCat("the pools hold ", reserved, ", and the budget counts ", budget_.used(),
                         " of ", budget_.limit()));
  }
}

void Interpreter::DropEverything() {
  views_ = {};
  items_ = {};
  for (size_t slot = 0; slot < raws_.size(); ++slot) {
    Judge([&] { return RawFree({.slot = static_cast<uint8_t>(slot)}); });
  }
  for (size_t slot = 0; slot < graphs_.size(); ++slot) {
    // A wait that fails can be tried again.
    for (int tries = 0; tries < 2; ++tries)
      Judge([&] { return DropGraph({.slot = static_cast<uint8_t>(slot)}); });
  }
  while (!file_io_.empty()) Judge([this] { return FinishFileIo({}); });
}

// Polling alone must run every release, and leave the whole budget free for one request.
absl::Status Interpreter::CheckProgress() {
  const auto eventually = [this](std::string_view what, absl::FunctionRef<bool()> done) {
    for (int round = 0; round < kMostRounds; ++round) {
      if (done() || MayHaveFailedAStream()) return;
      sync_->Poll();
    }
    Violate(absl::StrCat(what, " never happens"));
  };
  eventually("a release", [this] { return owed_ == 0; });
  TG_RETURN_IF_ERROR(budget_.SetLimit(program_.budget));
  const absl::Status resumed = ResumeAll();
  if (!resumed.ok() && !faulted()) Violate(resumed.message());
  TG_RETURN_IF_ERROR(resumed);
  TG_ASSIGN_OR_RETURN(const Stream stream, StreamOf({}));
  TG_ASSIGN_OR_RETURN(Pool pool, PoolOf(stream));
  const absl::StatusOr<Allocation> all = pool.Allocate(program_.budget, stream);
  if (!all.ok() && !faulted()) Violate(all.status().message());
  TG_RETURN_IF_ERROR(all.status());
  TG_RETURN_IF_ERROR(pool.Free(*all));
  absl::Status trimmed;
  eventually("giving all memory back", [&] {
    trimmed.Update(Trim({}));
    return budget_.used() == 0_B && (!arena_ || arena_->stats().reserved == 0_B);
  });
  return trimmed;
}

void Interpreter::ShutDown() {
  for (size_t i = 0; i < lanes_.size(); ++i) {
    // Imported streams are the program's to destroy. A retirement that fails can be tried again.
    for (int tries = 0; tries < 2 && lanes_[i] && lanes_[i]->imported; ++tries) {
      Judge([&] { return Retire({.stream = static_cast<uint8_t>(i)}); });
    }
  }
  Judge([this] {
    pools_ = {};
    arena_.reset();
    const absl::Status status = sync_->Shutdown(absl::InfiniteDuration());
    stream_failed_ = absl::IsAborted(status);
    sync_.reset();
    return status;
  });
}

void Interpreter::CheckNothingLeaked() {
  const std::optional<Call> failed = sim_->failed_call();
  // What a failed stream or device may still be using is leaked on purpose.
  if (stream_failed_ || (failed && absl::IsAborted(conditions_.failure))) return;
  if (owed_ != 0) Violate(absl::StrCat(owed_, " releases never ran"));

  // So is the one thing that the backend refused to take back from a destructor or from Retire().
  SimBackend::Holdings left = sim_->holdings();
  if (failed == Call::kDestroyStream) left.streams -= std::min<uint64_t>(left.streams, 1);
  if (failed == Call::kDestroyEvent) left.events -= std::min<uint64_t>(left.events, 1);
  if (!failure_reported_) {
    if (failed == Call::kUnpin) left.pinned = 0_B;
    if (failed == Call::kFree || failed == Call::kUnmap) left.memory -= budget_.used();
    if (failed == Call::kUnreserve || failed == Call::kUnmap) left.address_space = 0_B;
  }
  if (left == SimBackend::Holdings()) return;
  Violate(absl::StrCat("leaked ", left.streams, " streams, ", left.events, " events, ", left.memory,
                       " of memory, ", left.address_space, " of addresses and ", left.pinned,
                       " pinned"));
}

Outcome Execute(const Program& program, const Conditions& conditions) {
  return Interpreter(program, conditions).Run();
}

std::string Explain(const Program& program, const Conditions& conditions) {
  const Program shrunk = Shrink(program, [&](const Program& candidate) {
    return !Execute(candidate, conditions).violation.empty();
  });
  return absl::StrCat(Execute(shrunk, conditions).violation, "\nshrunk from ", program.steps.size(),
                      " steps to ", shrunk.steps.size(), ":\n", ToString(shrunk));
}

}  // namespace tidegate::test
