#include "tidegate/bench/support.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <thread>

namespace tidegate::bench {
namespace {

// glibc leaves out a mutex's atomic instructions until the process has started a thread.
void BecomeThreaded() {
  static std::once_flag once;
  std::call_once(once, [] { std::thread([] {}).join(); });
}

void LockAndUnlock(std::mutex& mu) {
  const std::scoped_lock lock(mu);
  benchmark::ClobberMemory();
}

double MutexPairSeconds() {
  constexpr int kRounds = 9;
  constexpr int kPairs = 100'000;
  BecomeThreaded();
  std::mutex mu;
  std::vector<double> rounds;
  for (int round = 0; round < kRounds; ++round) {
    const double start = Seconds(CLOCK_THREAD_CPUTIME_ID);
    for (int pair = 0; pair < kPairs; ++pair) LockAndUnlock(mu);
    rounds.push_back((Seconds(CLOCK_THREAD_CPUTIME_ID) - start) / kPairs);
  }
  return Median(rounds);
}

void BM_MutexPair(benchmark::State& state) {
  BecomeThreaded();
  std::mutex mu;
  for ([[maybe_unused]] auto _ : state) LockAndUnlock(mu);
}
BENCHMARK(BM_MutexPair);

}  // namespace

void Die(const absl::Status& status) {
  std::fprintf(stderr, "bench: %s\n", status.ToString().c_str());
  std::_Exit(1);
}

std::string Environment(const char* name, const char* otherwise) {
  const char* value = std::getenv(name);
  return value != nullptr && *value != '\0' ? value : otherwise;
}

DeviceChoice Device() { return Must(ChooseDevice(Environment("TIDEGATE_BENCH_DEVICE", "auto"))); }

std::unique_ptr<Runtime> OpenRuntime(const RuntimeOptions& options) {
  return Must(Runtime::Open(Device(), options));
}

void EvictFromPageCache(const std::string& path) {
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) Die(absl::ErrnoToStatus(errno, path));
  fsync(descriptor);
  posix_fadvise(descriptor, 0, 0, POSIX_FADV_DONTNEED);
  close(descriptor);
}

double Seconds(clockid_t clock) {
  timespec now{};
  clock_gettime(clock, &now);
  return absl::ToDoubleSeconds(absl::DurationFromTimespec(now));
}

double Percentile(std::vector<double> values, double fraction) {
  std::ranges::sort(values);
  const auto rank = static_cast<size_t>(std::ceil(fraction * static_cast<double>(values.size())));
  return values[std::max<size_t>(rank, 1) - 1];
}

BesideMutex::BesideMutex(benchmark::State& state, double operations_per_iteration, clockid_t clock)
    : state_(state),
      operations_per_iteration_(operations_per_iteration),
      clock_(clock),
      mutex_seconds_(MutexPairSeconds()),
      start_(Seconds(clock)) {}

BesideMutex::~BesideMutex() {
  const double operations = static_cast<double>(state_.iterations()) * operations_per_iteration_;
  const double seconds = (Seconds(clock_) - start_) / operations;
  state_.counters["ns"] = seconds * 1e9;
  state_.counters["x_mutex"] = seconds / mutex_seconds_;
}

}  // namespace tidegate::bench
