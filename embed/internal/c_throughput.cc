// The C interface's throughput harness.

#include <cmath>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "tidegate/base/version.h"
#include "tidegate/embed/internal/boundary.h"
#include "tidegate/training/throughput.h"

using namespace tidegate;            // NOLINT(google-build-using-namespace)
using namespace tidegate::internal;  // NOLINT(google-build-using-namespace)

namespace {

class Trial final : public StepFunctions {
 public:
  Trial(const tg_throughput_options& options, const char* variant, int batch_size)
      : options_(options),
        blank_{.struct_size = sizeof(tg_trial),
               .user = options.user,
               .variant = variant,
               .batch_size = batch_size} {}
  Trial(const Trial&) = delete;
  Trial& operator=(const Trial&) = delete;
  ~Trial() override {
    Guard([this] {
      Stop();
      return absl::OkStatus();
    });
  }

  absl::Status Start() const { return Call(options_.start).status(); }

  absl::StatusOr<StepOutcome> Step() override {
    TG_ASSIGN_OR_RETURN(const tg_trial trial, Call(options_.step));
    TG_ASSIGN_OR_RETURN(const auto batches,
                        SpanOf(trial.batches, trial.batch_count, "the array of batches"));
    TG_ASSIGN_OR_RETURN(const auto counters,
                        SpanOf(trial.counters, trial.counter_count, "the array of counters"));
    if (!std::isfinite(trial.loader_seconds) || trial.loader_seconds < 0) {
      return absl::InvalidArgumentError(
          absl::StrCat("loader_seconds cannot be ", trial.loader_seconds));
    }
    StepOutcome outcome = {.loader_wait = absl::Seconds(trial.loader_seconds)};
    for (const tg_batch_summary& batch : batches) {
      outcome.batches.push_back({batch.rows, batch.length, batch.tokens, batch.checksum});
    }
    for (const tg_counter& counter : counters) {
      TG_RETURN_IF_ERROR(NotNull(counter.name, "a counter's name"));
      outcome.counters[counter.name] = counter.value;
    }
    return outcome;
  }

  // The harness asks once, after the last step.
  std::optional<MemoryPeaks> peaks() override { return Stop(); }

 private:
  absl::StatusOr<tg_trial> Call(tg_status (*callback)(tg_trial*)) const {
    tg_trial trial = blank_;
    tg_status status = TG_OK;
    // An exception fails the run like any other error, so that the report says so.
    const tg_status thrown = Guard([&] {
      status = callback(&trial);
      return absl::OkStatus();
    });
    if (thrown != TG_OK) {
      status = thrown;
      trial.error = tg_last_error();
    }
    if (status == TG_OK) return trial;
    // The TG_* constants have the same numbers as Abseil's codes.
    return absl::Status(static_cast<absl::StatusCode>(status),
                        TextOf(trial.error, "the callback gave no reason"));
  }

  std::optional<MemoryPeaks> Stop() {
    if (std::exchange(stopped_, true) || options_.stop == nullptr) return std::nullopt;
    tg_trial trial = blank_;
    options_.stop(&trial);
    if (trial.peak_allocated == 0 && trial.peak_reserved == 0) return std::nullopt;
    return MemoryPeaks{Bytes(trial.peak_allocated), Bytes(trial.peak_reserved)};
  }

  const tg_throughput_options& options_;
  const tg_trial blank_;
  bool stopped_ = false;
};

absl::StatusOr<std::span<const char* const>> TextsOf(const char* const* first, size_t count,
                                                     const char* name) {
  TG_ASSIGN_OR_RETURN(const auto texts, SpanOf(first, count, name));
  for (const char* const text : texts) {
    if (text == nullptr) return IsNull(absl::StrCat("an element of ", name).c_str());
  }
  return texts;
}

absl::StatusOr<ThroughputOptions> OptionsOf(const tg_throughput_options& given) {
  TG_ASSIGN_OR_RETURN(const auto sizes,
                      SpanOf(given.batch_sizes, given.batch_size_count, "batch_sizes"));
  TG_ASSIGN_OR_RETURN(const auto names,
                      TextsOf(given.version_names, given.version_count, "version_names"));
  TG_ASSIGN_OR_RETURN(const auto versions,
                      TextsOf(given.versions, given.version_count, "versions"));
  ThroughputOptions options = {.output = std::string(TextOf(given.output)),
                               .batch_sizes = {sizes.begin(), sizes.end()},
                               .warmup = given.warmup,
                               .steps = given.steps,
                               .device = std::string(TextOf(given.device))};
  for (size_t i = 0; i < names.size(); ++i) options.versions[names[i]] = versions[i];
  options.versions["tidegate"] = kVersion;
  return options;
}

}  // namespace

tg_status tg_measure_throughput(const tg_throughput_options* options) {
  return Guard([=]() -> absl::Status {
    TG_RETURN_IF_ERROR(NotNull(options, "tg_throughput_options"));
    TG_ASSIGN_OR_RETURN(const tg_throughput_options given,
                        ReadStruct(options, "tg_throughput_options"));
    if (given.start == nullptr || given.step == nullptr) return IsNull("`start` or `step`");
    TG_ASSIGN_OR_RETURN(const ThroughputOptions checked, OptionsOf(given));
    TG_ASSIGN_OR_RETURN(const auto names, TextsOf(given.variants, given.variant_count, "variants"));
    std::vector<ThroughputVariant> variants;
    for (const char* const name : names) {
      const auto start = [&given,
                          name](int size) -> absl::StatusOr<std::unique_ptr<StepFunctions>> {
        auto trial = std::make_unique<Trial>(given, name, size);
        TG_RETURN_IF_ERROR(trial->Start());
        return trial;
      };
      variants.push_back({name, start});
    }
    return MeasureThroughput(variants, checked).status();
  });
}
