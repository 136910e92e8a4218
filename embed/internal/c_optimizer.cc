// The C interface's optimizer, its rule for weight decay, and the schedules.

#include <cmath>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "tidegate/base/internal/leak.h"
#include "tidegate/embed/internal/embedded_runtime.h"
#include "tidegate/training/adamw.h"
#include "tidegate/training/parameter_groups.h"
#include "tidegate/training/schedule.h"

using namespace tidegate;            // NOLINT(google-build-using-namespace)
using namespace tidegate::internal;  // NOLINT(google-build-using-namespace)

namespace {

struct AdamWHandle {
  static constexpr const char* kKind = "optimizer";

  explicit AdamWHandle(AdamW created) : adamw(std::move(created)) {}
  AdamWHandle(const AdamWHandle&) = delete;
  AdamWHandle& operator=(const AdamWHandle&) = delete;
  // After a fork its threads are gone, and cannot be joined.
  ~AdamWHandle() {
    if (!process.valid()) Leak(adamw);
  }

  const ProcessStamp process;
  const AdamW adamw;
};

constinit HandleTable<tg_adamw, AdamWHandle, 'A', 1 << 12> optimizers;

absl::StatusOr<const AdamWHandle*> FindOptimizer(const tg_adamw* adamw) {
  TG_ASSIGN_OR_RETURN(const AdamWHandle* const handle, optimizers.Find(adamw));
  TG_RETURN_IF_ERROR(handle->process.Check());
  return handle;
}

absl::StatusOr<AdamWUpdate> UpdateOf(const tg_adamw_update* given) {
  TG_RETURN_IF_ERROR(NotNull(given, "tg_adamw_update"));
  TG_ASSIGN_OR_RETURN(const tg_adamw_update u, ReadStruct(given, "tg_adamw_update"));
  TG_RETURN_IF_ERROR(
      CheckOptimizer({"adamw", u.beta1, u.beta2, u.epsilon, u.weight_decay, u.max_gradient_norm}));
  if (u.step < 1)
    return absl::InvalidArgumentError(
        absl::StrCat("the step counts from 1, and cannot be ", u.step));
  if (!std::isfinite(u.learning_rate) || u.learning_rate < 0) {
    return absl::InvalidArgumentError(
        absl::StrCat("the learning rate cannot be ", u.learning_rate));
  }
  if (!std::isfinite(u.gradient_norm) || u.gradient_norm < 0) {
    return absl::OutOfRangeError(
        absl::StrCat("the gradient norm is ", u.gradient_norm, ". Nothing was updated."));
  }
  if (u.count > 0 && (u.weights == nullptr || u.gradient == nullptr || u.first_moment == nullptr ||
                      u.second_moment == nullptr)) {
    return IsNull("one of the weights, the gradient and the moments");
  }
  return AdamWUpdate{
      {u.weights, u.gradient, u.first_moment, u.second_moment, u.bf16_weights, u.count},
      {u.learning_rate, u.beta1, u.beta2, u.epsilon, u.weight_decay, u.step,
       ClipFactor(u.gradient_norm, u.max_gradient_norm)}};
}

}  // namespace

tg_status tg_adamw_open(int32_t threads, tg_adamw** adamw) {
  return Guard(adamw, [=]() -> absl::StatusOr<tg_adamw*> {
    TG_ASSIGN_OR_RETURN(AdamW created, AdamW::Create(threads));
    return optimizers.Add(std::make_unique<AdamWHandle>(std::move(created)));
  });
}

tg_status tg_adamw_close(tg_adamw* adamw) {
  return Guard([=] { return optimizers.Close(adamw); });
}

tg_status tg_adamw_step(tg_adamw* adamw, const tg_adamw_update* update) {
  return Guard([=]() -> absl::Status {
    TG_ASSIGN_OR_RETURN(const AdamWHandle* const handle, FindOptimizer(adamw));
    TG_ASSIGN_OR_RETURN(const AdamWUpdate checked, UpdateOf(update));
    handle->adamw.Update(checked.slice, checked.step);
    return absl::OkStatus();
  });
}

tg_status tg_adamw_sum_squares(tg_adamw* adamw, const float* values, uint64_t count, double* sum) {
  return Guard(sum, [=]() -> absl::StatusOr<double> {
    TG_ASSIGN_OR_RETURN(const AdamWHandle* const handle, FindOptimizer(adamw));
    TG_ASSIGN_OR_RETURN(const auto given, SpanOf(values, count, "the array of values"));
    return handle->adamw.SumSquares(given);
  });
}

tg_status tg_adamw_step_on_stream(tg_adamw* adamw, tg_runtime* runtime, tg_stream stream,
                                  const tg_adamw_update* update) {
  return tg_adamw_step_many(adamw, runtime, stream, &update, 1);
}

tg_status tg_adamw_sum_squares_on_stream(tg_adamw* adamw, tg_runtime* runtime, tg_stream stream,
                                         const float* values, uint64_t count,
                                         double* partial_sums) {
  return tg_adamw_sum_squares_many(adamw, runtime, stream, &values, &count, 1, partial_sums);
}

tg_status tg_adamw_step_many(tg_adamw* adamw, tg_runtime* runtime, tg_stream stream,
                             const tg_adamw_update* const* updates, size_t count) {
  return Guard(OnStream(runtime, stream, [=](EmbeddedRuntime& r, const Stream& on) -> absl::Status {
    TG_ASSIGN_OR_RETURN(const AdamWHandle* const handle, FindOptimizer(adamw));
    TG_ASSIGN_OR_RETURN(const auto given, SpanOf(updates, count, "the array of updates"));
    std::vector<AdamWUpdate> checked;
    for (const tg_adamw_update* update : given) {
      TG_ASSIGN_OR_RETURN(checked.emplace_back(), UpdateOf(update));
    }
    return handle->adamw.Update(r.runtime().backend(), on.handle(), checked);
  }));
}

tg_status tg_adamw_sum_squares_many(tg_adamw* adamw, tg_runtime* runtime, tg_stream stream,
                                    const float* const* values, const uint64_t* counts,
                                    size_t count, double* partial_sums) {
  return Guard(OnStream(runtime, stream, [=](EmbeddedRuntime& r, const Stream& on) -> absl::Status {
    TG_ASSIGN_OR_RETURN(const AdamWHandle* const handle, FindOptimizer(adamw));
    TG_RETURN_IF_ERROR(SpanOf(values, count, "the array of tensors").status());
    TG_RETURN_IF_ERROR(SpanOf(counts, count, "the array of counts").status());
    std::vector<std::span<const float>> tensors(count);
    for (size_t i = 0; i < count; ++i) {
      TG_ASSIGN_OR_RETURN(tensors[i], SpanOf(values[i], counts[i], "the array of values"));
      TG_RETURN_IF_ERROR(SpanOf(partial_sums, counts[i], "the array for the sums").status());
    }
    return handle->adamw.SumSquaresOfEach(r.runtime().backend(), on.handle(), tensors,
                                          partial_sums);
  }));
}

uint64_t tg_adamw_partial_sums(uint64_t count) { return AdamW::PartialSums(count); }

double tg_learning_rate_factor(int64_t step, int64_t max_steps, int64_t warmup_steps,
                               int64_t decay_steps, double min_ratio) {
  return LearningRateFactor(step, {max_steps, warmup_steps, decay_steps, min_ratio});
}

int64_t tg_recurrent_depth(int64_t step, int64_t target, int64_t start, int64_t ramp) {
  return RecurrentDepth(step, {target, start, ramp});
}

tg_status tg_parameter_decays(const tg_parameter_info* parameter, int32_t* decays) {
  return Guard(decays, [=]() -> absl::StatusOr<int32_t> {
    using Owner = ParameterInfo::Owner;
    static_assert(Owner{TG_OWNER_NORM} == Owner::kNorm &&
                  Owner{TG_OWNER_EMBEDDING} == Owner::kEmbedding);
    TG_RETURN_IF_ERROR(NotNull(parameter, "tg_parameter_info"));
    TG_ASSIGN_OR_RETURN(const tg_parameter_info given, ReadStruct(parameter, "tg_parameter_info"));
    TG_RETURN_IF_ERROR(CheckConstant(given.owner, TG_OWNER_EMBEDDING, "the owner"));
    TG_ASSIGN_OR_RETURN(const auto shape, SpanOf(given.shape, given.dimensions, "the shape"));
    const ParameterInfo info = {.name = std::string(TextOf(given.name)),
                                .shape = {shape.begin(), shape.end()},
                                .owner = static_cast<Owner>(given.owner),
                                .no_weight_decay = given.no_weight_decay != 0};
    TG_ASSIGN_OR_RETURN(const auto groups, MakeParameterGroups({&info, 1}, /*weight_decay=*/1));
    return groups.front().weight_decay > 0 ? 1 : 0;
  });
}
