#include "tidegate/tools/training/session.h"

#include <algorithm>
#include <filesystem>
#include <string_view>
#include <system_error>

#include "absl/memory/memory.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "tidegate/base/clock.h"
#include "tidegate/base/status.h"
#include "tidegate/offload/plan.h"
#include "tidegate/tools/cli/budget_error.h"
#include "tidegate/training/gpt2/weights.h"

namespace tidegate::tools {
namespace {

// The config's limits keep these within an int.
int Narrow(int64_t setting) { return static_cast<int>(setting); }

absl::Status InKey(const absl::Status& status, const Config& config, std::string_view key) {
  return WithContext(status, absl::StrCat(config.Where(key), ": ", key));
}

absl::StatusOr<Gpt2Config> ReadModelConfig(const Config& config) {
  if (!config.checkpoint.empty()) {
    absl::StatusOr<Gpt2Config> model = Gpt2Config::Read(config.checkpoint);
    TG_RETURN_IF_ERROR(InKey(model.status(), config, "model.checkpoint"));
    return model;
  }
  Gpt2Config model{.n_layer = Narrow(config.n_layer),
                   .n_head = Narrow(config.n_head),
                   .n_embd = Narrow(config.n_embd),
                   .n_positions = Narrow(config.n_positions),
                   .vocab_size = Narrow(config.vocab_size)};
  TG_RETURN_IF_ERROR(WithContext(model.Check(), config.file));
  return model;
}

LoaderOptions MakeLoaderOptions(const Config& config, const Gpt2Config& model) {
  return {.path = config.data_path,
          .format = config.format,
          .order = config.order,
          .sequence_length = Narrow(config.sequence_length),
          .vocab_size = model.vocab_size,
          .end_token = config.end_token,
          .batch_size = Narrow(config.batch_size),
          .bucket_multiplier = Narrow(config.bucket_multiplier),
          .seed = static_cast<uint64_t>(config.seed),
          .data_epoch_offset = config.data_epoch_offset,
          .prefix_crop_probability = config.prefix_crop_probability,
          .prefix_crop_min_remaining_tokens = Narrow(config.prefix_crop_min_remaining_tokens),
          .num_workers = Narrow(config.num_workers)};
}

// The text between the last `before` and the next `after`, or nothing if either is missing.
std::string_view Between(std::string_view text, std::string_view before, std::string_view after) {
  const size_t start = text.rfind(before);
  if (start == std::string_view::npos) return {};
  text.remove_prefix(start + before.size());
  const size_t end = text.find(after);
  return end == std::string_view::npos ? std::string_view() : text.substr(0, end);
}

// The builder's BudgetTooSmall() advises a model's author. This gives the same error with advice
// for a user of the command. Any other status stays as it is.
absl::Status WithCommandAdvice(const absl::Status& status, const StepOptions& step,
                               Runtime& runtime) {
  uint64_t count = 0;
  if (!absl::IsResourceExhausted(status) ||
      !absl::SimpleAtoi(Between(Between(status.message(), "that works is ", ")"), "(", " bytes"),
                        &count)) {
    return status;
  }
  const Bytes smallest(count);
  const bool keeps_more =
      step.weights == WeightPlacement::kDevice || step.activations == ActivationPlacement::kKeep;
  const std::string cause =
      absl::StrCat(Between(status.message(), "too small: ", ". The smallest"),
                   keeps_more ? ", and the settings in [offload] keep more on the device" : "");
  const DeviceInfo& device = runtime.device_info();
  return smallest > device.memory ? DeviceTooSmall("the model", device, smallest, cause)
                                  : BudgetTooSmall(runtime.pool().budget().limit(), smallest, cause,
                                                   AdviseBudget(smallest));
}

}  // namespace

absl::StatusOr<Gpt2Config> ModelConfigOf(const Config& config) {
  TG_ASSIGN_OR_RETURN(Gpt2Config model, ReadModelConfig(config));
  if (config.sequence_length > model.n_positions) {
    return InKey(
        absl::InvalidArgumentError(absl::StrCat(
            config.sequence_length, " is more than the model's n_positions, ", model.n_positions)),
        config, "data.sequence_length");
  }
  if (config.end_token >= model.vocab_size) {
    return InKey(
        absl::InvalidArgumentError(absl::StrCat(
            *config.end_token, " is not below the model's vocab_size, ", model.vocab_size)),
        config, "data.end_token");
  }
  return model;
}

absl::StatusOr<LoaderOptions> LoaderOptionsOf(const Config& config) {
  TG_ASSIGN_OR_RETURN(const Gpt2Config model, ModelConfigOf(config));
  return MakeLoaderOptions(config, model);
}

absl::StatusOr<std::unique_ptr<Session>> Session::Open(const Config& config,
                                                       const SessionOptions& options) {
  TG_ASSIGN_OR_RETURN(const Gpt2Config model, ModelConfigOf(config));
  // The spill file is made only when it is first needed, which may be in a step.
  const std::string& spill_dir = config.step.offload.spill_dir;
  if (std::error_code error;
      !spill_dir.empty() && !std::filesystem::is_directory(spill_dir, error)) {
    return InKey(absl::InvalidArgumentError(absl::StrCat(spill_dir, " is not a folder")), config,
                 "offload.spill_dir");
  }
  std::unique_ptr<Session> session = absl::WrapUnique(new Session(config));
  TG_ASSIGN_OR_RETURN(
      session->runtime_,
      Runtime::Open(absl::EqualsIgnoreCase(options.device, "auto") ? "host" : options.device,
                    {.budget = options.budget, .check = options.check, .tracer = options.tracer}));
  TG_RETURN_IF_ERROR(session->OpenData(model));
  TG_RETURN_IF_ERROR(session->OpenModel(model));
  return session;
}

absl::Status Session::OpenData(const Gpt2Config& model) {
  absl::StatusOr<std::unique_ptr<Loader>> loader =
      Loader::Open(runtime_->arena(), MakeLoaderOptions(config_, model));
  TG_RETURN_IF_ERROR(InKey(loader.status(), config_, "data.path"));
  loader_ = *std::move(loader);
  int64_t batches = 0;
  if (__builtin_mul_overflow(config_.epochs, loader_->batches_per_epoch(), &batches)) {
    return InKey(absl::InvalidArgumentError("there are too many to count their batches"), config_,
                 "training.epochs");
  }
  schedule_ = {
      .max_steps = config_.max_steps.value_or((batches - 1) / config_.gradient_accumulation + 1),
      .warmup_steps = config_.warmup_steps,
      .lr_decay_steps = config_.lr_decay_steps,
      .min_lr_ratio = config_.min_lr_ratio};
  return absl::OkStatus();
}

absl::Status Session::OpenModel(const Gpt2Config& model) {
  TG_ASSIGN_OR_RETURN(model_, Gpt2::Create(*runtime_, model,
                                           {.precision = config_.step.precision,
                                            .max_rows = Narrow(config_.batch_size),
                                            .max_length = Narrow(config_.sequence_length),
                                            .threads = config_.step.threads}));
  // The builder plans for the deepest that the model will be.
  model_->set_depth(Narrow(config_.recurrent_steps));
  absl::StatusOr<std::unique_ptr<StepBuilder>> builder =
      StepBuilder::Create(*runtime_, *model_, config_.step);
  TG_RETURN_IF_ERROR(WithCommandAdvice(builder.status(), config_.step, *runtime_));
  builder_ = *std::move(builder);
  return absl::OkStatus();
}

absl::Status Session::LoadFirstWeights() {
  if (config_.checkpoint.empty()) {
    return InitializeGpt2(*model_, *builder_, static_cast<uint64_t>(config_.seed));
  }
  return LoadGpt2(*model_, *builder_, config_.checkpoint);
}

int64_t Session::BatchesIn(int64_t steps) const {
  const int64_t batches = steps * config_.gradient_accumulation;
  // The step that ends the last epoch takes only what is left of it.
  const bool last = !config_.max_steps && steps == schedule_.max_steps;
  return last ? config_.epochs * loader_->batches_per_epoch() : batches;
}

absl::Status Session::Seek(Progress progress) {
  TG_RETURN_IF_ERROR(loader_->Seek(progress.batches));
  progress_ = progress;
  return absl::OkStatus();
}

absl::StatusOr<StepRecord> Session::Step() {
  const int64_t step = progress_.steps;
  StepRecord record{.step = step,
                    .learning_rate = config_.learning_rate * LearningRateFactor(step, schedule_)};
  // A step that failed has taken its batches.
  if (loader_->position() != progress_.batches) TG_RETURN_IF_ERROR(Seek(progress_));

  const int64_t count =
      std::min(config_.gradient_accumulation, BatchesIn(step + 1) - progress_.batches);
  std::vector<LoadedBatch> loaded;
  const absl::Duration start = Clock::Monotonic().Now();
  while (std::ssize(loaded) < count) {
    TG_ASSIGN_OR_RETURN(LoadedBatch batch, loader_->Next());
    loaded.push_back(std::move(batch));
  }
  record.loader_wait = Clock::Monotonic().Now() - start;

  std::vector<MicroBatch> batches;
  for (const LoadedBatch& batch : loaded) {
    batches.push_back({.data = &batch.tokens, .tokens = batch.real_tokens});
    record.batches.push_back(
        {batch.tokens.rows, batch.tokens.length, batch.real_tokens, batch.checksum});
  }
  model_->set_depth(Narrow(RecurrentDepth(step, {.target = config_.recurrent_steps,
                                                 .start = config_.recurrent_steps_start,
                                                 .ramp = config_.recurrent_steps_ramp})));
  TG_ASSIGN_OR_RETURN(record.result, builder_->Step(batches, record.learning_rate));
  progress_ = {.steps = step + 1, .batches = loader_->position()};
  return record;
}

}  // namespace tidegate::tools
