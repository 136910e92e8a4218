#include "tests/training/gpt2/fixture.h"

#include <algorithm>

#include "gtest/gtest.h"
#include "tidegate/tests/support/status_matchers.h"

namespace tidegate::test {
namespace {

int64_t Scramble(int64_t stream, int64_t position) {
  const int64_t index = position + 977 * stream;
  return (index * index % 65521 * 31421 + index * 6927 + stream) % 65521;
}

}  // namespace

Gpt2Config TinyConfig() {
  return {.n_layer = 3, .n_head = 2, .n_embd = 20, .n_positions = 80, .vocab_size = 4200};
}

Tokens::Tokens(int step, bool padded) {
  for (int row = 0; row < kRows; ++row) {
    const auto word = [&](int at) {
      return Scramble(1000 + step, row * (kLength + 1) + at) % 60 * 71;
    };
    for (int at = 0; at < kLength; ++at) {
      const bool padding = padded && at >= kLength - 20 * row;
      inputs.push_back(padding ? 0 : word(at));
      labels.push_back(padding ? -1 : word(at + 1));
    }
  }
}

Trainer::Trainer(const TrainerOptions& options)
    : runtime(
          Must(Runtime::Open("host", {.budget = options.budget, .granule = 4_KiB, .check = true}))),
      model(Must(Gpt2::Create(*runtime, TinyConfig(),
                              {.precision = options.precision,
                               .max_rows = kRows,
                               .max_length = kLength,
                               .threads = options.threads}))),
      // Small slices, so that a tensor is imported and exported in several pieces.
      builder(Must(StepBuilder::Create(
          *runtime, *model,
          {.precision = options.precision, .activations = options.activations, .slice = 64_KiB}))) {
  for (size_t index = 0; index < model->parameters().size(); ++index) {
    const ParameterInfo& parameter = model->parameters()[index];
    const float base = parameter.shape.size() == 1 && parameter.name.ends_with("weight") ? 1 : 0;
    int64_t position = 0;
    EXPECT_OK(builder->Import(index, StateKind::kValue, [&](std::span<float> values) {
      for (float& value : values) {
        value = static_cast<float>(Scramble(index, position++) - 32760) / 131072 + base;
      }
      return absl::OkStatus();
    }));
  }
}

Trainer::~Trainer() { EXPECT_EQ(runtime->checker()->races(), 0); }

absl::StatusOr<StepResult> Trainer::Step(const std::vector<TokenBatch>& batches) const {
  std::vector<MicroBatch> micro_batches;
  for (const TokenBatch& batch : batches) {
    const int size = batch.rows * batch.length;
    micro_batches.push_back({&batch, size - std::count(batch.labels, batch.labels + size, -1)});
  }
  return builder->Step(micro_batches, 1e-2);
}

std::vector<std::vector<float>> Trainer::Weights() const {
  std::vector<std::vector<float>> weights(model->parameters().size());
  for (size_t index = 0; index < weights.size(); ++index) {
    EXPECT_OK(builder->Export(index, StateKind::kValue, [&](std::span<const float> values) {
      weights[index].insert(weights[index].end(), values.begin(), values.end());
      return absl::OkStatus();
    }));
  }
  return weights;
}

}  // namespace tidegate::test
