#include "tidegate/training/internal/parameter_store.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "tidegate/base/internal/quote.h"
#include "tidegate/training/parameter_groups.h"

namespace tidegate::internal {
namespace {

constexpr Bytes kFloat(sizeof(float));

Bytes ValueSize(const StoredParameter& parameter) {
  return (parameter.bf16 ? 2_B : kFloat) * parameter.count;
}

template <typename T>
T* As(std::span<std::byte> bytes) {
  return reinterpret_cast<T*>(bytes.data());
}

}  // namespace

absl::StatusOr<size_t> CountOf(const ParameterInfo& info) {
  constexpr uint64_t kMost = uint64_t{1} << 44;
  uint64_t count = 1;
  for (const int64_t extent : info.shape) {
    if (extent < 0 || __builtin_mul_overflow(count, extent, &count) || count > kMost) {
      return absl::InvalidArgumentError(
          absl::StrCat("the shape of ", Quote(info.name), " is negative or too large"));
    }
  }
  return count;
}

absl::Status NoValue(const StoredParameter& parameter) {
  return absl::FailedPreconditionError(
      absl::StrCat(Quote(parameter.name), " has no value. Import() it first."));
}

absl::StatusOr<std::unique_ptr<ParameterStore>> ParameterStore::Create(
    Runtime& runtime, const Stream& stream, std::span<const ParameterInfo> parameters,
    const StepOptions& options) {
  TG_ASSIGN_OR_RETURN(const std::vector<ParameterGroup> groups,
                      MakeParameterGroups(parameters, options.optimizer.weight_decay));
  TG_ASSIGN_OR_RETURN(AdamW adamw, AdamW::Create(options.threads));
  TG_RETURN_IF_ERROR(adamw.Load(runtime.backend(), runtime.device()));
  TG_ASSIGN_OR_RETURN(Offloader offloader, Offloader::Create(runtime, options.offload));
  auto store = std::make_unique<ParameterStore>(runtime.backend(), stream, std::move(adamw),
                                                std::move(offloader), options.optimizer);
  for (const ParameterInfo& info : parameters)
    TG_RETURN_IF_ERROR(store->Add(runtime, info, options));
  for (const ParameterGroup& group : groups) {
    for (const size_t index : group.parameters) (*store)[index].weight_decay = group.weight_decay;
  }
  return store;
}

ParameterStore::ParameterStore(Backend& backend, const Stream& stream, AdamW adamw,
                               Offloader offloader, OptimizerOptions optimizer)
    : backend_(backend),
      stream_(stream),
      adamw_(std::move(adamw)),
      optimizer_(std::move(optimizer)),
      offloader_(std::move(offloader)) {}

absl::Status ParameterStore::Add(Runtime& runtime, const ParameterInfo& info,
                                 const StepOptions& options) {
  indices_.push_back(info.same_as ? indices_[*info.same_as] : parameters_.size());
  if (info.same_as) return absl::OkStatus();
  StoredParameter& parameter =
      parameters_.emplace_back(StoredParameter{.name = info.name, .role = info.role});
  TG_ASSIGN_OR_RETURN(parameter.count, CountOf(info));
  parameter.bf16 =
      options.precision == Precision::kBf16 && info.role != ParameterInfo::Role::kBuffer;
  parameter.from_file = info.source.has_value();
  parameter.has_value = parameter.from_file || parameter.count == 0;

  if (info.source) {
    if (info.role != ParameterInfo::Role::kFrozen) {
      return absl::InvalidArgumentError(
          absl::StrCat(Quote(info.name), " has a source but is not frozen. Import() it instead."));
    }
    TG_ASSIGN_OR_RETURN(parameter.value, offloader_.AddStorage(info.name, *info.source));
    return absl::OkStatus();
  }
  if (parameter.trainable() && options.weights == WeightPlacement::kHome)
    return AddAtHome(runtime, parameter);
  TG_ASSIGN_OR_RETURN(parameter.value, offloader_.AddStorage(info.name, ValueSize(parameter)));
  return parameter.trainable() ? AddSlices(parameter, options.slice) : absl::OkStatus();
}

absl::Status ParameterStore::AddSlices(StoredParameter& parameter, Bytes slice) {
  const auto add = [&](const char* kind, size_t count) {
    return offloader_.AddStorage(absl::StrCat(kind, " of ", parameter.name), kFloat * count);
  };
  TG_ASSIGN_OR_RETURN(parameter.gradient, add("gradient", parameter.count));
  const size_t most = std::max(RoundDown(slice, 4_KiB), 4_KiB) / kFloat;
  for (size_t first = 0; first < parameter.count; first += most) {
    StateSlice& state =
        parameter.slices.emplace_back(StateSlice{first, std::min(most, parameter.count - first)});
    TG_ASSIGN_OR_RETURN(state.first_moment, add("first moment", state.count));
    TG_ASSIGN_OR_RETURN(state.second_moment, add("second moment", state.count));
    Unit unit = {absl::StrCat("update of ", parameter.name),
                 {parameter.gradient},
                 {parameter.value, state.first_moment, state.second_moment}};
    if (parameter.bf16) {
      TG_ASSIGN_OR_RETURN(state.master, add("master", state.count));
      unit.writes.push_back(*state.master);
    }
    TG_ASSIGN_OR_RETURN(state.update, offloader_.AddUnit(std::move(unit)));
  }
  return absl::OkStatus();
}

absl::Status ParameterStore::AddAtHome(Runtime& runtime, StoredParameter& parameter) {
  const auto add = [&](std::string name, Bytes size, bool writable,
                       HostBuffer& home) -> absl::StatusOr<StorageId> {
    TG_ASSIGN_OR_RETURN(home, runtime.NewHostBuffer(size, name));
    const bool pinned = runtime.arena().pinned() == runtime.arena().stats().reserved;
    TG_ASSIGN_OR_RETURN(
        const StorageId id,
        offloader_.AddStorage(std::move(name), HostRange{home.address(), size, writable, pinned}));
    TG_RETURN_IF_ERROR(offloader_.Discard(id));
    return id;
  };
  StateAtHome& home = parameter.home.emplace();
  TG_ASSIGN_OR_RETURN(parameter.value,
                      add(parameter.name, ValueSize(parameter), false, home.value));
  TG_ASSIGN_OR_RETURN(parameter.gradient, add("gradient of " + parameter.name,
                                              kFloat * parameter.count, true, home.gradient));
  home.master.resize(parameter.bf16 ? parameter.count : 0);
  home.first_moment.resize(parameter.count);
  home.second_moment.resize(parameter.count);
  return absl::OkStatus();
}

absl::Status ParameterStore::Commit(StoredParameter& parameter, double learning_rate,
                                    float clip_factor) {
  parameter.committed = {learning_rate,      optimizer_.beta1,       optimizer_.beta2,
                         optimizer_.epsilon, parameter.weight_decay, ++parameter.updates,
                         clip_factor};
  parameter.slices_applied = 0;
  // The home is about to change, so a copy that was loaded ahead would be of no use.
  return parameter.home ? offloader_.Discard(parameter.value) : absl::OkStatus();
}

absl::Status ParameterStore::Apply(StoredParameter& parameter) {
  if (!parameter.committed) return absl::OkStatus();
  if (parameter.home) TG_RETURN_IF_ERROR(ApplyAtHome(parameter));
  for (size_t& next = parameter.slices_applied; next < parameter.slices.size(); ++next) {
    TG_RETURN_IF_ERROR(ApplySlice(parameter, parameter.slices[next]));
  }
  parameter.committed.reset();
  parameter.has_first_moment = parameter.has_second_moment = true;
  return absl::OkStatus();
}

absl::Status ParameterStore::ApplyAll() {
  for (StoredParameter& parameter : parameters_) TG_RETURN_IF_ERROR(Apply(parameter));
  return absl::OkStatus();
}

absl::Status ParameterStore::ApplySlice(StoredParameter& parameter, const StateSlice& slice) {
  TG_ASSIGN_OR_RETURN(const Lease lease, offloader_.Acquire(slice.update, stream_));
  const std::span<std::byte> value = lease.mutable_bytes(parameter.value);
  const AdamWSlice state = {
      .weights = slice.master ? As<float>(lease.mutable_bytes(*slice.master))
                              : As<float>(value) + slice.first,
      .gradient =
          reinterpret_cast<const float*>(lease.bytes(parameter.gradient).data()) + slice.first,
      .first_moment = As<float>(lease.mutable_bytes(slice.first_moment)),
      .second_moment = As<float>(lease.mutable_bytes(slice.second_moment)),
      .bf16_weights = slice.master ? As<uint16_t>(value) + slice.first : nullptr,
      .count = slice.count};
  const auto zero = [&](float* moment) {
    return backend_.Fill(stream_.handle(), moment, std::byte{0}, kFloat * slice.count);
  };
  if (!parameter.has_first_moment) TG_RETURN_IF_ERROR(zero(state.first_moment));
  if (!parameter.has_second_moment) TG_RETURN_IF_ERROR(zero(state.second_moment));
  TG_RETURN_IF_ERROR(adamw_.Update(backend_, stream_.handle(), state, *parameter.committed));
  return &slice == &parameter.slices.back() ? offloader_.Discard(parameter.gradient)
                                            : absl::OkStatus();
}

// The update runs on the calling thread, while the device works on the stage that was submitted
// last.
absl::Status ParameterStore::ApplyAtHome(StoredParameter& parameter) {
  StateAtHome& home = *parameter.home;
  TG_RETURN_IF_ERROR(offloader_.Flush(parameter.gradient));
  TG_RETURN_IF_ERROR(offloader_.Flush(parameter.value));
  // A failed import may have left a partly filled moment behind.
  if (!parameter.has_first_moment) std::ranges::fill(home.first_moment, 0.0F);
  if (!parameter.has_second_moment) std::ranges::fill(home.second_moment, 0.0F);
  {
    TG_ASSIGN_OR_RETURN(const ReadView gradient, home.gradient.ReadOnHost());
    TG_ASSIGN_OR_RETURN(const WriteView value, home.value.WriteOnHost());
    adamw_.Update({.weights = parameter.bf16 ? home.master.data() : As<float>(value.bytes()),
                   .gradient = reinterpret_cast<const float*>(gradient.data()),
                   .first_moment = home.first_moment.data(),
                   .second_moment = home.second_moment.data(),
                   .bf16_weights = parameter.bf16 ? As<uint16_t>(value.bytes()) : nullptr,
                   .count = parameter.count},
                  *parameter.committed);
  }
  TG_RETURN_IF_ERROR(offloader_.Discard(parameter.gradient));
  return offloader_.Reload(parameter.value);
}

}  // namespace tidegate::internal
