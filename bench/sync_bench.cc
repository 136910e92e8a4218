// The ordering service's fast paths, and the queries that a backlog costs.

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <latch>
#include <memory>
#include <vector>

#include "tidegate/bench/idle_backend.h"
#include "tidegate/bench/support.h"

namespace tidegate::bench {
namespace {

void BM_Mark(benchmark::State& state) {
  const auto runtime = OpenRuntime();
  SyncManager& sync = runtime->sync();
  Stream stream = Must(runtime->NewStream("marked"));
  benchmark::DoNotOptimize(stream);
  const BesideMutex ratio(state);
  for ([[maybe_unused]] auto _ : state) benchmark::DoNotOptimize(sync.Mark(stream));
}
BENCHMARK(BM_Mark);

void BM_WaitElided(benchmark::State& state) {
  std::latch gate(1);
  const auto runtime = OpenRuntime();
  SyncManager& sync = runtime->sync();
  const Stream held = Must(runtime->NewStream("held"));
  const Stream waiting = Must(runtime->NewStream("waiting"));
  Must(runtime->backend().RunOnHost(held.handle(), [&gate] { gate.wait(); }));
  const Point pending = Must(sync.Record(held));
  Must(sync.Wait(waiting, pending));
  {
    const BesideMutex ratio(state);
    for ([[maybe_unused]] auto _ : state) Must(sync.Wait(waiting, pending));
  }
  if (sync.stats().waits_issued != 1 || Must(sync.Query(pending))) {
    state.SkipWithError("the waits were not skipped for a pending point");
  }
  gate.count_down();
}
BENCHMARK(BM_WaitElided);

// In processor time over all threads, from the first mark until the last release has run.
void BM_DeferredRelease(benchmark::State& state) {
  constexpr uint64_t kReleases = 1'000'000;
  const auto runtime = OpenRuntime();
  SyncManager& sync = runtime->sync();
  const Stream stream = Must(runtime->NewStream("releasing"));
  struct alignas(64) Tally {
    uint64_t sum = 0;  // The poller's alone.
    std::atomic<bool> done = false;
  } tally;

  const BesideMutex ratio(state, kReleases, CLOCK_PROCESS_CPUTIME_ID);
  for ([[maybe_unused]] auto _ : state) {
    tally.sum = 0;
    tally.done = false;
    for (uint64_t i = 1; i <= kReleases; ++i) {
      Must(sync.ReleaseWhenComplete(sync.Mark(stream), [&tally, i] {
        tally.sum += i;
        if (tally.sum < kReleases * (kReleases + 1) / 2) return;
        tally.done = true;
        tally.done.notify_one();
      }));
    }
    tally.done.wait(false);
  }
  Must(sync.Shutdown(absl::InfiniteDuration()));
}
BENCHMARK(BM_DeferredRelease)->MeasureProcessCPUTime()->Unit(benchmark::kMillisecond);

// The most queries in one poll, over prefixes of many lengths.
void BM_BacklogQueries(benchmark::State& state) {
  constexpr uint64_t kEvents = 100'000;
  uint64_t most = 0;
  for ([[maybe_unused]] auto _ : state) {
    for (const uint64_t finished : {0, 1, 2, 777, 33'333, 50'000, 65'536, 99'999, 100'000}) {
      const auto backend = std::make_shared<IdleBackend>();
      backend->FinishThrough(0);
      const auto sync = SyncManager::Create(backend, {.polling = Polling::kManual});
      const Stream stream = Must(sync->NewStream("behind"));
      uint64_t released = 0;
      for (uint64_t i = 0; i < kEvents; ++i) {
        Must(sync->ReleaseWhenComplete(Must(sync->Record(stream)), [&released] { ++released; }));
      }
      backend->FinishThrough(finished);
      const uint64_t before = sync->stats().queries;
      sync->Poll();
      most = std::max(most, sync->stats().queries - before);
      if (released != finished) state.SkipWithError("the poll did not find the finished prefix");
      backend->FinishThrough(IdleBackend::kAll);
      sync->Close();
    }
  }
  state.counters["queries"] = static_cast<double>(most);
}
BENCHMARK(BM_BacklogQueries)->Iterations(1)->Unit(benchmark::kMillisecond);

}  // namespace
}  // namespace tidegate::bench
