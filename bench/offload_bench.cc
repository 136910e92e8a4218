// The offload scheduler: how well it overlaps a real disk with compute, and its own time.

#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <fstream>
#include <numeric>
#include <span>
#include <string>
#include <thread>
#include <vector>

#include "tidegate/bench/idle_backend.h"
#include "tidegate/bench/support.h"
#include "tidegate/offload/offloader.h"

namespace tidegate::bench {
namespace {

constexpr uint32_t kLayers = 24;
constexpr Bytes kLayer = 32_MiB;

// A header and then layers, none of it in the page cache.
class LayerFile {
 public:
  LayerFile(uint32_t layers, Bytes layer_size, size_t header)
      : layers_(layers), layer_size_(layer_size), header_(header) {
    std::vector<uint64_t> words(layer_size.count() / sizeof(uint64_t));
    std::ofstream out(path_, std::ios::binary);
    out << std::string(header, ' ');
    for (uint32_t layer = 0; layer < layers; ++layer) {
      std::iota(words.begin(), words.end(), layer * words.size());
      out.write(reinterpret_cast<const char*>(words.data()),
                static_cast<std::streamsize>(layer_size.count()));
    }
    out.close();
    EvictFromPageCache(path_);
  }
  LayerFile(const LayerFile&) = delete;
  LayerFile& operator=(const LayerFile&) = delete;
  ~LayerFile() { unlink(path_.c_str()); }

  FileRange Layer(uint32_t layer) const {
    return Must(FileRange::Open(path_, header_ + (layer * layer_size_.count()), layer_size_));
  }

  // An offloader with a unit for each layer.
  Offloader Offload(Runtime& runtime, FilePlacement placement = FilePlacement::kAligned) const {
    Offloader offloader = Must(Offloader::Create(runtime));
    for (uint32_t layer = 0; layer < layers_; ++layer) {
      Must(offloader.AddUnit(
          {.reads = {Must(offloader.AddStorage("layer", Layer(layer), placement))}}));
    }
    return offloader;
  }

 private:
  const uint32_t layers_;
  const Bytes layer_size_;
  const size_t header_;
  const std::string path_ =
      Environment("TMPDIR", "/var/tmp") + "/tidegate-bench-" + std::to_string(getpid());
};

// Reads the weights once, and then keeps its core busy until `seconds` of work are done.
void Compute(std::span<const std::byte> weights, double seconds) {
  const double start = Seconds(CLOCK_THREAD_CPUTIME_ID);
  const auto* const words = reinterpret_cast<const uint64_t*>(weights.data());
  benchmark::DoNotOptimize(std::reduce(words, words + (weights.size() / sizeof(uint64_t))));
  while (Seconds(CLOCK_THREAD_CPUTIME_ID) - start < seconds) {
  }
}

// The time of a second pass. A compute time of zero launches nothing.
double SecondPass(const LayerFile& file, FilePlacement placement, Bytes budget,
                  double compute_seconds) {
  const auto runtime = Must(Runtime::Open("host", {.budget = budget}));
  const Stream stream = Must(runtime->NewStream("compute"));
  Offloader offloader = file.Offload(*runtime, placement);
  // Taken on the stream, so that the pass starts and ends in the steady state.
  std::array<double, 2> ends{};
  for (double& end : ends) {
    for (uint32_t layer = 0; layer < kLayers; ++layer) {
      const Lease lease = Must(offloader.Acquire(UnitId{layer}, stream));
      if (compute_seconds == 0) continue;
      Must(runtime->backend().RunOnHost(stream.handle(),
                                        [weights = lease.bytes(StorageId{layer}), compute_seconds] {
                                          Compute(weights, compute_seconds);
                                        }));
    }
    Must(runtime->backend().RunOnHost(stream.handle(), [&end] { end = Seconds(); }));
  }
  Must(runtime->sync().HostWait(stream));
  return ends[1] - ends[0];
}

// Arguments: the budget in layers, and compute's time as a percentage of the transfers'. `ratio` is
// the pass over the larger of the two alone. A disk drifts, so each turn measures all three.
void Overlap(benchmark::State& state, FilePlacement placement) {
  // The header has an odd size, as in a real checkpoint.
  const LayerFile file(kLayers, kLayer, 1000);
  const Bytes budget =
      RoundUp(Footprint(SkewOf(file.Layer(0), placement) + kLayer, 2_MiB) * state.range(0), 2_MiB);
  std::vector<double> ratios;
  std::vector<double> transfers;
  for ([[maybe_unused]] auto _ : state) {
    const double transfer = transfers.emplace_back(SecondPass(file, placement, budget, 0));
    const double per_layer = transfer * static_cast<double>(state.range(1)) / 100 / kLayers;
    const double compute = SecondPass(file, placement, Bytes::Unlimited(), per_layer);
    const double both = SecondPass(file, placement, budget, per_layer);
    ratios.push_back(both / std::max(transfer, compute));
    state.SetIterationTime(both);
  }
  state.counters = {{"ratio", Median(ratios)}, {"transfer_ms", Median(transfers) * 1e3}};
}

void BM_OffloadOverlap(benchmark::State& state) { Overlap(state, FilePlacement::kAligned); }
// The same with no copy out of staging. Each layer then takes one more page.
void BM_OverlapInPlace(benchmark::State& state) { Overlap(state, FilePlacement::kInPlace); }

void OverlapCells(benchmark::Benchmark* cells) {
  cells->ArgsProduct({{2, 6}, {50, 100, 200}})
      ->Iterations(5)
      ->UseManualTime()
      ->Unit(benchmark::kMillisecond);
}
BENCHMARK(BM_OffloadOverlap)->Apply(OverlapCells);
BENCHMARK(BM_OverlapInPlace)->Apply(OverlapCells);

// Leases a second, over all of that many offloaders in 24 MiB. Each has a thread, a stream and a
// model of 16 layers of 4 MiB, whose kernels take 1 ms without using a core.
double LeasesPerSecond(const LayerFile& file, int offloaders) {
  constexpr uint32_t kSmallLayers = 16;
  constexpr double kSeconds = 2;
  const auto runtime = Must(Runtime::Open("host", {.budget = 24_MiB}));
  std::atomic<uint64_t> leases = 0;
  const double start = Seconds();
  const auto run = [&] {
    const Stream stream = Must(runtime->NewStream("compute"));
    Offloader offloader = file.Offload(*runtime);
    while (Seconds() < start + kSeconds) {
      for (uint32_t layer = 0; layer < kSmallLayers; ++layer) {
        const Lease lease = Must(offloader.Acquire(UnitId{layer}, stream));
        Must(runtime->backend().RunOnHost(stream.handle(), [] { usleep(1000); }));
      }
      Must(runtime->sync().HostWait(stream));
      leases += kSmallLayers;
    }
  };
  std::vector<std::jthread> threads(offloaders);
  for (std::jthread& thread : threads) thread = std::jthread(run);
  threads.clear();
  return static_cast<double>(leases) / (Seconds() - start);
}

// `ratio` is the leases of three offloaders in one budget, in total, over those of one alone.
void BM_SharedBudget(benchmark::State& state) {
  const LayerFile file(16, 4_MiB, 0);
  std::vector<double> alone;
  std::vector<double> ratios;
  for ([[maybe_unused]] auto _ : state) {
    alone.push_back(LeasesPerSecond(file, 1));
    ratios.push_back(LeasesPerSecond(file, 3) / alone.back());
  }
  state.counters = {{"ratio", Median(ratios)}, {"alone_per_s", Median(alone)}};
}
BENCHMARK(BM_SharedBudget)->Iterations(5)->Unit(benchmark::kMillisecond);

// Arguments: the units, and the percentage of them that the budget holds. `ns` is for one lease
// with all that it sets off. `moved` is the layers that a pass loads, and `allowed` the limit.
void BM_SchedulerTime(benchmark::State& state) {
  constexpr Bytes kSize = 2_MiB;
  const auto units = static_cast<uint32_t>(state.range(0));
  const uint64_t room = std::max<uint64_t>(2, units * state.range(1) / 100);
  const auto runtime =
      Must(Runtime::Open(DeviceChoice{std::make_shared<IdleBackend>()},
                         {.budget = kSize * room, .sync = {.polling = Polling::kManual}}));
  const Stream stream = Must(runtime->NewStream("compute"));
  const std::byte never_read{};
  Offloader offloader = Must(Offloader::Create(*runtime));
  for (uint32_t unit = 0; unit < units; ++unit) {
    Must(offloader.AddUnit(
        {.reads = {Must(offloader.AddStorage("layer", HostRange{&never_read, kSize}))}}));
  }
  const auto pass = [&] {
    for (uint32_t unit = 0; unit < units; ++unit) {
      benchmark::DoNotOptimize(
          Must(offloader.Acquire(UnitId{unit}, stream)).bytes(StorageId{unit}));
    }
  };
  pass();
  pass();
  const Bytes before = offloader.stats().loaded;
  {
    const BesideMutex ratio(state, units);
    for ([[maybe_unused]] auto _ : state) pass();
  }
  state.counters["moved"] = {static_cast<double>((offloader.stats().loaded - before) / kSize),
                             benchmark::Counter::kAvgIterations};
  state.counters["allowed"] = static_cast<double>(room < units ? units - room + 3 : 0);
}
BENCHMARK(BM_SchedulerTime)->ArgsProduct({{100, 1000, 10'000}, {0, 50, 100}});

}  // namespace
}  // namespace tidegate::bench
