// Times ways of running a training step against each other, on the same batches.
//
// It knows no model and no loader: a variant is a name and the functions that run its steps. All
// of them are called on the caller's thread, and only one variant is alive at a time. The report
// is replaced atomically after each result, so it is whole whenever the process ends.

#ifndef TIDEGATE_TRAINING_THROUGHPUT_H_
#define TIDEGATE_TRAINING_THROUGHPUT_H_

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "tidegate/base/bytes.h"
#include "tidegate/base/clock.h"

namespace tidegate {

struct BatchSummary {
  friend bool operator==(const BatchSummary&, const BatchSummary&) = default;

  int rows = 0;
  int length = 0;
  // The number of tokens, not counting padding.
  int64_t tokens = 0;
  // A checksum of the batch's contents. Any function will do, if all variants use the same one.
  uint32_t checksum = 0;
};

using StepCounters = std::map<std::string, double>;

struct StepOutcome {
  // One for each micro-batch.
  std::vector<BatchSummary> batches;
  absl::Duration loader_wait;
  StepCounters counters;
};

struct MemoryPeaks {
  Bytes allocated;
  Bytes reserved;
};

// One variant at one batch size. Destroying it must free its memory.
class StepFunctions {
 public:
  virtual ~StepFunctions() = default;

  // Asks for the next batch, runs a step on it, and returns when the device is done.
  virtual absl::StatusOr<StepOutcome> Step() = 0;

  // Called before the first step and after the last.
  virtual void ResetPeaks() {}
  virtual std::optional<MemoryPeaks> peaks() { return std::nullopt; }
};

struct ThroughputVariant {
  // Speed-ups are measured against the variant named "eager".
  std::string name;
  // Each call must begin from the same weights, seed and batch. It is not timed.
  std::function<absl::StatusOr<std::unique_ptr<StepFunctions>>(int batch_size)> start;
};

struct ThroughputOptions {
  // A folder that is empty or does not exist yet. It gets report.json.
  std::string output;
  std::vector<int> batch_sizes;
  int warmup = 32;
  int steps = 128;

  // These are only copied into the report.
  std::string device;
  std::map<std::string, std::string> versions;
  // False if the steps only read batches.
  bool uses_device = true;

  // Called before each step with the fraction of the run that is done. An error, such as for
  // Ctrl-C, ends the run.
  std::function<absl::Status(double done)> on_progress;
  Clock* clock = &Clock::Monotonic();
};

struct ThroughputStep : StepOutcome {
  double seconds = 0;
};

// The statistics of the steps after the warm-up.
struct ThroughputFigures {
  double measured_seconds = 0;
  // The number of micro-batches of each shape, keyed by "<rows>x<length>".
  std::map<std::string, int64_t> shape_counts;
  double padding_fraction = 0;
  double median_step_seconds = 0;
  // The 95th percentile, by the nearest-rank method.
  double p95_step_seconds = 0;
  double loader_wait_fraction = 0;
  double tokens_per_second = 0;
  double samples_per_second = 0;
  // The mean of each counter, over the steps that reported it.
  StepCounters counter_means;
  std::optional<double> speedup_over_eager;
};

struct ThroughputResult {
  std::string variant;
  int batch_size = 0;
  // OK, or kResourceExhausted if it ran out of memory.
  absl::Status status;
  // Every step that finished, including those of the warm-up.
  std::vector<ThroughputStep> steps;
  double warmup_seconds = 0;
  std::optional<MemoryPeaks> peaks;
  // Set if the status is OK.
  std::optional<ThroughputFigures> figures;
};

// Runs each variant at each batch size. kResourceExhausted from a variant is a result, and the run
// goes on. Any other error ends it and is written to the report, as is a step in which two variants
// saw different batches. Bad options, or a folder that is in use, change nothing on the disk.
absl::StatusOr<std::vector<ThroughputResult>> MeasureThroughput(
    std::span<const ThroughputVariant> variants, const ThroughputOptions& options);

}  // namespace tidegate

#endif  // TIDEGATE_TRAINING_THROUGHPUT_H_
