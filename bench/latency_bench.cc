// From the end of a stream's work until its release runs, in each polling setting, beside a plain
// poller that sleeps 10 µs between rounds.

#include <sched.h>

#include <atomic>
#include <chrono>
#include <memory>
#include <random>
#include <semaphore>
#include <thread>
#include <vector>

#include "tidegate/bench/support.h"
#include "tidegate/device/forwarding_backend.h"

namespace tidegate::bench {
namespace {

struct Latency {
  double p50 = 0;
  double p99 = 0;
  // The share of one core that all threads took but the caller's and the stream's: the poller, and
  // any that the backend needs to wake it.
  double core = 0;
  // The same with those two threads, which pay for the wake-ups that they send.
  double process_core = 0;
};

// Leaves the poller to predict completion, as it must on a backend from a tg_backend table.
class WithoutWakeUps final : public ForwardingBackend {
 public:
  using ForwardingBackend::ForwardingBackend;

  bool WakeOnCompletion(EventHandle /*event*/, absl::AnyInvocable<void() &&> /*wake*/) override {
    return false;
  }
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

struct Work {
  std::chrono::microseconds mean;
  int samples = 0;
  // Each piece differs from the mean by up to this fraction, so that it ends at every phase of a
  // poller's sleep.
  double spread = 0.5;
  Cores cores = Cores::kAny;
  bool wake_ups = true;
};

// Manual polling stands for the plain poller.
Latency Measure(Polling polling, const Work& work) {
  std::binary_semaphore released(0);
  CorePin pin;
  if (work.cores == Cores::kOneForThePoller) pin.MoveToNext();
  DeviceChoice device = Device();
  if (!work.wake_ups) device.backend = std::make_shared<WithoutWakeUps>(device.backend);
  const auto runtime = Must(Runtime::Open(device, {.sync = {.polling = polling}}));
  SyncManager& sync = runtime->sync();
  const std::jthread plain([&](const std::stop_token& stop) {
    while (polling == Polling::kManual && !stop.stop_requested()) {
      sync.Poll();
      std::this_thread::sleep_for(std::chrono::microseconds(10));
    }
  });
  if (work.cores == Cores::kOneForThePoller) pin.MoveToNext();
  const Stream stream = Must(runtime->NewStream("timed"));

  std::minstd_rand random(work.samples);
  std::uniform_real_distribution<double> stretch(1 - work.spread, 1 + work.spread);
  std::vector<double> latencies;
  std::atomic<double> stream_seconds = 0;
  const auto stream_and_caller_seconds = [&] {
    Must(runtime->backend().RunOnHost(stream.handle(),
                                      [&] { stream_seconds = Seconds(CLOCK_THREAD_CPUTIME_ID); }));
    Must(sync.HostWait(stream));
    return stream_seconds + Seconds(CLOCK_THREAD_CPUTIME_ID);
  };
  const double others_at_start = stream_and_caller_seconds();
  const double process_at_start = Seconds(CLOCK_PROCESS_CPUTIME_ID);
  const double start = Seconds();
  for (int sample = 0; sample < work.samples; ++sample) {
    std::atomic<double> ended = 0;
    Must(
        runtime->backend().RunOnHost(stream.handle(), [&ended, time = work.mean * stretch(random)] {
          std::this_thread::sleep_for(time);
          ended = Seconds();
        }));
    Must(sync.ReleaseWhenComplete(sync.Mark(stream), [&] {
      latencies.push_back(Seconds() - ended);
      released.release();
    }));
    released.acquire();
  }
  const double others = stream_and_caller_seconds() - others_at_start;
  const double process = Seconds(CLOCK_PROCESS_CPUTIME_ID) - process_at_start;
  const double elapsed = Seconds() - start;
  return {Median(latencies), Percentile(latencies, 0.99), (process - others) / elapsed,
          process / elapsed};
}

void BM_ReleaseLatency(benchmark::State& state, Polling polling, const Work& work) {
  for ([[maybe_unused]] auto _ : state) {
    const Latency plain = Measure(Polling::kManual, work);
    const Latency ours = Measure(polling, work);
    state.counters = {{"p50_us", ours.p50 * 1e6},
                      {"p99_us", ours.p99 * 1e6},
                      {"core", ours.core},
                      {"process_core", ours.process_core},
                      {"plain_p50_us", plain.p50 * 1e6},
                      {"plain_p99_us", plain.p99 * 1e6},
                      {"plain_core", plain.core},
                      {"plain_process_core", plain.process_core},
                      {"p50_ratio", ours.p50 / plain.p50},
                      {"p99_ratio", ours.p99 / plain.p99}};
  }
}

using std::chrono::milliseconds;

void Once(benchmark::Benchmark* row) { row->Iterations(1)->Unit(benchmark::kSecond); }

BENCHMARK_CAPTURE(BM_ReleaseLatency, low_latency_own_core, Polling::kLowLatency,
                  Work{.mean = milliseconds(1), .samples = 2000, .cores = Cores::kOneForThePoller})
    ->Apply(Once);
BENCHMARK_CAPTURE(BM_ReleaseLatency, low_latency, Polling::kLowLatency,
                  Work{.mean = milliseconds(1), .samples = 2000})
    ->Apply(Once);
BENCHMARK_CAPTURE(BM_ReleaseLatency, default, Polling::kDefault,
                  Work{.mean = milliseconds(1), .samples = 2000})
    ->Apply(Once);
BENCHMARK_CAPTURE(BM_ReleaseLatency, default_long_work, Polling::kDefault,
                  Work{.mean = milliseconds(100), .samples = 100})
    ->Apply(Once);
BENCHMARK_CAPTURE(BM_ReleaseLatency, predicted, Polling::kDefault,
                  Work{.mean = milliseconds(1), .samples = 2000, .wake_ups = false})
    ->Apply(Once);
BENCHMARK_CAPTURE(BM_ReleaseLatency, predicted_long_work, Polling::kDefault,
                  Work{.mean = milliseconds(100), .samples = 100, .wake_ups = false})
    ->Apply(Once);
BENCHMARK_CAPTURE(BM_ReleaseLatency, predicted_steady_work, Polling::kDefault,
                  Work{.mean = milliseconds(1), .samples = 2000, .spread = 0.05, .wake_ups = false})
    ->Apply(Once);

}  // namespace
}  // namespace tidegate::bench
