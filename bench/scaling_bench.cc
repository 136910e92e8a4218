// How the time of an operation grows with what is pending, live or open beside it.
//
// The counter `growth` is the time at ten times the count over the time at the count.

#include <memory>
#include <vector>

#include "absl/functional/function_ref.h"
#include "tidegate/bench/idle_backend.h"
#include "tidegate/bench/support.h"

namespace tidegate::bench {
namespace {

// A runtime whose backend costs nothing.
struct World {
  World() = default;
  World(const World&) = delete;
  World& operator=(const World&) = delete;
  ~World() {
    for (const Point point : unfinished) Must(sync.Complete(point));
    for (const Allocation& block : live) Must(pool.Free(block));
  }

  std::shared_ptr<IdleBackend> backend = std::make_shared<IdleBackend>();
  std::unique_ptr<Runtime> runtime =
      Must(Runtime::Open(DeviceChoice{backend}, {.sync = {.polling = Polling::kManual}}));
  SyncManager& sync = runtime->sync();
  Pool& pool = runtime->pool();
  Stream main = Must(runtime->NewStream("main"));
  Stream other = Must(runtime->NewStream("other"));
  std::vector<Allocation> live;
  std::vector<Point> unfinished;
};

using Clutter = void (*)(World&, int count);

// Host work that never ends holds them, each on a point of its own. So the streams still run.
void PendingReleases(World& world, int count) {
  const HostTimeline held = Must(world.sync.NewHostTimeline("held"));
  std::vector<Point> points;
  for (int i = 0; i < count; ++i) {
    Must(world.sync.ReleaseWhenComplete(points.emplace_back(Must(world.sync.Issue(held))), [] {}));
    Must(world.pool.Free(Must(world.pool.Allocate(256_B, world.main)), points.back()));
  }
  world.unfinished = std::move(points);
}

// With a free gap after each, so the index is as full as the heap.
void IdleBlocks(World& world, int count) {
  std::vector<Allocation> gaps;
  for (int i = 0; i < count; ++i) {
    world.live.push_back(Must(world.pool.Allocate(1_KiB, world.main)));
    gaps.push_back(Must(world.pool.Allocate(256_B * (1 + (i % 16)), world.main)));
  }
  for (const Allocation& gap : gaps) Must(world.pool.Free(gap));
}

// Each has allocated, and has been waited for.
void IdleStreams(World& world, int count) {
  for (int i = 0; i < count; ++i) {
    const Stream stream = Must(world.runtime->NewStream("idle"));
    Must(world.pool.Free(Must(world.pool.Allocate(256_B, stream))));
    Must(world.sync.Wait(world.main, world.sync.Mark(stream)));
  }
}

// Allocating and freeing on one stream and on two, a release, a real wait and a poll.
void Operate(World& world) {
  Must(world.pool.Free(Must(world.pool.Allocate(4_KiB, world.main))));
  const Allocation shared = Must(world.pool.Allocate(1_MiB, world.main));
  Must(world.pool.Use(shared, world.other));
  Must(world.pool.Free(shared));
  Must(world.sync.ReleaseWhenComplete(world.sync.Mark(world.main), [] {}));
  world.sync.Poll();
}

double SecondsPerRound(Clutter clutter, int count) {
  constexpr int kRounds = 5000;
  World world;
  clutter(world, count);
  std::vector<double> times;
  for (int repeat = 0; repeat < 7; ++repeat) {
    const double start = Seconds(CLOCK_THREAD_CPUTIME_ID);
    for (int round = 0; round < kRounds; ++round) Operate(world);
    times.push_back((Seconds(CLOCK_THREAD_CPUTIME_ID) - start) / kRounds);
  }
  return Median(times);
}

void Compare(benchmark::State& state, absl::FunctionRef<double(int)> seconds_at) {
  const auto count = static_cast<int>(state.range());
  for ([[maybe_unused]] auto _ : state) {
    const double few = seconds_at(count);
    const double many = seconds_at(10 * count);
    state.counters = {{"ns", few * 1e9}, {"ns_at_10x", many * 1e9}, {"growth", many / few}};
  }
}

void BM_Scaling(benchmark::State& state, Clutter clutter) {
  Compare(state, [clutter](int count) { return SecondsPerRound(clutter, count); });
}
BENCHMARK_CAPTURE(BM_Scaling, pending_releases, PendingReleases)
    ->Arg(1000)
    ->Arg(10'000)
    ->Iterations(1);
BENCHMARK_CAPTURE(BM_Scaling, idle_blocks, IdleBlocks)->Arg(1000)->Arg(10'000)->Iterations(1);
BENCHMARK_CAPTURE(BM_Scaling, streams, IdleStreams)->Arg(10)->Arg(100)->Iterations(1);

// The time for each granule while the pool doubles, beside a second lane and gaps that are too
// small.
double SecondsPerGrowth(int gaps) {
  World world;
  IdleBlocks(world, gaps);
  world.live.push_back(Must(world.pool.Allocate(256_B, world.other)));
  const uint64_t granules = world.pool.stats().reserved.count() / (2_MiB).count();
  const double start = Seconds(CLOCK_THREAD_CPUTIME_ID);
  for (uint64_t i = 0; i < granules; ++i) {
    world.live.push_back(Must(world.pool.Allocate(2_MiB, world.main)));
  }
  return (Seconds(CLOCK_THREAD_CPUTIME_ID) - start) / static_cast<double>(granules);
}

void BM_ScalingOfGrowth(benchmark::State& state) { Compare(state, SecondsPerGrowth); }
BENCHMARK(BM_ScalingOfGrowth)->Arg(10'000)->Iterations(1);

}  // namespace
}  // namespace tidegate::bench
