#include "tidegate/training/internal/step_program.h"

#include <algorithm>
#include <initializer_list>
#include <set>
#include <utility>

#include "absl/strings/str_cat.h"
#include "tidegate/base/internal/quote.h"

namespace tidegate::internal {
namespace {

void Append(std::vector<StorageId>& to, std::initializer_list<Temporary> temporaries) {
  for (const Temporary& temporary : temporaries) {
    if (temporary) to.push_back(*temporary);
  }
}

}  // namespace

std::vector<UnitUse> StepProgram::Order(size_t micro_batches) const {
  std::vector<UnitUse> order;
  for (size_t batch = 0; batch < micro_batches; ++batch) {
    for (const StageProgram& stage : stages) {
      for (const StoredParameter* parameter :
           batch == 0 ? std::span(stage.first_used) : std::span<StoredParameter* const>()) {
        for (const StateSlice& slice : parameter->slices) order.emplace_back(slice.update);
      }
      if (&stage != &stages.back()) order.emplace_back(stage.forward.unit);
    }
    for (size_t index = stages.size(); index-- > first_backward;)
      order.emplace_back(stages[index].backward.unit);
  }
  return order;
}

absl::StatusOr<StepProgram> ProgramMaker::Make(const std::vector<Stage>& stages) {
  if (stages.empty()) return absl::InvalidArgumentError("the model has no stages");
  StepProgram program;
  TG_RETURN_IF_ERROR(AssignParameters(stages, program));
  for (size_t index = 0; index < stages.size(); ++index) {
    TG_RETURN_IF_ERROR(AssignTemporaries(stages, index, program));
    StageProgram& stage = program.stages[index];
    const bool last = index + 1 == stages.size();
    if (!last)
      TG_RETURN_IF_ERROR(
          AddUnit("forward of " + stages[index].name, stage, false, last, stage.forward));
    if (index < program.first_backward) continue;
    TG_RETURN_IF_ERROR(
        AddUnit("backward of " + stages[index].name, stage, true, last, stage.backward));
  }
  return program;
}

absl::Status ProgramMaker::AssignParameters(const std::vector<Stage>& stages,
                                            StepProgram& program) {
  for (const Stage& stage : stages) {
    StageProgram& assigned = program.stages.emplace_back();
    for (const size_t index : stage.parameters) {
      if (index >= store_.size()) {
        return absl::InvalidArgumentError(absl::StrCat("stage ", Quote(stage.name),
                                                       " names parameter ", index,
                                                       ", but the model has ", store_.size()));
      }
      assigned.parameters.push_back(&store_[index]);
    }
  }
  std::set<const StoredParameter*> earlier;
  std::set<const StoredParameter*> later;
  for (size_t index = 0; index < stages.size(); ++index) {
    StageProgram& rising = program.stages[index];
    StageProgram& falling = program.stages[stages.size() - 1 - index];
    for (StoredParameter* parameter : rising.parameters) {
      if (parameter->trainable() && earlier.insert(parameter).second)
        rising.first_used.push_back(parameter);
    }
    for (StoredParameter* parameter : falling.parameters) {
      if (parameter->trainable() && later.insert(parameter).second)
        falling.last_used.push_back(parameter);
    }
    if (earlier.empty()) program.first_backward = index + 1;
  }
  if (earlier.empty()) return absl::InvalidArgumentError("no stage has a trainable parameter");
  return absl::OkStatus();
}

absl::Status ProgramMaker::AssignTemporaries(const std::vector<Stage>& stages, size_t index,
                                             StepProgram& program) {
  const Stage& sizes = stages[index];
  StageProgram& stage = program.stages[index];
  StageLease& forward = stage.forward;
  StageLease& backward = stage.backward;
  const bool last = index + 1 == stages.size();
  const bool has_backward = index >= program.first_backward;
  stage.recomputes = recompute_ && has_backward && !last && sizes.saved > Bytes();
  const bool keeps_saved = has_backward && !last && !stage.recomputes;

  if (index > 0) forward.input = program.stages[index - 1].forward.output;
  TG_ASSIGN_OR_RETURN(forward.output, Find("output", index, last ? Bytes() : sizes.output));
  TG_ASSIGN_OR_RETURN(forward.saved, keeps_saved ? Find("activations", index, sizes.saved)
                                                 : Find("passing activations", 0, sizes.saved));
  TG_ASSIGN_OR_RETURN(forward.scratch, Find("scratch", 0, sizes.scratch));
  Append(forward.dead, {forward.scratch, keeps_saved ? Temporary() : forward.saved,
                        has_backward ? Temporary() : forward.input});
  if (!has_backward) return absl::OkStatus();
  Append(program.kept, {forward.input, keeps_saved ? forward.saved : Temporary()});

  backward = {.input = forward.input, .saved = forward.saved, .scratch = forward.scratch};
  TG_ASSIGN_OR_RETURN(backward.output,
                      Find("recomputed output", 0, stage.recomputes ? sizes.output : Bytes()));
  // Two buffers alternate, since a stage reads one while it writes the other.
  TG_ASSIGN_OR_RETURN(backward.output_gradient,
                      Find("gradient of an output", index % 2, last ? Bytes() : sizes.output));
  if (index > program.first_backward)
    backward.input_gradient = program.stages[index - 1].backward.output_gradient;
  size_t sums = 1;
  for (const StoredParameter& parameter : store_.distinct())
    sums = std::max(sums, parameter.trainable() ? AdamW::PartialSums(parameter.count) : 0);
  TG_ASSIGN_OR_RETURN(const Temporary results, Find("sums", 0, Bytes(sizeof(double)) * sums));
  backward.results = results.value_or(StorageId{});
  Append(backward.dead, {backward.input, backward.saved, backward.scratch, backward.output,
                         backward.output_gradient, backward.results});
  return absl::OkStatus();
}

absl::Status ProgramMaker::AddUnit(std::string name, const StageProgram& stage, bool backward,
                                   bool last, StageLease& lease) {
  Unit unit = {std::move(name)};
  for (const StoredParameter* parameter : stage.parameters) {
    const bool changes = parameter->role == ParameterInfo::Role::kBuffer && (!backward || last);
    (changes ? unit.writes : unit.reads).push_back(parameter->value);
    if (backward && parameter->trainable()) unit.writes.push_back(parameter->gradient);
  }
  // A backward may overwrite the saved activations. They are discarded afterwards, so leasing them
  // to write costs no transfer.
  Append(unit.reads, {lease.input, lease.output_gradient});
  Append(unit.writes, {lease.output, lease.saved, lease.scratch, lease.input_gradient});
  if (backward) unit.writes.push_back(lease.results);
  TG_ASSIGN_OR_RETURN(lease.unit, store_.offloader().AddUnit(std::move(unit)));
  return absl::OkStatus();
}

absl::StatusOr<Temporary> ProgramMaker::Find(const char* kind, size_t place, Bytes size) {
  if (size == Bytes()) return Temporary();
  const auto key = std::tuple(std::string(kind), place, size);
  if (!temporaries_.contains(key)) {
    TG_ASSIGN_OR_RETURN(const StorageId storage,
                        store_.offloader().AddStorage(absl::StrCat(kind, " ", place), size));
    temporaries_[key] = storage;
  }
  return temporaries_[key];
}

}  // namespace tidegate::internal
