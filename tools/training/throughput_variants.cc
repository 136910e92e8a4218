#include "tidegate/tools/training/throughput_variants.h"

#include <memory>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "tidegate/base/clock.h"
#include "tidegate/base/status.h"
#include "tidegate/tools/cli/race_error.h"
#include "tidegate/training/loader.h"

namespace tidegate::tools {
namespace {

using Started = absl::StatusOr<std::unique_ptr<StepFunctions>>;

class TrainingSteps : public StepFunctions {
 public:
  TrainingSteps(std::unique_ptr<Session> session, bool resident)
      : session_(std::move(session)), resident_(resident) {}

  absl::StatusOr<StepOutcome> Step() override {
    const OffloadStats before = session_->builder().stats();
    TG_ASSIGN_OR_RETURN(const StepRecord record, session_->Step());
    TG_RETURN_IF_ERROR(session_->builder().Finish());
    TG_RETURN_IF_ERROR(FailOnRaces(session_->runtime()));
    const OffloadStats after = session_->builder().stats();
    // The builder offloads what does not fit, and that must not be reported as the resident speed.
    if (resident_ && after.stored > before.stored) {
      return absl::ResourceExhaustedError(absl::StrCat("the step does not fit the device's ",
                                                       session_->runtime().device_info().memory));
    }
    StepOutcome outcome = {.loader_wait = record.loader_wait,
                           .counters = {{"loss", record.result.loss},
                                        {"grad_norm", record.result.gradient_norm},
                                        {"loaded_bytes", (after.loaded - before.loaded).count()},
                                        {"stored_bytes", (after.stored - before.stored).count()}}};
    for (const StepRecord::Batch& batch : record.batches) {
      outcome.batches.push_back({batch.rows, batch.length, batch.tokens, batch.checksum});
    }
    return outcome;
  }

  void ResetPeaks() override { session_->runtime().pool().ResetPeaks(); }

  std::optional<MemoryPeaks> peaks() override {
    const MemoryStats stats = session_->runtime().pool().stats();
    return MemoryPeaks{.allocated = stats.peak_live, .reserved = stats.peak_reserved};
  }

 private:
  const std::unique_ptr<Session> session_;
  const bool resident_;
};

class LoaderSteps : public StepFunctions {
 public:
  LoaderSteps(std::unique_ptr<Loader> loader, int64_t batches_per_step)
      : loader_(std::move(loader)), batches_per_step_(batches_per_step) {}

  absl::StatusOr<StepOutcome> Step() override {
    StepOutcome outcome;
    const absl::Duration start = Clock::Monotonic().Now();
    while (std::ssize(outcome.batches) < batches_per_step_) {
      TG_ASSIGN_OR_RETURN(const LoadedBatch batch, loader_->Next());
      outcome.batches.push_back(
          {batch.tokens.rows, batch.tokens.length, batch.real_tokens, batch.checksum});
    }
    outcome.loader_wait = Clock::Monotonic().Now() - start;
    return outcome;
  }

 private:
  const std::unique_ptr<Loader> loader_;
  const int64_t batches_per_step_;
};

ThroughputVariant TrainingVariant(std::string name, Config config, SessionOptions options,
                                  bool resident) {
  return {std::move(name),
          [config = std::move(config), options = std::move(options),
           resident](int batch_size) mutable -> Started {
            config.batch_size = batch_size;
            TG_ASSIGN_OR_RETURN(std::unique_ptr<Session> session, Session::Open(config, options));
            TG_RETURN_IF_ERROR(session->LoadFirstWeights());
            // What loading took must not count towards the steps' peak.
            TG_RETURN_IF_ERROR(session->runtime().pool().Trim().status());
            return std::make_unique<TrainingSteps>(std::move(session), resident);
          }};
}

}  // namespace

ThroughputVariant EagerVariant(Config config, SessionOptions options) {
  config.step.weights = WeightPlacement::kDevice;
  config.step.activations = ActivationPlacement::kKeep;
  options.budget = Bytes::Unlimited();
  return TrainingVariant("eager", std::move(config), std::move(options), /*resident=*/true);
}

ThroughputVariant OffloadedVariant(Config config, SessionOptions options) {
  return TrainingVariant("offloaded", std::move(config), std::move(options), /*resident=*/false);
}

ThroughputVariant LoaderOnlyVariant(Config config, PinnedArena arena) {
  return {"loader_only",
          [config = std::move(config), arena = std::move(arena)](int batch_size) -> Started {
            TG_ASSIGN_OR_RETURN(LoaderOptions options, LoaderOptionsOf(config));
            options.batch_size = batch_size;
            TG_ASSIGN_OR_RETURN(std::unique_ptr<Loader> loader, Loader::Open(arena, options));
            return std::make_unique<LoaderSteps>(std::move(loader), config.gradient_accumulation);
          }};
}

}  // namespace tidegate::tools
