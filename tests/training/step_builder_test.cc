// StepBuilder on every backend, under the checker, against a plain loop over vectors.

#include "tidegate/training/step_builder.h"

#include <array>
#include <cmath>
#include <limits>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "gtest/gtest.h"
#include "tidegate/device/host/host_backend.h"
#include "tidegate/device/sim/sim_backend.h"
#include "tidegate/memory/cast.h"
#include "tidegate/tests/fake_cuda/fake_cuda.h"
#include "tidegate/tests/offload/files.h"
#include "tidegate/tests/support/status_matchers.h"
#include "tidegate/tests/training/chain_body.h"
#include "tidegate/tests/training/chain_image.h"
#include "tidegate/training/adamw.h"

namespace tidegate::test {
namespace {

using Floats = std::vector<float>;
using Role = ParameterInfo::Role;

constexpr size_t kWidth = 2048;
constexpr Bytes kRow(kWidth * sizeof(float));
constexpr Bytes kGranule = 4_KiB;
constexpr size_t kLayers = 6;
constexpr size_t kRunningSum = 2 * kLayers;
constexpr double kRate = 0.01;

const Kernel kChain{
    .name = "tg_test_chain",
    .host = [](const void* p) { Chain(*static_cast<const ChainParameters*>(p), 0, 1); },
    .cuda_image = internal::kChainImage};

// The last weight is tied to the first, layer 1 has a buffer, and layer 2 can repeat.
class ChainModel final : public TrainableModel {
 public:
  explicit ChainModel(bool bf16 = false, size_t frozen_layers = 0) : bf16(bf16) {
    for (size_t layer = 0; layer < kLayers; ++layer) {
      const Role role = layer < frozen_layers ? Role::kFrozen : Role::kTrainable;
      infos.push_back({absl::StrCat(layer, ".weight"), {2, kWidth / 2}, role});
      infos.push_back({absl::StrCat(layer, ".bias"), {kWidth}, role});
    }
    infos[2 * (kLayers - 1)].same_as = 0;
    infos.push_back({"running_sum", {kWidth}, Role::kBuffer});
  }

  std::span<const ParameterInfo> parameters() const override { return infos; }
  std::vector<Stage> stages() const override {
    std::vector<Stage> stages;
    for (size_t layer = 0; layer < kLayers; ++layer) {
      Stage stage = {absl::StrCat(layer), {2 * layer, (2 * layer) + 1}, kRow, kRow, 1_KiB};
      if (layer == 1) stage.parameters.push_back(kRunningSum);
      stages.insert(stages.end(), layer == 2 ? depth : 1, stage);
    }
    return stages;
  }
  absl::Status Forward(const StageCall& call) override { return Run(call, false); }
  absl::Status Backward(const StageCall& call) override { return Run(call, true); }

  const bool bf16;
  std::vector<ParameterInfo> infos;
  size_t depth = 1;
  // Null runs the kernel at once.
  Backend* backend = nullptr;
  int calls = 0;
  int recomputations = 0;
  int failing_call = -1;

 private:
  absl::Status Run(const StageCall& call, bool backward) {
    if (calls++ == failing_call) return absl::InternalError("the model broke");
    recomputations += call.recomputing ? 1 : 0;
    const bool sums = call.parameters.size() > 2 && !call.recomputing;
    const ChainParameters parameters = {
        kWidth,
        backward,
        bf16,
        *static_cast<const float*>(call.batch),
        call.loss_scale,
        call.parameters[0].value,
        call.parameters[1].value,
        static_cast<const float*>(call.input),
        static_cast<float*>(call.saved),
        static_cast<float*>(call.output),
        sums ? static_cast<float*>(call.parameters[2].value) : nullptr,
        call.parameters[0].gradient,
        call.parameters[1].gradient,
        static_cast<float*>(call.input_gradient),
        static_cast<const float*>(call.output_gradient),
        call.loss_sum};
    if (backend != nullptr)
      return backend->Launch(call.stream.handle(), kChain, {},
                             std::as_bytes(std::span(&parameters, 1)));
    Chain(parameters, 0, 1);
    return absl::OkStatus();
  }
};

Floats InitialValue(size_t parameter) {
  Floats values(kWidth);
  // All exact in bf16, so that a frozen one reads back as it was given.
  for (size_t i = 0; i < kWidth; ++i)
    values[i] = static_cast<float>(((i * 31) + (parameter * 7)) % 64) / 32 - 1;
  return values;
}

// Training with nothing offloaded, put off or recomputed.
class Reference {
 public:
  explicit Reference(ChainModel model) : model(std::move(model)) {
    for (size_t i = 0; i <= kRunningSum; ++i)
      state.push_back({InitialValue(i), Floats(kWidth), Floats(kWidth)});
  }

  StepResult Step(std::span<const MicroBatch> batches) {
    const std::vector<Stage> stages = model.stages();
    std::vector<Floats> gradients(state.size(), Floats(kWidth));
    StepResult result;
    for (const MicroBatch& batch : batches) result.tokens += batch.tokens;
    for (const MicroBatch& batch : batches)
      result.loss += Accumulate(stages, batch, result.tokens, gradients);
    result.loss /= static_cast<double>(result.tokens);
    for (const Floats& gradient : gradients) result.gradient_norm += adamw_.SumSquares(gradient);
    result.gradient_norm = std::sqrt(result.gradient_norm);
    ++steps_;
    for (size_t i = 0; i < state.size(); ++i) {
      if (model.infos[i].role != Role::kTrainable || model.infos[i].same_as) continue;
      adamw_.Update({state[i][0].data(), gradients[i].data(), state[i][1].data(),
                     state[i][2].data(), nullptr, kWidth},
                    {kRate, 0.9, 0.95, 1e-8, i % 2 == 0 ? 0.1 : 0, steps_,
                     ClipFactor(result.gradient_norm, 1)});
    }
    return result;
  }

  ChainModel model;
  // By parameter, then by StateKind.
  std::vector<std::array<Floats, 3>> state;

 private:
  double Accumulate(const std::vector<Stage>& stages, const MicroBatch& batch, int64_t tokens,
                    std::vector<Floats>& gradients) {
    std::vector<std::vector<uint16_t>> halves(state.size(), std::vector<uint16_t>(kWidth));
    std::vector<std::array<Floats, 3>> rows(stages.size(),
                                            {Floats(kWidth), Floats(kWidth), Floats(kWidth)});
    double loss = 0;
    const auto run = [&](size_t s, bool backward) {
      std::vector<StageCall::Parameter> parameters;
      for (size_t i : stages[s].parameters) {
        i = model.infos[i].same_as.value_or(i);
        EXPECT_OK(Cast(Dtype::kBf16, std::as_writable_bytes(std::span(halves[i])), Dtype::kF32,
                       std::as_bytes(std::span(state[i][0]))));
        parameters.push_back(
            {model.bf16 && i != kRunningSum ? static_cast<void*>(halves[i].data())
                                            : state[i][0].data(),
             model.infos[i].role == Role::kTrainable ? gradients[i].data() : nullptr});
      }
      const StageCall call = {.batch = batch.data,
                              .parameters = parameters,
                              .input = s > 0 ? rows[s - 1][0].data() : nullptr,
                              .saved = rows[s][1].data(),
                              .output = rows[s][0].data(),
                              .output_gradient = rows[s][2].data(),
                              .input_gradient = s > 0 ? rows[s - 1][2].data() : nullptr,
                              .loss_sum = s + 1 == stages.size() ? &loss : nullptr,
                              .loss_scale = static_cast<float>(1.0 / static_cast<double>(tokens))};
      EXPECT_OK(backward ? model.Backward(call) : model.Forward(call));
    };
    for (size_t s = 0; s + 1 < stages.size(); ++s) run(s, false);
    for (size_t s = stages.size(); s-- > 0;) run(s, true);
    return loss;
  }

  AdamW adamw_ = Must(AdamW::Create(1));
  int64_t steps_ = 0;
};

// A builder and the reference, side by side.
class Trainer {
 public:
  Trainer(const std::string& device, Bytes budget, const ChainModel& chain = ChainModel())
      : runtime(Must(Runtime::Open(DeviceChoice{OpenBackend(device, budget.count())},
                                   {.budget = budget, .check = true}))),
        model(chain),
        reference(chain) {
    model.backend = &runtime->backend();
  }
  Trainer(const Trainer&) = delete;
  Trainer& operator=(const Trainer&) = delete;
  ~Trainer() {
    builder.reset();
    EXPECT_EQ(runtime->pool().stats().live, 0_B);
    EXPECT_EQ(runtime->checker()->races(), 0);
  }

  // From the reference's present state.
  absl::Status Start(StepOptions options = {}, int64_t updates = 0) {
    options.precision = model.bf16 ? Precision::kBf16 : Precision::kFp32;
    options.slice = 4_KiB;
    options.threads = 1;
    options.offload.spill_dir = folder.path();
    builder.reset();
    TG_ASSIGN_OR_RETURN(builder, StepBuilder::Create(*runtime, model, options));
    for (size_t i = 0; i < model.infos.size(); ++i) {
      if (model.infos[i].same_as || model.infos[i].source) continue;
      for (size_t kind = 0; kind < (updates > 0 ? Kinds(i) : 1); ++kind) {
        auto next = reference.state[i][kind].begin();
        TG_RETURN_IF_ERROR(
            builder->Import(i, static_cast<StateKind>(kind), [&](std::span<float> values) {
              for (float& value : values) value = *next++;
              return absl::OkStatus();
            }));
      }
      TG_RETURN_IF_ERROR(builder->SetUpdates(i, updates));
    }
    return absl::OkStatus();
  }

  void Steps(int steps, size_t micro_batches = 2) {
    for (int step = 0; step < steps; ++step) {
      const std::array<float, 3> seeds = {seed_ += 0.125F, -seed_, seed_ / 3};
      const std::array<MicroBatch, 3> all = {{{seeds.data(), 5}, {&seeds[1], 3}, {&seeds[2], 1}}};
      const auto batches = std::span(all).first(micro_batches);
      const absl::StatusOr<StepResult> result = builder->Step(batches, kRate);
      ASSERT_OK(result);
      const StepResult expected = reference.Step(batches);
      EXPECT_EQ(result->loss, expected.loss);
      EXPECT_NEAR(result->gradient_norm / expected.gradient_norm, 1, 1e-12);
      EXPECT_GT(expected.gradient_norm, 1) << "it was not clipped";
    }
  }

  // The moments show every gradient too.
  void ExpectSameBits() {
    for (size_t i = 0; i < model.infos.size(); ++i) {
      for (size_t kind = 0; kind < Kinds(i) && !model.infos[i].source; ++kind) {
        Floats values;
        EXPECT_OK(
            builder->Export(i, static_cast<StateKind>(kind), [&](std::span<const float> piece) {
              values.insert(values.end(), piece.begin(), piece.end());
              return absl::OkStatus();
            }));
        EXPECT_TRUE(values == reference.state[Owner(i)][kind])
            << model.infos[i].name << ", kind " << kind;
      }
    }
  }

  ScratchFolder folder;
  std::unique_ptr<Runtime> runtime;
  ChainModel model;
  Reference reference;
  std::unique_ptr<StepBuilder> builder;

 private:
  static std::shared_ptr<Backend> OpenBackend(const std::string& device, uint64_t seed) {
    if (device == "host") return Must(OpenHostBackend({.granule = kGranule}));
    if (device == "sim") return Must(SimBackend::Open({.seed = seed, .granule = kGranule}));
    return Must(OpenFakeCuda({.granularity = kGranule.count()}, {.granule = kGranule}));
  }

  size_t Owner(size_t i) const { return model.infos[i].same_as.value_or(i); }
  size_t Kinds(size_t i) const { return model.infos[Owner(i)].role == Role::kTrainable ? 3 : 1; }

  float seed_ = 0;
};

class StepBuilderTest : public testing::TestWithParam<std::string> {};

TEST_P(StepBuilderTest, SameBitsInEveryPlacementFromTheSmallestBudgetUp) {
  using enum ActivationPlacement;
  for (const bool bf16 : {false, true}) {
    for (const WeightPlacement weights :
         {WeightPlacement::kAuto, WeightPlacement::kDevice, WeightPlacement::kHome}) {
      for (const ActivationPlacement activations : {kAuto, kKeep, kRecompute, kOffload}) {
        // Memory tiers for one precision, and the spill file for the other.
        const StepOptions options = {.weights = weights,
                                     .activations = activations,
                                     .offload = {.pinned_limit = bf16 ? 64_KiB : 8_MiB}};
        Bytes step = kGranule;
        for (Bytes budget = 6 * kRow; budget < 100 * kRow && !HasFailure(); budget += step) {
          SCOPED_TRACE(absl::StrCat("bf16 ", bf16, ", weights ", weights, ", activations ",
                                    activations, ", budget ", budget));
          Trainer trainer(GetParam(), budget, ChainModel(bf16));
          const absl::Status started = trainer.Start(options);
          if (step == kGranule &&
              started.message().find("smallest budget that works") != std::string::npos)
            continue;
          ASSERT_OK(started);
          trainer.Steps(3);
          trainer.ExpectSameBits();
          step = budget;
        }
        EXPECT_GT(step, kGranule) << "no budget worked";
      }
    }
  }
}

TEST_P(StepBuilderTest, SmallestBudgetInTheErrorCoversAllThatIsHeld) {
  const StepOptions options = {.weights = WeightPlacement::kDevice,
                               .activations = ActivationPlacement::kKeep};
  const std::string error(Trainer(GetParam(), kRow).Start(options).message());
  const Bytes smallest(std::stoull(error.substr(error.rfind('(') + 1)));
  EXPECT_ERROR(Trainer(GetParam(), smallest - kGranule).Start(options), kResourceExhausted,
               "too small");
  Trainer trainer(GetParam(), smallest);
  ASSERT_OK(trainer.Start(options));
  trainer.Steps(2);
}

TEST_P(StepBuilderTest, DepthThatCannotBeKeptDoesNotSpoilLaterSteps) {
  Trainer trainer(GetParam(), 32 * kRow);
  ASSERT_OK(trainer.Start({.activations = ActivationPlacement::kKeep}));
  const float seed = 1;
  for (const size_t depth : {1, 2}) {
    trainer.model.depth = 32;
    EXPECT_ERROR(trainer.builder->Step({{{&seed, 1}}}, kRate), kResourceExhausted, "too small");
    trainer.model.depth = trainer.reference.model.depth = depth;
    trainer.Steps(1);
  }
  trainer.ExpectSameBits();
}

TEST_P(StepBuilderTest, MomentWhoseImportFailsIsZeroInEveryPlacement) {
  for (const WeightPlacement weights : {WeightPlacement::kDevice, WeightPlacement::kHome}) {
    Trainer trainer(GetParam(), 100 * kRow);
    ASSERT_OK(trainer.Start({.weights = weights}));
    const auto broken = [](std::span<float> values) {
      values[0] = 1;
      return absl::DataLossError("cut short");
    };
    for (const StateKind kind : {StateKind::kFirstMoment, StateKind::kSecondMoment})
      EXPECT_ERROR(trainer.builder->Import(0, kind, broken), kDataLoss, "cut short");
    trainer.Steps(1);
    trainer.ExpectSameBits();
  }
}

TEST_P(StepBuilderTest, BudgetPicksThePlacements) {
  const auto picked = [](Bytes budget, int recomputations, bool moves) {
    Trainer trainer(GetParam(), budget);
    EXPECT_OK(trainer.Start());
    trainer.Steps(2, 1);
    const Bytes before = trainer.builder->stats().loaded;
    trainer.Steps(1, 1);
    EXPECT_EQ(trainer.model.recomputations, 3 * recomputations) << budget;
    EXPECT_EQ(trainer.builder->stats().loaded > before, moves) << budget;
    return trainer.builder->options();
  };
  EXPECT_EQ(picked(100 * kRow, 0, false).activations, ActivationPlacement::kKeep);
  EXPECT_EQ(picked(58 * kRow, kLayers - 1, false).activations, ActivationPlacement::kRecompute);
  const StepOptions tight = picked(16 * kRow, 0, true);
  EXPECT_EQ(tight.activations, ActivationPlacement::kOffload);
  EXPECT_EQ(tight.weights, GetParam() == "host" ? WeightPlacement::kAuto : WeightPlacement::kHome);
}

TEST_P(StepBuilderTest, DepthAndAccumulationMayChangeFromStepToStep) {
  Trainer trainer(GetParam(), 16 * kRow);
  ASSERT_OK(trainer.Start());
  for (const size_t depth : {1, 3, 2, 3}) {
    trainer.model.depth = trainer.reference.model.depth = depth;
    trainer.Steps(2, depth);
  }
  trainer.ExpectSameBits();
}

TEST_P(StepBuilderTest, FrozenLayersStreamFromTheirFileAndGetNoBackward) {
  Trainer trainer(GetParam(), 12 * kRow, ChainModel(false, 2));
  const Floats weights = InitialValue(2);
  const std::string bytes(reinterpret_cast<const char*>(weights.data()), kRow.count());
  trainer.model.infos[2].source =
      Must(FileRange::Open(trainer.folder.Write("frozen", bytes), 0, kRow));
  ASSERT_OK(trainer.Start());
  trainer.Steps(3, 1);
  EXPECT_EQ(trainer.model.calls, 3 * ((kLayers - 1) + (kLayers - 2)));
  trainer.ExpectSameBits();
}

TEST_P(StepBuilderTest, ResumingGivesTheSameBits) {
  Trainer trainer(GetParam(), 16 * kRow, ChainModel(true));
  ASSERT_OK(trainer.Start());
  trainer.Steps(5);
  trainer.ExpectSameBits();
  EXPECT_EQ(Must(trainer.builder->updates(0)), 5);
  ASSERT_OK(trainer.Start({}, 5));
  trainer.Steps(5);
  trainer.ExpectSameBits();
}

TEST_P(StepBuilderTest, StepThatFailsAnywhereChangesNothing) {
  Trainer trainer(GetParam(), 16 * kRow);
  ASSERT_OK(trainer.Start());
  const float good = 1;
  const float infinite = std::numeric_limits<float>::infinity();
  for (int call = 0; call < 2 * static_cast<int>(kLayers) - 1; ++call) {
    trainer.Steps(1);
    trainer.model.failing_call = trainer.model.calls + call;
    EXPECT_ERROR(trainer.builder->Step({{{&good, 1}}}, kRate), kInternal, "the model broke");
  }
  EXPECT_ERROR(trainer.builder->Step({{{&good, 1}, {&infinite, 1}}}, kRate), kOutOfRange,
               "not finite");
  EXPECT_ERROR(trainer.builder->Step({{{&good, 0}}}, kRate), kInvalidArgument, "no tokens");
  EXPECT_ERROR(trainer.builder->Step({}, kRate), kInvalidArgument, "no tokens");
  EXPECT_ERROR(trainer.builder->Step({{{&good, 1}}}, -1), kInvalidArgument, "learning rate");
  trainer.ExpectSameBits();
  trainer.Steps(1);
  trainer.ExpectSameBits();
}

TEST_P(StepBuilderTest, MisuseIsRefusedByName) {
  Trainer trainer(GetParam(), Bytes::Unlimited());
  EXPECT_ERROR(trainer.Start({.optimizer = {.name = "lion"}}), kInvalidArgument, "lion");
  const auto builder = Must(StepBuilder::Create(*trainer.runtime, trainer.model));
  const float seed = 1;
  const auto sink = [](auto) { return absl::OkStatus(); };
  EXPECT_ERROR(builder->Step({{{&seed, 1}}}, kRate), kFailedPrecondition,
               "\"0.weight\" has no value");
  EXPECT_ERROR(builder->Export(kRunningSum, StateKind::kFirstMoment, sink), kInvalidArgument,
               "no moments");
  EXPECT_ERROR(builder->Import(99, StateKind::kValue, sink), kInvalidArgument, "no parameter 99");
  ChainModel frozen(false, kLayers);
  EXPECT_ERROR(StepBuilder::Create(*trainer.runtime, frozen), kInvalidArgument, "trainable");
}

INSTANTIATE_TEST_SUITE_P(On, StepBuilderTest, testing::Values("host", "sim", "stand_in"),
                         [](const auto& test) { return test.param; });

}  // namespace
}  // namespace tidegate::test
