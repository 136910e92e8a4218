#include "tidegate/bench/peers/arena.h"

#include <dlfcn.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <barrier>
#include <chrono>
#include <csignal>
#include <cstdint>
#include <memory>
#include <thread>
#include <type_traits>
#include <utility>

#include "absl/strings/str_cat.h"
#include "tidegate/bench/peers/must.h"
#include "tidegate/bench/peers/our_pool.h"
#include "tidegate/device/cuda/cuda_backend.h"

namespace tidegate::peers {
namespace {

using Kind = Step::Kind;

// A pool may still grow in its second pass over a trace.
constexpr int kWarmUpPasses = 2;
// Enough passes are timed to make about so many allocations.
constexpr size_t kTimedAllocations = 50'000;

template <typename Function>
std::invoke_result_t<Function> InNewProcess(std::string_view who, Function function) {
  using Result = std::invoke_result_t<Function>;
  static_assert(std::is_trivially_copyable_v<Result>);
  void* const shared =
      mmap(nullptr, sizeof(Result), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  const pid_t child = shared == MAP_FAILED ? -1 : fork();
  if (child < 0) Must(absl::ErrnoToStatus(errno, "cannot start a process"));
  if (child == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    // glibc leaves out a mutex's atomic instructions until the process has started a thread.
    std::thread([] {}).join();
    std::construct_at(static_cast<Result*>(shared), function());
    std::_Exit(0);
  }
  int status = 0;
  if (waitpid(child, &status, 0) != child || status != 0) {
    Die(absl::StrCat("the process for ", who, " failed",
                     WIFSIGNALED(status) ? absl::StrCat(" with signal ", WTERMSIG(status)) : ""));
  }
  const Result result = *static_cast<Result*>(shared);
  munmap(shared, sizeof(Result));
  return result;
}

template <typename Function>
Function* Load(const std::string& library, const char* name) {
  void* const handle = dlopen(library.c_str(), RTLD_NOW);
  void* const function = handle != nullptr ? dlsym(handle, name) : nullptr;
  if (function == nullptr) Die(dlerror());  // NOLINT(concurrency-mt-unsafe): it is per thread.
  return reinterpret_cast<Function*>(function);
}

std::optional<std::string> FindGpu() {
  const auto name = InNewProcess("finding a GPU", [] {
    std::array<char, 256> found{};
    if (const auto backend = OpenCudaBackend(); backend.ok())
      Must((*backend)->DescribeDevice(0)).description.copy(found.data(), found.size() - 1);
    return found;
  });
  return name[0] != '\0' ? std::optional<std::string>(name.data()) : std::nullopt;
}

void AddDifference(const CallCounts& after, const CallCounts& before, CallCounts& sum) {
  for (size_t i = 0; i < sum.size(); ++i) sum[i] += after[i] - before[i];
}

}  // namespace

// A contestant that is ready for its work. REQUIRES: a new process.
class Arena::Trial {
 public:
  Trial(const Arena& arena, const Entrant& entrant, const Work& work,
        std::optional<size_t> budget = std::nullopt) {
    std::string driver = CudaOptions().library;
    if (!arena.gpu_.has_value()) {
      // It has the CUDA runtime's soname, so a shim that is loaded later takes it for that.
      driver = arena.libraries_ + "/stand-in.so";
      stand_in_ = Load<decltype(GetStandInControl)>(driver, "GetStandInControl")();
    }
    // Defaults, whatever the caller's environment says.
    // NOLINTBEGIN(concurrency-mt-unsafe): there is no other thread yet.
    for (const char* name :
         {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_NO_CUDA_MEMORY_CACHING"}) {
      unsetenv(name);
    }
    if (!entrant.pytorch_settings.empty())
      setenv("PYTORCH_CUDA_ALLOC_CONF", std::string(entrant.pytorch_settings).c_str(), 1);
    // NOLINTEND(concurrency-mt-unsafe)

    const Setup setup = {work.slots, work.streams, budget, driver.c_str()};
    contestant_ = entrant.shim.empty() ? NewOurPool(setup).release()
                                       : Load<decltype(NewContestant)>(
                                             absl::StrCat(arena.libraries_, "/", entrant.shim),
                                             "NewContestant")(setup);
    if (stand_in_ != nullptr && work.lag > 0) {
      stand_in_->set_lag(contestant_->NativeStream(work.streams - 1), work.lag);
      now_ = stand_in_->now;
    }
    Run(work.before);
  }

  // False if the step is an allocation that does not fit.
  bool Take(const Step& step, void** address = nullptr) {
    if (step.kind == Kind::kAllocate) {
      Tick();
      void* const data = contestant_->Allocate(step.block);
      if (address != nullptr) *address = data;
      return data != nullptr;
    }
    if (step.kind == Kind::kFree) {
      Tick();
      contestant_->Free(step.block);
    } else if (step.kind == Kind::kShare) {
      contestant_->Share(step.block, step.other_stream);
    } else {
      contestant_->Join(step.block, step.other_stream);
    }
    return true;
  }

  void MustTake(const Step& step, void** address = nullptr) {
    if (!Take(step, address)) [[unlikely]]
      Die("the work does not fit in the device's memory");
  }

  void Run(const Steps& steps, size_t times = 1) {
    for (size_t i = 0; i < times; ++i) {
      for (const Step& step : steps) MustTake(step);
    }
  }

  Contestant& contestant() { return *contestant_; }
  CallCounts OwnCalls() const {
    return stand_in_ ? stand_in_->calls_of_this_thread() : CallCounts();
  }
  CallCounts AllCalls() const {
    return stand_in_ ? stand_in_->calls_of_all_threads() : CallCounts();
  }

 private:
  void Tick() {
    if (now_ == nullptr) return;
    now_->store(now_->load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
  }

  // Left to the end of the process, as its blocks are.
  Contestant* contestant_ = nullptr;
  const StandInControl* stand_in_ = nullptr;
  // Null unless a stream lags.
  std::atomic<uint64_t>* now_ = nullptr;
};

Arena::Arena(std::string libraries, bool stand_in)
    : libraries_(std::move(libraries)), gpu_(stand_in ? std::nullopt : FindGpu()) {}

std::vector<Entrant> Arena::Entrants() const {
  if (!gpu_.has_value()) return {kOurs, kPyTorch, kRmm};
  return {kOurs,
          kPyTorch,
          kRmm,
          {"PyTorch expandable", kPyTorch.shim, "expandable_segments:True"},
          {.name = "cudaMallocAsync", .shim = "malloc_async.so", .takes_budget = false}};
}

double Arena::Nanoseconds(const Entrant& entrant, const Work& work) const {
  return InNewProcess(entrant.name, [&] {
    Trial trial(*this, entrant, work);
    const size_t allocations = CountSteps(work.passes[0], Kind::kAllocate);
    const size_t passes = work.repeats ? 1 + kTimedAllocations / allocations : 1;
    std::vector<std::chrono::steady_clock::time_point> times;
    times.reserve(2);
    std::barrier together(std::ssize(work.passes),
                          [&]() noexcept { times.push_back(std::chrono::steady_clock::now()); });
    const auto run = [&](const Steps& steps) {
      if (work.repeats) trial.Run(steps, kWarmUpPasses);
      together.arrive_and_wait();
      trial.Run(steps, passes);
      together.arrive_and_wait();
    };
    std::vector<std::jthread> others;
    for (size_t i = 1; i < work.passes.size(); ++i)
      others.emplace_back(run, std::cref(work.passes[i]));
    run(work.passes[0]);
    return std::chrono::duration<double, std::nano>(times[1] - times[0]).count() /
           static_cast<double>(passes * allocations);
  });
}

Usage Arena::Use(const Entrant& entrant, const Work& work) const {
  return InNewProcess(entrant.name, [&] {
    Trial trial(*this, entrant, work);
    Usage usage;
    uintptr_t lowest = UINTPTR_MAX;
    uintptr_t highest = 0;
    for (int pass = 0; pass <= kWarmUpPasses; ++pass) {
      usage = {};
      const CallCounts at_start = trial.AllCalls();
      for (const Step& step : work.passes[0]) {
        const CallCounts before = trial.OwnCalls();
        void* address = nullptr;
        trial.MustTake(step, &address);
        if (step.kind == Kind::kShare)
          AddDifference(trial.OwnCalls(), before, usage.calls_for_edges);
        if (step.kind != Kind::kAllocate) continue;
        lowest = std::min(lowest, reinterpret_cast<uintptr_t>(address));
        highest = std::max(highest, reinterpret_cast<uintptr_t>(address) + step.block.size);
      }
      AddDifference(trial.AllCalls(), at_start, usage.calls);
    }
    for (size_t i = 0; i < usage.calls.size(); ++i) usage.calls[i] -= usage.calls_for_edges[i];
    usage.peak_reserved = trial.contestant().PeakReserved().value_or(highest - lowest);
    return usage;
  });
}

std::optional<CallCounts> Arena::RunWithin(const Entrant& entrant, const Work& work,
                                           size_t budget) const {
  return InNewProcess(entrant.name, [&]() -> std::optional<CallCounts> {
    Trial trial(*this, entrant, work, budget);
    for (const Step& step : work.passes[0]) {
      if (!trial.Take(step)) return std::nullopt;
    }
    return trial.AllCalls();
  });
}

}  // namespace tidegate::peers
