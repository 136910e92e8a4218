// Trains ten linear layers with cuBLAS: first resident, then in a quarter of that memory. It fails
// unless the loss falls and both runs give the same bits.
//
// The model only multiplies what it is lent. StepBuilder decides what is where.

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <functional>
#include <random>
#include <string>
#include <string_view>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "tidegate/examples/cublas/cublas.h"
#include "tidegate/training/adamw.h"
#include "tidegate/training/step_builder.h"

namespace tidegate::examples {
namespace {

constexpr size_t kLayers = 10;
constexpr int kSteps = 5;

struct Sizes {
  int width = 4096;
  int batch = 512;

  size_t activations() const { return size_t{1} * width * batch; }
  Bytes activation_bytes() const { return Bytes(activations() * sizeof(float)); }
};

// A column for each sample.
struct Batch {
  HostBuffer inputs;
  HostBuffer targets;
};

// Stage 0 uploads the inputs. Each other stage is a layer, and the last also has the squared error.
class LinearLayers final : public TrainableModel {
 public:
  LinearLayers(Sizes sizes, Backend& backend, Cublas& cublas, AdamW sums)
      : sizes_(sizes), backend_(backend), cublas_(cublas), sums_(std::move(sums)) {
    for (size_t i = 0; i < kLayers; ++i) {
      parameters_.push_back({absl::StrCat("layers.", i), {sizes.width, sizes.width}});
    }
  }

  std::span<const ParameterInfo> parameters() const override { return parameters_; }

  std::vector<Stage> stages() const override {
    const Bytes size = sizes_.activation_bytes();
    std::vector<Stage> stages = {{.name = "inputs", .output = size}};
    for (size_t i = 0; i < kLayers; ++i) stages.push_back({parameters_[i].name, {i}, size});
    stages.back().output = Bytes();
    stages.back().scratch = size + Bytes(partial_sums() * sizeof(double));
    return stages;
  }

  absl::Status Forward(const StageCall& call) override {
    if (call.stage == 0) return Upload(call, &Batch::inputs, call.output);
    return Apply(call, 0, call.output);
  }

  absl::Status Backward(const StageCall& call) override {
    if (call.stage == 0) return absl::OkStatus();
    if (call.stage < kLayers) return Differentiate(call, 1, call.output_gradient);

    auto* const partial = static_cast<double*>(call.scratch);
    auto* const errors = reinterpret_cast<float*>(partial + partial_sums());
    TG_RETURN_IF_ERROR(Upload(call, &Batch::targets, errors));
    TG_RETURN_IF_ERROR(Apply(call, -1, errors));
    TG_RETURN_IF_ERROR(
        sums_.SumSquares(backend_, call.stream.handle(), {errors, sizes_.activations()}, partial));
    TG_RETURN_IF_ERROR(cublas_.SumMagnitudes(call.stream, partial, partial_sums(), call.loss_sum));
    return Differentiate(call, 2 * call.loss_scale, errors);
  }

 private:
  int partial_sums() const { return static_cast<int>(AdamW::PartialSums(sizes_.activations())); }

  absl::Status Upload(const StageCall& call, HostBuffer Batch::* part, void* to) {
    TG_ASSIGN_OR_RETURN(const ReadView view,
                        (static_cast<const Batch*>(call.batch)->*part).Read(call.stream));
    return backend_.Copy(call.stream.handle(), to, view.data(), sizes_.activation_bytes());
  }

  // output = weights input + keep output
  absl::Status Apply(const StageCall& call, float keep, void* output) {
    const auto [width, batch] = sizes_;
    return cublas_.Multiply(call.stream, Cublas::kPlain, Cublas::kPlain, width, batch, width, 1,
                            call.parameters[0].value, call.input, keep, output);
  }

  absl::Status Differentiate(const StageCall& call, float scale, const void* output_gradient) {
    const auto [width, batch] = sizes_;
    const StageCall::Parameter& weights = call.parameters[0];
    TG_RETURN_IF_ERROR(cublas_.Multiply(call.stream, Cublas::kPlain, Cublas::kTransposed, width,
                                        width, batch, scale, output_gradient, call.input, 1,
                                        weights.gradient));
    if (call.input_gradient == nullptr) return absl::OkStatus();
    return cublas_.Multiply(call.stream, Cublas::kTransposed, Cublas::kPlain, width, batch, width,
                            scale, weights.value, output_gradient, 0, call.input_gradient);
  }

  const Sizes sizes_;
  Backend& backend_;
  Cublas& cublas_;
  // Only for its kernel that sums squares.
  const AdamW sums_;
  std::vector<ParameterInfo> parameters_;
};

struct Outcome {
  std::vector<double> losses;
  std::vector<float> weights;
  Bytes peak;
};

absl::StatusOr<Outcome> Train(const char* name, Sizes sizes, Bytes budget) {
  TG_ASSIGN_OR_RETURN(const auto runtime, Runtime::Open("cuda:0", {.budget = budget}));
  TG_ASSIGN_OR_RETURN(const auto cublas, Cublas::Open());
  TG_ASSIGN_OR_RETURN(const AdamW sums, AdamW::Create(1));
  LinearLayers model(sizes, runtime->backend(), *cublas, sums);
  TG_ASSIGN_OR_RETURN(const auto builder, StepBuilder::Create(*runtime, model));

  std::minstd_rand random(1);  // NOLINT(bugprone-random-generator-seed): both runs start alike.
  const auto draw = [&](std::span<float> values, float bound) {
    for (float& value : values) value = std::uniform_real_distribution(-bound, bound)(random);
    return absl::OkStatus();
  };
  // Such a layer keeps its input's variance.
  const float bound = std::sqrt(3.0f / static_cast<float>(sizes.width));
  for (size_t i = 0; i < kLayers; ++i) {
    TG_RETURN_IF_ERROR(builder->Import(i, StateKind::kValue,
                                       [&](std::span<float> part) { return draw(part, bound); }));
  }
  Batch batch;
  for (HostBuffer* buffer : {&batch.inputs, &batch.targets}) {
    TG_ASSIGN_OR_RETURN(*buffer, runtime->NewHostBuffer(sizes.activation_bytes()));
    TG_ASSIGN_OR_RETURN(const WriteView view, buffer->WriteOnHost());
    TG_RETURN_IF_ERROR(draw({reinterpret_cast<float*>(view.data()), sizes.activations()}, 1));
  }

  Outcome outcome;
  const MicroBatch micro_batch = {.data = &batch, .tokens = sizes.batch};
  absl::Time start;
  for (int step = 0; step < kSteps; ++step) {
    TG_ASSIGN_OR_RETURN(const StepResult result,
                        builder->Step({&micro_batch, 1}, 0.02 / sizes.width));
    outcome.losses.push_back(result.loss);
    // The first step also loads kernels and maps memory.
    if (step > 0) continue;
    TG_RETURN_IF_ERROR(builder->Finish());
    start = absl::Now();
  }
  TG_RETURN_IF_ERROR(builder->Finish());
  const double milliseconds = absl::ToDoubleMilliseconds(absl::Now() - start) / (kSteps - 1);
  outcome.peak = runtime->pool().stats().peak_reserved;
  std::printf("%-9s  loss %.9g to %.9g, peak %s, %.1f ms a step\n", name, outcome.losses.front(),
              outcome.losses.back(), absl::StrCat(outcome.peak).c_str(), milliseconds);

  for (size_t i = 0; i < kLayers; ++i) {
    TG_RETURN_IF_ERROR(builder->Export(i, StateKind::kValue, [&](std::span<const float> part) {
      outcome.weights.insert(outcome.weights.end(), part.begin(), part.end());
      return absl::OkStatus();
    }));
  }
  return outcome;
}

absl::StatusOr<Sizes> ParseSizes(std::span<char*> arguments) {
  Sizes sizes;
  for (size_t i = 0; i < arguments.size(); i += 2) {
    const std::string_view flag = arguments[i];
    int* const size = flag == "--width" ? &sizes.width : &sizes.batch;
    if ((flag != "--width" && flag != "--batch") || i + 1 == arguments.size() ||
        !absl::SimpleAtoi(arguments[i + 1], size) || *size < 1 || *size > 32768) {
      return absl::InvalidArgumentError(absl::StrCat(
          "cannot use ", flag, ". The flags are --width N and --batch N, with N from 1 to 32768."));
    }
  }
  return sizes;
}

absl::Status Run(std::span<char*> arguments) {
  TG_ASSIGN_OR_RETURN(const Sizes sizes, ParseSizes(arguments));
  TG_ASSIGN_OR_RETURN(const Outcome resident, Train("resident", sizes, Bytes::Unlimited()));
  TG_ASSIGN_OR_RETURN(const Outcome offloaded,
                      Train("offloaded", sizes, Bytes(resident.peak.count() / 4)));
  if (resident.losses != offloaded.losses || resident.weights.size() != offloaded.weights.size() ||
      std::memcmp(resident.weights.data(), offloaded.weights.data(),
                  resident.weights.size() * sizeof(float)) != 0) {
    return absl::InternalError("the resident and the offloaded run differ");
  }
  if (std::ranges::adjacent_find(resident.losses, std::less_equal()) != resident.losses.end()) {
    return absl::InternalError("the loss did not fall at every step");
  }
  std::printf("All %zu weights have the same bits.\n", resident.weights.size());
  return absl::OkStatus();
}

}  // namespace
}  // namespace tidegate::examples

int main(int argc, char** argv) {
  const absl::Status status = tidegate::examples::Run(std::span(argv, argc).subspan(1));
  if (!status.ok()) std::fprintf(stderr, "%s\n", status.ToString().c_str());
  return status.ok() ? 0 : 1;
}
