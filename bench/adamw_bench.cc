// The optimizer on the host, beside the speed of the machine's memory.

#include <algorithm>
#include <cmath>
#include <cstring>
#include <random>
#include <span>
#include <vector>

#include "tidegate/bench/support.h"
#include "tidegate/training/adamw.h"
#include "tidegate/training/internal/thread_pool.h"

namespace tidegate::bench {
namespace {

constexpr size_t kCount = 100'000'000;

// The bytes read and written in a second, by the faster of memcpy and an addition in place.
double Bandwidth(internal::ThreadPool& threads, float* scratch, const float* source) {
  // Large pieces, for which memcpy bypasses the cache.
  const size_t piece = kCount / threads.threads();
  const double start = Seconds();
  threads.ForEach(threads.threads(), [&](size_t i) {
    std::memcpy(scratch + i * piece, source + i * piece, piece * sizeof(float));
  });
  const double copied = Seconds();
  constexpr size_t kTask = kCount / 1000;
  threads.ForEach(kCount / kTask, [&](size_t task) {
    float* const values = scratch + task * kTask;
    for (size_t i = 0; i < kTask; ++i) values[i] += 1;
  });
  return 2.0 * kCount * sizeof(float) / std::min(copied - start, Seconds() - copied);
}

// The norm of the gradient, then the clipped update, on every core, in the host backend's memory.
// That moves 32 bytes a parameter. `of_bandwidth` is their rate over Bandwidth(), taken just
// before.
void BM_ClipAndAdamW(benchmark::State& state) {
  const auto runtime = Must(Runtime::Open("host"));
  const Stream stream = Must(runtime->NewStream("optimizer"));
  std::vector<Allocation> memory;
  const auto filled_with = [&](float value) {
    memory.push_back(Must(runtime->pool().Allocate(Bytes(kCount * sizeof(float)), stream)));
    auto* const values = reinterpret_cast<float*>(memory.back().data());
    std::fill_n(values, kCount, value);
    return values;
  };
  float* const gradient = filled_with(0);
  std::minstd_rand random(std::random_device{}());
  std::generate_n(gradient, kCount, [&] { return static_cast<float>(random()) * 0x1p-30f - 1; });
  const AdamWSlice slice = {filled_with(1), gradient, filled_with(0),
                            filled_with(0), nullptr,  kCount};
  float* const scratch = filled_with(0);
  const AdamW adamw = Must(AdamW::Create(0));
  const auto threads = Must(internal::ThreadPool::Create(0));

  AdamWStep step = {1e-3, 0.9, 0.95, 1e-8, 0.1};
  std::vector<double> times;
  std::vector<double> bandwidths;
  std::vector<double> shares;
  for (; state.KeepRunning(); ++step.step) {
    bandwidths.push_back(Bandwidth(*threads, scratch, slice.weights));
    const double start = Seconds();
    step.clip_factor = ClipFactor(std::sqrt(adamw.SumSquares({gradient, kCount})), 1);
    adamw.Update(slice, step);
    times.push_back(Seconds() - start);
    shares.push_back(32.0 * kCount / times.back() / bandwidths.back());
    state.SetIterationTime(times.back());
  }
  state.counters["parameters"] = kCount;
  state.counters["threads"] = threads->threads();
  state.counters["median_ms"] = Median(times) * 1e3;
  state.counters["bandwidth_GBps"] = Median(bandwidths) / 1e9;
  state.counters["of_bandwidth"] = Median(shares);
  for (const Allocation& allocation : memory) Must(runtime->pool().Free(allocation));
}
BENCHMARK(BM_ClipAndAdamW)->Iterations(15)->UseManualTime()->Unit(benchmark::kMillisecond);

}  // namespace
}  // namespace tidegate::bench
