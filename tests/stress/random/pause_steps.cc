// The steps that pause pools and resume them.
//
// A pool stays paused until a step needs its memory. The simulator poisons what it unmaps, so
// contents that were not restored, or were saved too early, show as a wrong byte.

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "tidegate/base/status.h"
#include "tidegate/tests/stress/random/interpreter.h"

namespace tidegate::test {

bool Interpreter::MayRunWhilePaused(Step::Kind kind) {
  using enum Step::Kind;
  constexpr std::array kKinds = {kDrop, kRawFree, kDropGraph, kMark,     kWait, kAwait,
                                 kPoll, kRetire,  kTrim,      kSetLimit, kPause};
  return std::ranges::count(kKinds, kind) > 0;
}

absl::Status Interpreter::ResumeAll() {
  for (std::optional<Pool>& pool : pools_) {
    if (pool && pool->paused()) TG_RETURN_IF_ERROR(pool->Resume());
  }
  return absl::OkStatus();
}

void Interpreter::ForgetContents(int device) {
  for (const Item& item : items_) {
    if (!item.blob.empty() && item.allocated_on.device() == device)
      std::ranges::fill(*item.model, kUnknown);
  }
  for (std::optional<Raw>& raw : raws_) {
    if (raw && raw->allocated_on.device() == device) std::ranges::fill(raw->model, kUnknown);
  }
  for (Graph& graph : graphs_) {
    if (!graph.pool || graph.pool->device() != device) continue;
    // A launch writes all else before it reads it.
    for (Graph::Access& access : graph.work) {
      if (access.is_input) std::ranges::fill(access.model, kUnknown);
    }
  }
}

// The work is left in flight, so that a resume must wait for it to get the room back.
absl::Status Interpreter::UseTheRoom(const Stream& stream, Bytes size) {
  std::optional<Pool>& rival = pools_.back();
  if (!rival) {
    TG_ASSIGN_OR_RETURN(rival, Pool::Create(sync_, budget_, stream.device()));
  }
  if (rival->device() != stream.device()) return absl::OkStatus();
  TG_ASSIGN_OR_RETURN(const Allocation block, rival->Allocate(size, stream));
  Contents model(size.count());
  absl::Status status = SubmitWrite(stream, block.data(), model);
  if (status.ok()) status = SubmitRead(stream, block.data(), model);
  status.Update(rival->Free(block));
  return status;
}

absl::Status Interpreter::Pause(const Step& step) {
  TG_ASSIGN_OR_RETURN(const Stream stream, StreamOf(step));
  TG_ASSIGN_OR_RETURN(Pool pool, PoolOf(stream));
  views_ = {};
  // The pool is told only of the launches that it cannot know of.
  PauseOptions options = {.keep = step.variant % 4 != 0};
  for (const Graph& graph : graphs_) {
    if (graph.private_pool != nullptr) options.uses.Add(*graph.last_launch);
  }
  const bool was_paused = pool.paused();
  const absl::Status status = pool.Pause(options);
  if (absl::IsUnimplemented(status) && (!program_.sim.can_map || faulted()))
    return absl::OkStatus();
  if (!options.keep && pool.paused() && (!was_paused || faulted())) ForgetContents(pool.device());
  TG_RETURN_IF_ERROR(status);

  ++outcome_.pauses;
  if (const Bytes held = pool.stats().reserved; held > 0_B)
    Violate(absl::StrCat("a paused pool holds ", held));
  if (!absl::IsFailedPrecondition(pool.Allocate(1_B, stream).status()))
    Violate("a paused pool did not refuse a request");
  return step.variant % 3 == 0 ? UseTheRoom(stream, Bytes(2 * step.size)) : absl::OkStatus();
}

}  // namespace tidegate::test
