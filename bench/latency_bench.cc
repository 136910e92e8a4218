// From the end of a stream's work until its release runs, in each polling setting, beside a plain
// poller that sleeps 10 µs between rounds.

#include <sched.h>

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

// Keeps the calling thread, and those that it starts meanwhile, on one of the cores it may use.
class CorePin {
 public:
  CorePin() { sched_getaffinity(0, sizeof(allowed_), &allowed_); }
  CorePin(const CorePin&) = delete;
  CorePin& operator=(const CorePin&) = delete;
  ~CorePin() { sched_setaffinity(0, sizeof(allowed_), &allowed_); }

  // Does nothing if no core is left.
  void MoveToNext() {
    while (++core_ < CPU_SETSIZE) {
      if (!CPU_ISSET(core_, &allowed_)) continue;
      cpu_set_t one{};
      CPU_SET(core_, &one);
      sched_setaffinity(0, sizeof(one), &one);
      return;
    }
  }

 private:
  cpu_set_t allowed_{};
  int core_ = -1;
};

// Left to itself, a virtual machine's kernel mostly wakes the stream's thread on the poller's core.
enum class Cores : uint8_t { kAny, kOneForThePoller };

// Manual polling stands for the plain poller. Work lasts from half to one and a half of `work`, so
// that it ends at every phase of a poller's sleep.
Latency Measure(Polling polling, Cores cores, std::chrono::microseconds work, int samples) {
  std::binary_semaphore released(0);
  CorePin pin;
  if (cores == Cores::kOneForThePoller) pin.MoveToNext();
  const auto runtime = OpenRuntime({.sync = {.polling = polling}});
  SyncManager& sync = runtime->sync();
  const std::jthread plain([&](const std::stop_token& stop) {
    while (polling == Polling::kManual && !stop.stop_requested()) {
      sync.Poll();
      std::this_thread::sleep_for(std::chrono::microseconds(10));
    }
  });
  if (cores == Cores::kOneForThePoller) pin.MoveToNext();
  const Stream stream = Must(runtime->NewStream("timed"));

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

void BM_ReleaseLatency(benchmark::State& state, Polling polling, Cores cores,
                       std::chrono::microseconds work, int samples) {
  for ([[maybe_unused]] auto _ : state) {
    const Latency plain = Measure(Polling::kManual, cores, work, samples);
    const Latency ours = Measure(polling, cores, work, samples);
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

BENCHMARK_CAPTURE(BM_ReleaseLatency, low_latency_own_core, Polling::kLowLatency,
                  Cores::kOneForThePoller, milliseconds(1), 2000)
    ->Iterations(1)
    ->Unit(benchmark::kSecond);
BENCHMARK_CAPTURE(BM_ReleaseLatency, low_latency, Polling::kLowLatency, Cores::kAny,
                  milliseconds(1), 2000)
    ->Iterations(1)
    ->Unit(benchmark::kSecond);
BENCHMARK_CAPTURE(BM_ReleaseLatency, default, Polling::kDefault, Cores::kAny, milliseconds(1), 2000)
    ->Iterations(1)
    ->Unit(benchmark::kSecond);
BENCHMARK_CAPTURE(BM_ReleaseLatency, default_long_work, Polling::kDefault, Cores::kAny,
                  milliseconds(100), 100)
    ->Iterations(1)
    ->Unit(benchmark::kSecond);

}  // namespace
}  // namespace tidegate::bench
