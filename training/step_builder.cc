#include "tidegate/training/step_builder.h"

#include <utility>

#include "absl/memory/memory.h"
#include "absl/strings/str_cat.h"
#include "tidegate/training/internal/step_runner.h"

namespace tidegate {

using internal::StepRunner;
using internal::StoredParameter;

absl::StatusOr<std::unique_ptr<StepBuilder>> StepBuilder::Create(Runtime& runtime,
                                                                 TrainableModel& model,
                                                                 const StepOptions& options) {
  TG_ASSIGN_OR_RETURN(std::unique_ptr<StepRunner> runner,
                      StepRunner::Create(runtime, model, options));
  return absl::WrapUnique(new StepBuilder(std::move(runner)));
}

StepBuilder::StepBuilder(std::unique_ptr<StepRunner> runner) : runner_(std::move(runner)) {}

StepBuilder::~StepBuilder() = default;

absl::StatusOr<StepResult> StepBuilder::Step(std::span<const MicroBatch> batches,
                                             double learning_rate) {
  return runner_->Step(batches, learning_rate);
}

absl::Status StepBuilder::Finish() { return runner_->Finish(); }

absl::Status StepBuilder::Import(size_t parameter, StateKind kind,
                                 absl::FunctionRef<absl::Status(std::span<float>)> source) {
  TG_ASSIGN_OR_RETURN(StoredParameter* const stored, runner_->Find(parameter));
  TG_RETURN_IF_ERROR(runner_->store().Apply(*stored));
  return runner_->io().Import(*stored, kind, source);
}

absl::Status StepBuilder::Export(size_t parameter, StateKind kind,
                                 absl::FunctionRef<absl::Status(std::span<const float>)> sink) {
  TG_ASSIGN_OR_RETURN(StoredParameter* const stored, runner_->Find(parameter));
  TG_RETURN_IF_ERROR(runner_->store().Apply(*stored));
  return runner_->io().Export(*stored, kind, sink);
}

absl::StatusOr<int64_t> StepBuilder::updates(size_t parameter) const {
  TG_ASSIGN_OR_RETURN(const StoredParameter* const stored, runner_->Find(parameter));
  return stored->updates;
}

absl::Status StepBuilder::SetUpdates(size_t parameter, int64_t updates) {
  if (updates < 0)
    return absl::InvalidArgumentError(
        absl::StrCat("a parameter cannot have had ", updates, " updates"));
  TG_ASSIGN_OR_RETURN(StoredParameter* const stored, runner_->Find(parameter));
  stored->updates = updates;
  return absl::OkStatus();
}

const StepOptions& StepBuilder::options() const { return runner_->options(); }

OffloadStats StepBuilder::stats() const { return runner_->store().offloader().stats(); }

absl::StatusOr<Verdict> StepBuilder::verdict() const {
  return runner_->store().offloader().verdict();
}

}  // namespace tidegate
