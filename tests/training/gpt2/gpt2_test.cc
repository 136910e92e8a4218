#include "tidegate/training/gpt2/gpt2.h"

#include <string>
#include <vector>

#include "absl/strings/str_join.h"
#include "gtest/gtest.h"
#include "tests/training/gpt2/fixture.h"
#include "tests/training/gpt2/recorded.h"
#include "tidegate/tests/support/status_matchers.h"

namespace tidegate::test {
namespace {

void ExpectStep(const absl::StatusOr<StepResult>& result, const RecordedStep& recorded,
                double tolerance = 1e-5) {
  ASSERT_OK(result);
  EXPECT_NEAR(result->loss / recorded.loss, 1, tolerance);
  EXPECT_NEAR(result->gradient_norm / recorded.gradient_norm, 1, 10 * tolerance);
}

TEST(Gpt2, TenStepsMatchPyTorchOnAnyNumberOfThreads) {
  for (const int threads : {1, 2, 5}) {
    const Trainer trainer({.threads = threads});
    for (int step = 0; step < 10; ++step) {
      ExpectStep(trainer.Step({Tokens(step).Rows(0, kRows)}), kPlainRun[step]);
    }
  }
}

TEST(Gpt2, RepeatedMiddleBlockMatchesPyTorch) {
  const Trainer trainer;
  trainer.model->set_depth(3);
  for (int step = 0; step < 10; ++step) {
    ExpectStep(trainer.Step({Tokens(step).Rows(0, kRows)}), kRunAtDepthThree[step]);
  }
}

TEST(Gpt2, DepthCanGoUpAndDown) {
  const Trainer trainer;
  const auto stages_at = [&](int depth) {
    trainer.model->set_depth(depth);
    std::vector<std::string> names;
    for (const Stage& stage : trainer.model->stages()) names.push_back(stage.name);
    return absl::StrJoin(names, " ");
  };
  EXPECT_EQ(stages_at(2),
            "embedding h.0.attn h.0.mlp h.1.attn h.1.mlp h.1.attn h.1.mlp h.2.attn h.2.mlp head");
  EXPECT_EQ(stages_at(0), "embedding h.0.attn h.0.mlp h.1.attn h.1.mlp h.2.attn h.2.mlp head");
}

TEST(Gpt2, PaddingIsLeftOutAsInPyTorch) {
  const Trainer trainer;
  for (int step = 0; step < 10; ++step) {
    ExpectStep(trainer.Step({Tokens(step, /*padded=*/true).Rows(0, kRows)}), kPaddedRun[step]);
  }
}

TEST(Gpt2, ShortMicroBatchesAddUpToThePaddedBatch) {
  const Trainer trainer;
  for (int step = 0; step < 10; ++step) {
    const Tokens tokens(step);
    ExpectStep(trainer.Step({tokens.Rows(0, 1, 70), tokens.Rows(1, 1, 50), tokens.Rows(2, 1, 30),
                             tokens.Rows(3, 1, 10)}),
               kPaddedRun[step]);
  }
}

TEST(Gpt2, Bf16MatchesPyTorchWithRoundedWeights) {
  const Trainer trainer({.precision = Precision::kBf16});
  for (int step = 0; step < 10; ++step) {
    // After an update, a weight near a tie may round the other way. The fp32 run fails both limits.
    ExpectStep(trainer.Step({Tokens(step).Rows(0, kRows)}), kBf16Run[step],
               step == 0 ? 1e-5 : 1e-4);
  }
}

TEST(Gpt2, WeightsAreTheSameBitsAtEveryBudget) {
  const auto train = [](const TrainerOptions& options) {
    const Trainer trainer(options);
    for (int step = 0; step < 3; ++step) {
      trainer.model->set_depth(1 + step);
      const Tokens tokens(step, /*padded=*/true);
      EXPECT_OK(trainer.Step({tokens.Rows(0, kRows), tokens.Rows(1, 1, 33)}));
    }
    EXPECT_EQ(trainer.builder->stats().spilled > 0_B, options.budget != Bytes::Unlimited());
    return trainer.Weights();
  };
  for (const Precision precision : {Precision::kFp32, Precision::kBf16}) {
    const auto resident = train({.precision = precision});
    EXPECT_TRUE(resident ==
                train({precision, Bytes::Unlimited(), ActivationPlacement::kRecompute}));
    EXPECT_TRUE(resident == train({precision, 5760_KiB, ActivationPlacement::kRecompute}));
    EXPECT_TRUE(resident == train({precision, 5760_KiB, ActivationPlacement::kOffload}));
    EXPECT_TRUE(resident == train({precision, 6400_KiB}));
  }
}

TEST(Gpt2, FullSizeModelNeedsLessThan360MiBAtOnce) {
  const auto runtime = Must(Runtime::Open("host"));
  const auto model = Must(Gpt2::Create(*runtime, {}, {.max_rows = 4, .max_length = 256}));
  const auto count = [&](size_t parameter) {
    const std::vector<int64_t>& shape = model->parameters()[parameter].shape;
    return shape[0] * (shape.size() == 2 ? shape[1] : 1);
  };
  int64_t total = 0;
  for (size_t index = 0; index < model->parameters().size(); ++index) total += count(index);
  EXPECT_EQ(total, 124'439'808);
  for (const Stage& stage : model->stages()) {
    Bytes need = 4 * stage.output + stage.saved + stage.scratch;
    for (const size_t parameter : stage.parameters)
      need += Bytes(2 * sizeof(float) * count(parameter));
    EXPECT_LT(need, 360_MiB) << stage.name;
  }
}

TEST(Gpt2, BadBatchIsNamedAndChangesNothing) {
  const Trainer trainer;
  Tokens tokens(0);
  tokens.labels[kLength + 5] = 4200;
  EXPECT_ERROR(trainer.Step({tokens.Rows(0, 1), tokens.Rows(0, 2)}), kInvalidArgument,
               "label 4200 in row 1 at position 5");
  tokens.inputs[3] = -1;
  EXPECT_ERROR(trainer.Step({tokens.Rows(0, 1)}), kInvalidArgument,
               "input -1 in row 0 at position 3");
  EXPECT_ERROR(trainer.Step({tokens.Rows(0, 1, 71)}), kInvalidArgument, "1 rows of 71 tokens");
  ExpectStep(trainer.Step({Tokens(0).Rows(0, kRows)}), kPlainRun[0]);
}

TEST(Gpt2, BadOptionsAreNamed) {
  const auto runtime = Must(Runtime::Open("host"));
  EXPECT_ERROR(Gpt2::Create(*runtime, TinyConfig(), {.max_length = 81}), kInvalidArgument,
               "n_positions, 80");
  EXPECT_ERROR(Gpt2::Create(*runtime, TinyConfig(), {.max_rows = 0}), kInvalidArgument, "0 rows");
  EXPECT_ERROR(Gpt2::Create(*runtime, {.n_head = 0}, {}), kInvalidArgument, "n_head");
}

}  // namespace
}  // namespace tidegate::test
