// A tiny GPT-2 with its builder. The sizes and formulas are those of record.py.

#ifndef TIDEGATE_TESTS_TRAINING_GPT2_FIXTURE_H_
#define TIDEGATE_TESTS_TRAINING_GPT2_FIXTURE_H_

#include <cstdint>
#include <memory>
#include <vector>

#include "tidegate/runtime/runtime.h"
#include "tidegate/training/gpt2/gpt2.h"
#include "tidegate/training/step_builder.h"
#include "tidegate/training/token_batch.h"

namespace tidegate::test {

// No width is a whole number of vectors, and there are two bands of queries, two chunks of logits
// and two slices of the vocabulary.
inline constexpr int kRows = 4;
inline constexpr int kLength = 70;
Gpt2Config TinyConfig();

struct Tokens {
  // The batch of that step. In a padded one, each row is 20 tokens shorter than the one before.
  explicit Tokens(int step, bool padded = false);

  TokenBatch Rows(int first, int count, int length = kLength) const {
    return {count, length, &inputs[first * kLength], &labels[first * kLength]};
  }

  std::vector<int32_t> inputs;
  std::vector<int32_t> labels;
};

struct TrainerOptions {
  Precision precision = Precision::kFp32;
  Bytes budget = Bytes::Unlimited();
  ActivationPlacement activations = ActivationPlacement::kAuto;
  int threads = 2;
};

struct Trainer {
  // Its weights come from the formula, and the race checker is on.
  explicit Trainer(const TrainerOptions& options = {});
  ~Trainer();

  absl::StatusOr<StepResult> Step(const std::vector<TokenBatch>& batches) const;
  // One for each parameter.
  std::vector<std::vector<float>> Weights() const;

  std::unique_ptr<Runtime> runtime;
  std::unique_ptr<Gpt2> model;
  std::unique_ptr<StepBuilder> builder;
};

}  // namespace tidegate::test

#endif  // TIDEGATE_TESTS_TRAINING_GPT2_FIXTURE_H_
