#include "tidegate/bench/peers/trial.h"

#include <algorithm>
#include <barrier>
#include <chrono>
#include <thread>
#include <vector>

#include "tidegate/bench/peers/must.h"

namespace tidegate::peers {
namespace {

using Kind = Step::Kind;

// A pool may still grow in its second pass over a trace.
constexpr int kWarmUpPasses = 2;
// Enough passes are timed to make about so many allocations.
constexpr size_t kTimedAllocations = 50'000;

void AddDifference(const CallCounts& after, const CallCounts& before, CallCounts& sum) {
  for (size_t i = 0; i < sum.size(); ++i) sum[i] += after[i] - before[i];
}

}  // namespace

Trial::Trial(const Libraries& libraries, const Work& work, std::optional<size_t> budget)
    : libraries_(libraries),
      work_(work),
      stand_in_(libraries.stand_in()),
      calls_before_(AllCalls()),
      allocator_(libraries.NewAllocator(
          {work.shape.slots, work.shape.streams, work.shape.on_default_stream, budget})) {
  if (stand_in_ != nullptr && work.shape.lag > 0) {
    stand_in_->set_lag(allocator_->NativeStream(work.shape.streams - 1), work.shape.lag);
    now_ = stand_in_->now;
  }
  Run(work.before);
}

Trial::~Trial() {
  if (now_ == nullptr) return;
  // The allocator waits for its streams when it ends, so the one that lags must catch up.
  stand_in_->set_lag(allocator_->NativeStream(work_.shape.streams - 1), 0);
  *now_ += work_.shape.lag;
}

inline void Trial::Tick() {
  if (now_ == nullptr) return;
  now_->store(now_->load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
}

inline bool Trial::Take(const Step& step, void** address) {
  if (step.kind == Kind::kAllocate) {
    Tick();
    void* const data = allocator_->Allocate(step.block);
    if (address != nullptr) *address = data;
    return data != nullptr;
  }
  if (step.kind == Kind::kFree) {
    Tick();
    allocator_->Free(step.block);
  } else if (step.kind == Kind::kOrder) {
    allocator_->Order(step.block.stream, step.other_stream);
  } else if (step.kind == Kind::kShare) {
    allocator_->Share(step.block, step.other_stream);
  } else {
    allocator_->Join(step.block, step.other_stream);
  }
  return true;
}

inline void Trial::MustTake(const Step& step, void** address) {
  if (!Take(step, address)) [[unlikely]]
    Die("the work does not fit in the device's memory");
}

void Trial::Run(const Steps& steps, size_t times) {
  for (size_t i = 0; i < times; ++i) {
    for (const Step& step : steps) MustTake(step);
  }
}

CallCounts Trial::OwnCalls() const {
  return stand_in_ ? stand_in_->calls_of_this_thread() : CallCounts();
}

CallCounts Trial::AllCalls() const {
  return stand_in_ ? stand_in_->calls_of_all_threads() : CallCounts();
}

double Trial::Nanoseconds() {
  const size_t allocations = CountSteps(work_.passes[0], Kind::kAllocate);
  const size_t passes = work_.shape.repeats ? 1 + kTimedAllocations / allocations : 1;
  std::vector<std::chrono::steady_clock::time_point> times;
  times.reserve(2);
  std::barrier together(std::ssize(work_.passes),
                        [&]() noexcept { times.push_back(std::chrono::steady_clock::now()); });
  const auto run = [&](const Steps& steps) {
    libraries_.UseDevice();
    if (work_.shape.repeats) Run(steps, kWarmUpPasses);
    together.arrive_and_wait();
    Run(steps, passes);
    together.arrive_and_wait();
  };
  std::vector<std::jthread> others;
  for (size_t i = 1; i < work_.passes.size(); ++i)
    others.emplace_back(run, std::cref(work_.passes[i]));
  run(work_.passes[0]);
  return std::chrono::duration<double, std::nano>(times[1] - times[0]).count() /
         static_cast<double>(passes * allocations);
}

Usage Trial::Use() {
  Usage usage;
  uintptr_t lowest = UINTPTR_MAX;
  uintptr_t highest = 0;
  for (int pass = 0; pass <= kWarmUpPasses; ++pass) {
    usage = {};
    const CallCounts at_start = AllCalls();
    for (const Step& step : work_.passes[0]) {
      const CallCounts before = OwnCalls();
      void* address = nullptr;
      MustTake(step, &address);
      if (step.kind == Kind::kOrder) AddDifference(OwnCalls(), before, usage.calls_for_edges);
      if (step.kind != Kind::kAllocate) continue;
      lowest = std::min(lowest, reinterpret_cast<uintptr_t>(address));
      highest = std::max(highest, reinterpret_cast<uintptr_t>(address) + step.block.size);
    }
    AddDifference(AllCalls(), at_start, usage.calls);
  }
  for (size_t i = 0; i < usage.calls.size(); ++i) usage.calls[i] -= usage.calls_for_edges[i];
  usage.peak_reserved = allocator_->PeakReserved().value_or(highest - lowest);
  return usage;
}

std::optional<CallCounts> Trial::RunOnce() {
  for (const Step& step : work_.passes[0]) {
    if (!Take(step)) return std::nullopt;
  }
  CallCounts calls{};
  AddDifference(AllCalls(), calls_before_, calls);
  return calls;
}

}  // namespace tidegate::peers
