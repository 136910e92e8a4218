#include "tidegate/training/throughput.h"

#include <algorithm>
#include <set>
#include <string_view>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "tidegate/base/internal/quote.h"
#include "tidegate/base/status.h"
#include "tidegate/training/internal/throughput_report.h"

namespace tidegate {
namespace {

using internal::Quote;

constexpr std::string_view kBaseline = "eager";

absl::Status Check(std::span<const ThroughputVariant> variants, const ThroughputOptions& options) {
  const auto bad = [](const auto&... parts) {
    return absl::InvalidArgumentError(absl::StrCat(parts...));
  };
  if (options.output.empty()) return bad("an output folder is needed");
  if (options.warmup < 0) return bad("warmup is ", options.warmup, ", but must be at least 0");
  if (options.steps < 1) return bad("steps is ", options.steps, ", but must be at least 1");
  if (options.clock == nullptr) return bad("the clock is null");
  if (options.batch_sizes.empty()) return bad("a batch size is needed");
  if (variants.empty()) return bad("a variant is needed");
  std::set<int> sizes;
  for (const int size : options.batch_sizes) {
    if (size < 1) return bad("a batch size is ", size, ", but must be at least 1");
    if (!sizes.insert(size).second) return bad("batch size ", size, " is given twice");
  }
  std::set<std::string_view> names;
  for (const auto& [name, start] : variants) {
    if (!start) return bad("variant ", Quote(name), " has no function to start it");
    if (!names.insert(name).second) return bad("variant ", Quote(name), " is given twice");
  }
  return absl::OkStatus();
}

absl::Status Check(std::span<const BatchSummary> batches) {
  int64_t tokens = 0;
  for (const BatchSummary& batch : batches) {
    if (batch.rows < 0 || batch.length < 0 || batch.tokens < 0 ||
        batch.tokens > int64_t{batch.rows} * batch.length) {
      return absl::InvalidArgumentError(absl::StrCat("a batch of ", batch.rows, " x ", batch.length,
                                                     " cannot have ", batch.tokens, " tokens"));
    }
    tokens += batch.tokens;
  }
  return tokens > 0 ? absl::OkStatus() : absl::InvalidArgumentError("the batch has no tokens");
}

// A clock may be too coarse to see a step.
double Ratio(double part, double whole) { return whole > 0 ? part / whole : 0; }

// REQUIRES: there is a step.
ThroughputFigures Summarise(std::span<const ThroughputStep> steps) {
  ThroughputFigures figures;
  std::vector<double> seconds;
  StepCounters times_given;
  double loader_seconds = 0;
  double tokens = 0;
  double rows = 0;
  double places = 0;
  for (const ThroughputStep& step : steps) {
    seconds.push_back(step.seconds);
    figures.measured_seconds += step.seconds;
    loader_seconds += absl::ToDoubleSeconds(step.loader_wait);
    for (const BatchSummary& batch : step.batches) {
      ++figures.shape_counts[absl::StrCat(batch.rows, "x", batch.length)];
      tokens += static_cast<double>(batch.tokens);
      rows += batch.rows;
      places += static_cast<double>(batch.rows) * batch.length;
    }
    for (const auto& [name, value] : step.counters) {
      figures.counter_means[name] += value;
      ++times_given[name];
    }
  }
  for (auto& [name, sum] : figures.counter_means) sum /= times_given[name];
  std::ranges::sort(seconds);
  const size_t count = seconds.size();
  figures.median_step_seconds = (seconds[(count - 1) / 2] + seconds[count / 2]) / 2;
  figures.p95_step_seconds = seconds[(((95 * count) + 99) / 100) - 1];
  figures.padding_fraction = (places - tokens) / places;
  figures.loader_wait_fraction = Ratio(loader_seconds, figures.measured_seconds);
  figures.tokens_per_second = Ratio(tokens, figures.measured_seconds);
  figures.samples_per_second = Ratio(rows, figures.measured_seconds);
  return figures;
}

class Comparison {
 public:
  Comparison(std::span<const ThroughputVariant> variants, const ThroughputOptions& options)
      : variants_(variants), options_(options) {}

  absl::Status Run() {
    for (const int batch_size : options_.batch_sizes) {
      for (const ThroughputVariant& variant : variants_) {
        ThroughputResult result = {.variant = variant.name, .batch_size = batch_size};
        result.status = Measure(variant, result);
        const absl::Status status = result.status;
        results_.push_back(std::move(result));
        SetSpeedups(batch_size);
        if (!status.ok() && !absl::IsResourceExhausted(status)) {
          return WithContext(status, absl::StrCat(variant.name, " at batch size ", batch_size));
        }
        TG_RETURN_IF_ERROR(internal::RewriteThroughputReport(options_, results_, std::nullopt));
      }
    }
    return absl::OkStatus();
  }

  std::vector<ThroughputResult>& results() { return results_; }

 private:
  absl::Status Measure(const ThroughputVariant& variant, ThroughputResult& result) const {
    TG_RETURN_IF_ERROR(ShowProgress(0));
    TG_ASSIGN_OR_RETURN(const std::unique_ptr<StepFunctions> functions,
                        variant.start(result.batch_size));
    if (functions == nullptr) return absl::InvalidArgumentError("it gave no step functions");
    functions->ResetPeaks();
    const absl::Status status = RunSteps(*functions, result);
    result.peaks = functions->peaks();
    if (status.ok()) result.figures = Summarise(std::span(result.steps).subspan(options_.warmup));
    return status;
  }

  absl::Status RunSteps(StepFunctions& functions, ThroughputResult& result) const {
    const int64_t total = int64_t{options_.warmup} + options_.steps;
    for (int64_t step = 0; step < total; ++step) {
      TG_RETURN_IF_ERROR(ShowProgress(static_cast<double>(step) / static_cast<double>(total)));
      const absl::Duration start = options_.clock->Now();
      TG_ASSIGN_OR_RETURN(StepOutcome outcome, functions.Step());
      const double seconds = absl::ToDoubleSeconds(options_.clock->Now() - start);
      TG_RETURN_IF_ERROR(Check(outcome.batches));
      if (step < options_.warmup) result.warmup_seconds += seconds;
      result.steps.push_back({std::move(outcome), seconds});
      TG_RETURN_IF_ERROR(CheckSameBatches(result));
    }
    return absl::OkStatus();
  }

  absl::Status ShowProgress(double of_this_variant) const {
    if (!options_.on_progress) return absl::OkStatus();
    return options_.on_progress(
        (static_cast<double>(results_.size()) + of_this_variant) /
        static_cast<double>(variants_.size() * options_.batch_sizes.size()));
  }

  // Compares the newest step of `result` with that of each variant that got as far.
  absl::Status CheckSameBatches(const ThroughputResult& result) const {
    const size_t step = result.steps.size() - 1;
    for (const ThroughputResult& other : results_) {
      if (other.batch_size == result.batch_size && step < other.steps.size() &&
          other.steps[step].batches != result.steps[step].batches) {
        return absl::FailedPreconditionError(
            absl::StrCat("step ", step, " saw other batches than in ", Quote(other.variant),
                         ", so their times cannot be compared"));
      }
    }
    return absl::OkStatus();
  }

  void SetSpeedups(int batch_size) {
    for (const ThroughputResult& eager : results_) {
      if (eager.variant != kBaseline || eager.batch_size != batch_size || !eager.figures) continue;
      for (ThroughputResult& result : results_) {
        if (result.batch_size != batch_size || !result.figures) continue;
        result.figures->speedup_over_eager =
            Ratio(eager.figures->measured_seconds, result.figures->measured_seconds);
      }
    }
  }

  const std::span<const ThroughputVariant> variants_;
  const ThroughputOptions& options_;
  std::vector<ThroughputResult> results_;
};

}  // namespace

absl::StatusOr<std::vector<ThroughputResult>> MeasureThroughput(
    std::span<const ThroughputVariant> variants, const ThroughputOptions& options) {
  TG_RETURN_IF_ERROR(Check(variants, options));
  TG_RETURN_IF_ERROR(internal::BeginThroughputReport(options));
  Comparison comparison(variants, options);
  absl::Status status = comparison.Run();
  status.Update(internal::RewriteThroughputReport(options, comparison.results(), status));
  TG_RETURN_IF_ERROR(status);
  return std::move(comparison.results());
}

}  // namespace tidegate
