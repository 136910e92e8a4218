#include "tidegate/tools/training/train_command.h"

#include <algorithm>
#include <memory>
#include <optional>
#include <string>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "tidegate/base/clock.h"
#include "tidegate/base/status.h"
#include "tidegate/tools/cli/race_error.h"
#include "tidegate/tools/cli/recording.h"
#include "tidegate/tools/cli/terminal.h"
#include "tidegate/tools/training/config_keys.h"
#include "tidegate/tools/training/interrupt.h"
#include "tidegate/tools/training/run_checkpoint.h"
#include "tidegate/tools/training/run_folder.h"
#include "tidegate/tools/training/session.h"
#include "tidegate/training/gpt2/weights.h"

namespace tidegate::tools {
namespace {

// Always writes a point or an exponent, so that a script reads every line as the same type.
std::string JsonReal(double value) {
  const std::string text = ExactText(value);
  return text.find_first_of(".e") == std::string::npos ? text + ".0" : text;
}

std::string MetricsLine(const StepRecord& record) {
  return absl::StrFormat(R"({"step":%d,"loss":%s,"learning_rate":%s,"grad_norm":%s,"tokens":%d})",
                         record.step, JsonReal(record.result.loss), JsonReal(record.learning_rate),
                         JsonReal(record.result.gradient_norm), record.result.tokens);
}

// Runs a session's steps, and writes their metrics and checkpoints to the run's folder.
class Trainer {
 public:
  // REQUIRES: the folder's checkpoint holds the session's present state.
  Trainer(Session& session, RunFolder& folder)
      : session_(session), folder_(folder), first_(steps()), saved_(first_) {}

  // Trains until `end` steps of the run are done, or until Ctrl-C.
  absl::Status TrainUntil(int64_t end);
  absl::StatusOr<Report> Describe(const TrainArguments& arguments) const;

 private:
  int64_t steps() const { return session_.progress().steps; }
  double tokens_per_second() const {
    return tokens_ == 0 ? 0 : static_cast<double>(tokens_) / absl::ToDoubleSeconds(time_);
  }

  absl::Status Step(ProgressBar& bar, int64_t end);
  absl::Status Save();
  absl::Status Stopped(const absl::Status& cause) const;

  Session& session_;
  RunFolder& folder_;
  // How many steps were done when this process began, and how many the checkpoint holds.
  const int64_t first_;
  int64_t saved_;
  // These cover only the steps that this process took. The time leaves out loading and saving.
  int64_t tokens_ = 0;
  absl::Duration time_;
  std::optional<double> first_loss_;
  double last_loss_ = 0;
};

absl::Status Trainer::Step(ProgressBar& bar, int64_t end) {
  const absl::Duration start = Clock::Monotonic().Now();
  const absl::StatusOr<StepRecord> record = session_.Step();
  time_ += Clock::Monotonic().Now() - start;
  if (!record.ok()) {
    // The steps before it are sound. If they cannot be saved, the older checkpoint stays.
    Save().IgnoreError();
    return WithContext(record.status(), absl::StrCat("step ", steps()));
  }
  tokens_ += record->result.tokens;
  last_loss_ = record->result.loss;
  first_loss_ = first_loss_.value_or(last_loss_);
  bar.Update(static_cast<double>(steps()) / static_cast<double>(end),
             absl::StrFormat("loss %.4f, %.0f tokens/s", last_loss_, tokens_per_second()));
  return folder_.AppendMetrics(MetricsLine(*record));
}

absl::Status Trainer::Save() {
  if (saved_ == steps()) return absl::OkStatus();
  const absl::Duration start = Clock::Monotonic().Now();
  TG_RETURN_IF_ERROR(session_.builder().Finish());
  time_ += Clock::Monotonic().Now() - start;
  // Weights that a race may have spoilt must not replace good ones.
  TG_RETURN_IF_ERROR(FailOnRaces(session_.runtime()));
  TG_RETURN_IF_ERROR(folder_.SyncMetrics());
  TG_RETURN_IF_ERROR(SaveCheckpoint(session_, folder_.checkpoint()));
  saved_ = steps();
  return absl::OkStatus();
}

absl::Status Trainer::Stopped(const absl::Status& cause) const {
  // kOutOfRange is a loss that is not finite. A resume would meet it again, since it may not change
  // the learning rate or the data.
  const char* const advice = absl::IsOutOfRange(cause)
                                 ? "; --resume would fail in the same way, so start a new run."
                                 : "; --resume goes on from it.";
  return {cause.code(), absl::StrCat(cause.message(), cause.message().ends_with('.') ? "" : ".",
                                     " The checkpoint in ", folder_.path(), " holds ",
                                     Count(static_cast<uint64_t>(saved_), "step"), advice)};
}

absl::Status Trainer::TrainUntil(int64_t end) {
  const DeferInterrupt interrupt;
  ProgressBar bar("training");
  const int64_t every = session_.config().checkpoint_every;
  absl::Status status;
  while (status.ok() && steps() < end && !DeferInterrupt::requested()) {
    status = Step(bar, end);
    if (status.ok() && every > 0 && steps() % every == 0) status = Save();
  }
  if (status.ok()) status = Save();
  if (status.ok()) status = SaveGpt2(session_.model(), session_.builder(), folder_.path());
  if (status.ok()) status = FailOnRaces(session_.runtime());
  if (status.ok() && steps() < end) status = absl::CancelledError("interrupted");
  return status.ok() ? status : Stopped(status);
}

absl::StatusOr<Report> Trainer::Describe(const TrainArguments& arguments) const {
  Runtime& runtime = session_.runtime();
  const Bytes peak = runtime.pool().stats().peak_reserved;
  const double seconds = absl::ToDoubleSeconds(time_);
  const int64_t total = session_.schedule().max_steps;

  Report report = Report::For(runtime.device_info(), runtime.device_note());
  report.fields["steps"] = static_cast<uint64_t>(steps());
  report.fields["first_step"] = static_cast<uint64_t>(first_);
  report.fields["finished"] = steps() == total;
  report.fields["seconds"] = seconds;
  report.fields["tokens_per_second"] = tokens_per_second();
  report.fields["peak_device_bytes"] = peak.count();
  report.fields["peak_host_bytes"] = runtime.arena().stats().peak_reserved.count();

  report.lines.emplace_back(
      "steps", absl::StrCat(steps(), " of ", total,
                            first_ == 0 ? "" : absl::StrCat(", resumed after ", first_),
                            steps() == total ? "" : "; --resume goes on"));
  if (first_loss_) {
    report.fields["loss"] = last_loss_;
    report.lines.emplace_back(
        "loss", absl::StrFormat("%.4f at first, %s at last", *first_loss_, ExactText(last_loss_)));
    report.lines.emplace_back(
        "time", absl::StrFormat("%.2f s, %.0f tokens a second", seconds, tokens_per_second()));
  }
  report.lines.emplace_back(
      "memory", absl::StrFormat("at most %v on the device (budget %v)", peak, arguments.budget));
  TG_ASSIGN_OR_RETURN(const Verdict verdict, session_.builder().verdict());
  report.AddVerdict(verdict);
  report.lines.emplace_back("saved in", folder_.path());
  report.AddCheck(runtime.checker() != nullptr);
  return report;
}

absl::StatusOr<Report> Run(const TrainArguments& arguments, const Config& config,
                           const std::optional<Tracer>& tracer) {
  std::unique_ptr<RunFolder> folder;
  if (arguments.resume) {
    TG_ASSIGN_OR_RETURN(folder, RunFolder::Reopen(arguments.output));
  } else {
    TG_RETURN_IF_ERROR(RunFolder::CheckUnused(arguments.output));
  }
  TG_ASSIGN_OR_RETURN(
      const std::unique_ptr<Session> session,
      Session::Open(config, {arguments.device, arguments.budget, arguments.check, tracer}));
  if (arguments.resume) {
    TG_RETURN_IF_ERROR(RestoreCheckpoint(*session, folder->checkpoint()));
    TG_RETURN_IF_ERROR(folder->RewindTo(session->progress().steps));
  } else {
    // The folder comes last, so that bad input leaves nothing behind.
    TG_RETURN_IF_ERROR(session->LoadFirstWeights());
    TG_ASSIGN_OR_RETURN(folder, RunFolder::Create(arguments.output));
    TG_RETURN_IF_ERROR(SaveCheckpoint(*session, folder->checkpoint()));
  }
  Trainer trainer(*session, *folder);
  const int64_t total = session->schedule().max_steps;
  TG_RETURN_IF_ERROR(trainer.TrainUntil(std::min(total, arguments.stop_after.value_or(total))));
  return trainer.Describe(arguments);
}

}  // namespace

absl::StatusOr<Report> RunTrain(const TrainArguments& arguments) {
  TG_ASSIGN_OR_RETURN(const Config config, ReadConfig(arguments.config));
  const RunPaths paths{
      .files = {arguments.config, config.data_path, arguments.output + "/metrics.jsonl"},
      .output_folder = arguments.output};
  return RunAndRecord(arguments, paths, [&](const std::optional<Tracer>& tracer) {
    return Run(arguments, config, tracer);
  });
}

}  // namespace tidegate::tools
