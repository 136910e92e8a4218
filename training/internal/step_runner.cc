#include "tidegate/training/internal/step_runner.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "tidegate/training/internal/placement.h"

namespace tidegate::internal {
namespace {

constexpr Bytes kDouble(sizeof(double));

absl::StatusOr<int64_t> CountTokens(std::span<const MicroBatch> batches) {
  int64_t tokens = 0;
  for (const MicroBatch& batch : batches) {
    if (batch.tokens < 0 || __builtin_add_overflow(tokens, batch.tokens, &tokens)) {
      return absl::InvalidArgumentError(
          absl::StrCat("a micro-batch cannot have ", batch.tokens, " tokens"));
    }
  }
  if (tokens == 0)
    return absl::InvalidArgumentError("the step's batch has no tokens, so it has no loss");
  return tokens;
}

absl::StatusOr<double> Sum(const HostBuffer& doubles) {
  TG_ASSIGN_OR_RETURN(const ReadView view, doubles.ReadOnHost());
  const auto* const first = reinterpret_cast<const double*>(view.data());
  return std::accumulate(first, first + (view.size() / kDouble), 0.0);
}

}  // namespace

absl::StatusOr<std::unique_ptr<StepRunner>> StepRunner::Create(Runtime& runtime,
                                                               TrainableModel& model,
                                                               const StepOptions& asked) {
  TG_RETURN_IF_ERROR(CheckOptimizer(asked.optimizer));
  TG_ASSIGN_OR_RETURN(StepOptions options, ChoosePlacement(runtime, model, asked));
  TG_ASSIGN_OR_RETURN(const Stream stream, runtime.NewStream("compute"));
  absl::Cleanup retire = [&] { runtime.sync().Retire(stream).IgnoreError(); };
  TG_ASSIGN_OR_RETURN(auto store,
                      ParameterStore::Create(runtime, stream, model.parameters(), options));
  std::move(retire).Cancel();
  // Only a placement that the caller asked for is held on the device. An automatic one is not, so
  // that the budget can still be lowered later.
  const Holds holds = {.weights = asked.weights == WeightPlacement::kDevice,
                       .activations = asked.activations == ActivationPlacement::kKeep};
  auto runner = std::make_unique<StepRunner>(runtime, model, stream, std::move(store),
                                             std::move(options), holds);
  TG_RETURN_IF_ERROR(runner->Prepare(1).status());
  TG_RETURN_IF_ERROR(runner->offloader_.plan().status());
  return runner;
}

StepRunner::StepRunner(Runtime& runtime, TrainableModel& model, const Stream& stream,
                       std::unique_ptr<ParameterStore> store, StepOptions options, Holds holds)
    : runtime_(runtime),
      model_(model),
      stream_(stream),
      store_(std::move(store)),
      offloader_(store_->offloader()),
      options_(std::move(options)),
      holds_(holds),
      io_(runtime.shared_sync(), stream, offloader_),
      maker_(*store_, options_.activations == ActivationPlacement::kRecompute) {}

StepRunner::~StepRunner() { runtime_.sync().Retire(stream_).IgnoreError(); }

absl::StatusOr<StoredParameter*> StepRunner::Find(size_t parameter) {
  if (parameter < store_->size()) return &(*store_)[parameter];
  return absl::InvalidArgumentError(
      absl::StrCat("there is no parameter ", parameter, ": the model has ", store_->size()));
}

// Everything is held in one call, so that the budget which an error suggests is enough for all of
// it.
absl::Status StepRunner::Hold(const StepProgram& program) {
  std::vector<StorageId> storages;
  if (holds_.activations) storages = program.kept;
  for (const StoredParameter& parameter : store_->distinct()) {
    if (holds_.weights && programs_.empty() && parameter.trainable())
      storages.insert(storages.end(), {parameter.value, parameter.gradient});
  }
  if (storages.empty()) return absl::OkStatus();
  // The offloader holds every unit of a name, even one that it has refused before.
  const std::string name = absl::StrCat("kept weights and activations ", holds_asked_++);
  TG_RETURN_IF_ERROR(offloader_.AddUnit({.name = name, .writes = std::move(storages)}).status());
  return offloader_.Hold(name);
}

absl::StatusOr<const StepProgram*> StepRunner::Prepare(size_t micro_batches) {
  std::vector<Stage> stages = model_.stages();
  auto known = programs_.find(stages);
  if (known == programs_.end()) {
    TG_ASSIGN_OR_RETURN(StepProgram made, maker_.Make(stages));
    // The order is set first, because it decides whether the hold fits.
    ordered_program_ = nullptr;
    TG_RETURN_IF_ERROR(offloader_.SetOrder(made.Order(micro_batches)));
    TG_RETURN_IF_ERROR(Hold(made));
    known = programs_.emplace(std::move(stages), std::move(made)).first;
  }
  const StepProgram& program = known->second;
  if (&program == ordered_program_ && micro_batches == ordered_batches_) return &program;
  ordered_program_ = nullptr;
  TG_RETURN_IF_ERROR(offloader_.SetOrder(program.Order(micro_batches)));
  ordered_batches_ = micro_batches;
  return ordered_program_ = &program;
}

absl::StatusOr<StepResult> StepRunner::Step(std::span<const MicroBatch> batches,
                                            double learning_rate) {
  if (!std::isfinite(learning_rate) || learning_rate < 0) {
    return absl::InvalidArgumentError(absl::StrCat("the learning rate cannot be ", learning_rate));
  }
  TG_ASSIGN_OR_RETURN(const int64_t tokens, CountTokens(batches));
  TG_ASSIGN_OR_RETURN(const StepProgram* const program, Prepare(batches.size()));
  std::vector<std::pair<StorageId, std::vector<std::byte>>> buffers;
  for (const StoredParameter& parameter : store_->distinct()) {
    if (!parameter.has_value) return NoValue(parameter);
    if (parameter.role != ParameterInfo::Role::kBuffer) continue;
    auto& [storage, bytes] = buffers.emplace_back(parameter.value, parameter.count * sizeof(float));
    TG_RETURN_IF_ERROR(offloader_.Read(storage, bytes));
  }

  absl::StatusOr<StepResult> result = ComputeGradients(*program, batches, tokens);
  if (!result.ok()) {
    // Wait for the submitted work, which may still use the batches. Errors from this are ignored,
    // since the first error says more.
    runtime_.sync().HostWait(stream_).IgnoreError();
    for (const auto& [storage, bytes] : buffers) offloader_.Write(storage, bytes).IgnoreError();
    offloader_.EndPass().IgnoreError();
    return result;
  }
  const float clip_factor = ClipFactor(result->gradient_norm, options_.optimizer.gradient_clip);
  for (const StageProgram& stage : program->stages) {
    for (StoredParameter* parameter : stage.first_used)
      TG_RETURN_IF_ERROR(store_->Commit(*parameter, learning_rate, clip_factor));
  }
  return result;
}

absl::StatusOr<StepResult> StepRunner::ComputeGradients(const StepProgram& program,
                                                        std::span<const MicroBatch> batches,
                                                        int64_t tokens) {
  Progress progress = {program, static_cast<float>(1.0 / static_cast<double>(tokens))};
  size_t squares = 0;
  for (const StageProgram& stage : program.stages) {
    for (const StoredParameter* parameter : stage.first_used)
      squares += AdamW::PartialSums(parameter->count);
  }
  TG_ASSIGN_OR_RETURN(progress.losses, runtime_.NewHostBuffer(kDouble * batches.size(), "losses"));
  TG_ASSIGN_OR_RETURN(progress.squares,
                      runtime_.NewHostBuffer(kDouble * squares, "sums of squares"));

  const size_t count = program.stages.size();
  for (size_t batch = 0; batch < batches.size(); ++batch) {
    for (size_t index = 0; index < count; ++index) {
      for (StoredParameter* parameter : program.stages[index].first_used)
        TG_RETURN_IF_ERROR(store_->Apply(*parameter));
      if (index + 1 < count) TG_RETURN_IF_ERROR(Forward(progress, index, batches[batch].data));
    }
    TG_RETURN_IF_ERROR(
        store_->ApplyAll());  // Those that the last step used, and this one does not.
    for (size_t index = count; index-- > program.first_backward;)
      TG_RETURN_IF_ERROR(Backward(progress, index, batches, batch));
  }
  TG_RETURN_IF_ERROR(runtime_.sync().HostWait(stream_));
  TG_ASSIGN_OR_RETURN(const double loss_sum, Sum(progress.losses));
  TG_ASSIGN_OR_RETURN(const double sum_of_squares, Sum(progress.squares));
  const StepResult result = {loss_sum / static_cast<double>(tokens), std::sqrt(sum_of_squares),
                             tokens};
  if (std::isfinite(result.loss) && std::isfinite(result.gradient_norm)) return result;
  return absl::OutOfRangeError(absl::StrCat(
      "the step is not finite: its loss is ", result.loss, " and its gradient norm ",
      result.gradient_norm, ". Nothing was updated. Lower the learning rate, or check the data."));
}

StageCall StepRunner::CallOf(const StageProgram& stage, const StageLease& memory,
                             const Lease& lease) {
  call_parameters_.clear();
  for (const StoredParameter* parameter : stage.parameters) {
    // The cast is safe: the model changes only buffers, and those are leased to write.
    call_parameters_.push_back({const_cast<std::byte*>(lease.bytes(parameter->value).data())});
  }
  const auto read = [&](Temporary storage) {
    return storage ? lease.bytes(*storage).data() : nullptr;
  };
  const auto write = [&](Temporary storage) {
    return storage ? lease.mutable_bytes(*storage).data() : nullptr;
  };
  return {.stream = stream_,
          .parameters = call_parameters_,
          .input = read(memory.input),
          .saved = write(memory.saved),
          .scratch = write(memory.scratch),
          .output = write(memory.output),
          .output_gradient = read(memory.output_gradient),
          .input_gradient = write(memory.input_gradient)};
}

absl::Status StepRunner::Forward(const Progress& progress, size_t index, const void* batch) {
  const StageProgram& stage = progress.program.stages[index];
  TG_ASSIGN_OR_RETURN(const Lease lease, offloader_.Acquire(stage.forward.unit, stream_));
  StageCall call = CallOf(stage, stage.forward, lease);
  call.stage = index;
  call.batch = batch;
  TG_RETURN_IF_ERROR(model_.Forward(call));
  return DiscardDead(stage.forward);
}

absl::Status StepRunner::Backward(Progress& progress, size_t index,
                                  std::span<const MicroBatch> batches, size_t batch) {
  const StageProgram& stage = progress.program.stages[index];
  Backend& backend = runtime_.backend();
  TG_ASSIGN_OR_RETURN(const Lease lease, offloader_.Acquire(stage.backward.unit, stream_));
  const auto gradient_of = [&](const StoredParameter* parameter) {
    return std::span(reinterpret_cast<float*>(lease.mutable_bytes(parameter->gradient).data()),
                     parameter->count);
  };
  StageCall call = CallOf(stage, stage.backward, lease);
  call.stage = index;
  call.batch = batches[batch].data;
  if (stage.recomputes) {
    StageCall again = call;
    again.recomputing = true;
    again.output_gradient = again.input_gradient = nullptr;
    TG_RETURN_IF_ERROR(model_.Forward(again));
    call.output = nullptr;
  }

  for (const StoredParameter* parameter : stage.last_used) {
    if (batch > 0 || parameter->count == 0) continue;
    const std::span<float> gradient = gradient_of(parameter);
    TG_RETURN_IF_ERROR(backend.Fill(stream_.handle(), gradient.data(), std::byte{0},
                                    Bytes(gradient.size_bytes())));
  }
  for (size_t i = 0; i < stage.parameters.size(); ++i) {
    if (stage.parameters[i]->trainable())
      call_parameters_[i].gradient = gradient_of(stage.parameters[i]).data();
  }
  auto* const results =
      reinterpret_cast<double*>(lease.mutable_bytes(stage.backward.results).data());
  if (index + 1 == progress.program.stages.size()) {
    call.loss_sum = results;
    call.loss_scale = progress.loss_scale;
  }
  TG_RETURN_IF_ERROR(model_.Backward(call));
  if (call.loss_sum != nullptr) TG_RETURN_IF_ERROR(Download(progress.losses, batch, results, 1));

  // Sum the squares now, while each gradient that has just become final is still on the device.
  for (const StoredParameter* parameter : stage.first_used) {
    const size_t count = AdamW::PartialSums(parameter->count);
    if (batch + 1 < batches.size() || count == 0) continue;
    TG_RETURN_IF_ERROR(
        store_->adamw().SumSquares(backend, stream_.handle(), gradient_of(parameter), results));
    TG_RETURN_IF_ERROR(Download(
        progress.squares, std::exchange(progress.squares_filled, progress.squares_filled + count),
        results, count));
  }
  return DiscardDead(stage.backward);
}

absl::Status StepRunner::Download(const HostBuffer& to, size_t first, const double* from,
                                  size_t count) {
  TG_ASSIGN_OR_RETURN(const WriteView view, to.Write(stream_));
  return runtime_.backend().Copy(stream_.handle(), view.data() + (first * sizeof(double)), from,
                                 kDouble * count);
}

absl::Status StepRunner::DiscardDead(const StageLease& memory) {
  for (const StorageId storage : memory.dead) TG_RETURN_IF_ERROR(offloader_.Discard(storage));
  return absl::OkStatus();
}

absl::Status StepRunner::Finish() {
  TG_RETURN_IF_ERROR(store_->ApplyAll());
  return runtime_.sync().HostWait(stream_);
}

}  // namespace tidegate::internal
