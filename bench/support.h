// What the benchmarks share: their settings, and the yardstick that makes a time a ratio.

#ifndef TIDEGATE_BENCH_SUPPORT_H_
#define TIDEGATE_BENCH_SUPPORT_H_

#include <ctime>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "benchmark/benchmark.h"
#include "tidegate/runtime/runtime.h"

namespace tidegate::bench {

// A benchmark of a call that failed would report a time, and a good one. These end the program.
[[noreturn]] void Die(const absl::Status& status);
inline void Must(const absl::Status& status) {
  if (!status.ok()) [[unlikely]]
    Die(status);
}
template <typename T>
T Must(absl::StatusOr<T> result) {
  Must(result.status());
  return *std::move(result);
}

std::string Environment(const char* name, const char* otherwise);

// The device that TIDEGATE_BENCH_DEVICE names.
DeviceChoice Device();
std::unique_ptr<Runtime> OpenRuntime(const RuntimeOptions& options = {});

// Also finishes writing it.
void EvictFromPageCache(const std::string& path);

double Seconds(clockid_t clock = CLOCK_MONOTONIC);

// By nearest rank. REQUIRES: there is a value.
double Percentile(std::vector<double> values, double fraction);
inline double Median(std::vector<double> values) { return Percentile(std::move(values), 0.5); }

// Times its own scope, which holds the benchmark's loop. It adds the counters `ns`, for one
// operation, and `x_mutex`: that time over an uncontended lock and unlock's, taken just before.
class BesideMutex {
 public:
  explicit BesideMutex(benchmark::State& state, double operations_per_iteration = 1,
                       clockid_t clock = CLOCK_THREAD_CPUTIME_ID);
  BesideMutex(const BesideMutex&) = delete;
  BesideMutex& operator=(const BesideMutex&) = delete;
  ~BesideMutex();

 private:
  benchmark::State& state_;
  const double operations_per_iteration_;
  const clockid_t clock_;
  const double mutex_seconds_;
  const double start_;
};

}  // namespace tidegate::bench

#endif  // TIDEGATE_BENCH_SUPPORT_H_
