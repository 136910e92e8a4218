// From the end of a stream's work until its release runs, in each polling setting, beside a plain
// poller that sleeps 10 µs between rounds.

#include <atomic>
#include <chrono>
#include <random>
#include <semaphore>
#include <thread>
#include <vector>

#include "tidegate/bench/support.h"

namespace tidegate::bench {
namespace {

struct Latency {
  double p50 = 0;
  double p99 = 0;
  // The share of one core that the polling thread took.
  double core = 0;
};

// Manual polling stands for the plain poller. Work lasts from half to one and a half of `work`, so
// that it ends at every phase of a poller's sleep.
Latency Measure(Polling polling, std::chrono::microseconds work, int samples) {
  std::binary_semaphore released(0);
  const auto runtime = OpenRuntime({.sync = {.polling = polling}});
  SyncManager& sync = runtime->sync();
  const Stream stream = Must(runtime->NewStream("timed"));
  const std::jthread plain([&](const std::stop_token& stop) {
    while (polling == Polling::kManual && !stop.stop_requested()) {
      sync.Poll();
      std::this_thread::sleep_for(std::chrono::microseconds(10));
    }
  });

  std::minstd_rand random(samples);
  std::uniform_real_distribution<double> stretch(0.5, 1.5);
  std::vector<double> latencies;
  double poller_seconds = 0;
  const double start = Seconds();
  for (int sample = 0; sample < samples; ++sample) {
    std::atomic<double> ended = 0;
    Must(runtime->backend().RunOnHost(stream.handle(), [&ended, time = work * stretch(random)] {
      std::this_thread::sleep_for(time);
      ended = Seconds();
    }));
    Must(sync.ReleaseWhenComplete(sync.Mark(stream), [&] {
      latencies.push_back(Seconds() - ended);
      poller_seconds = Seconds(CLOCK_THREAD_CPUTIME_ID);
      released.release();
    }));
    released.acquire();
  }
  return {Median(latencies), Percentile(latencies, 0.99), poller_seconds / (Seconds() - start)};
}

void BM_ReleaseLatency(benchmark::State& state, Polling polling, std::chrono::microseconds work,
                       int samples) {
  for ([[maybe_unused]] auto _ : state) {
    const Latency plain = Measure(Polling::kManual, work, samples);
    const Latency ours = Measure(polling, work, samples);
    state.counters = {{"p50_us", ours.p50 * 1e6},
                      {"p99_us", ours.p99 * 1e6},
                      {"core", ours.core},
                      {"plain_p50_us", plain.p50 * 1e6},
                      {"plain_p99_us", plain.p99 * 1e6},
                      {"plain_core", plain.core},
                      {"p50_ratio", ours.p50 / plain.p50},
                      {"p99_ratio", ours.p99 / plain.p99}};
  }
}

using std::chrono::milliseconds;

BENCHMARK_CAPTURE(BM_ReleaseLatency, low_latency, Polling::kLowLatency, milliseconds(1), 2000)
    ->Iterations(1)
    ->Unit(benchmark::kSecond);
BENCHMARK_CAPTURE(BM_ReleaseLatency, default, Polling::kDefault, milliseconds(1), 2000)
    ->Iterations(1)
    ->Unit(benchmark::kSecond);
BENCHMARK_CAPTURE(BM_ReleaseLatency, default_long_work, Polling::kDefault, milliseconds(100), 100)
    ->Iterations(1)
    ->Unit(benchmark::kSecond);

}  // namespace
}  // namespace tidegate::bench
