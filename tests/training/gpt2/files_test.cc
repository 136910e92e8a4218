// The model's configuration and weights, in and out of Hugging Face folders.

#include "tidegate/tests/offload/files.h"

#include <cmath>
#include <numeric>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "gtest/gtest.h"
#include "tests/training/gpt2/fixture.h"
#include "tidegate/memory/cast.h"
#include "tidegate/tests/support/status_matchers.h"
#include "tidegate/training/gpt2/config.h"
#include "tidegate/training/gpt2/weights.h"

namespace tidegate::test {
namespace {

TEST(Gpt2Config, KeepsWhatItDoesNotUse) {
  const ScratchFolder folder;
  folder.Write("config.json",
               R"({"model_type": "gpt2", "n_layer": 6, "hidden_size": 96, "n_inner": null,
      "layer_norm_epsilon": 1e-6, "attn_pdrop": 0.1, "eos_token_id": 7, "dtype": "float16"})");
  const Gpt2Config config = Must(Gpt2Config::Read(folder.path()));
  EXPECT_EQ(config.n_layer, 6);
  EXPECT_EQ(config.inner(), 384);
  EXPECT_EQ(config.layer_norm_epsilon, 1e-6);
  ASSERT_OK(config.Write(folder.PathOf("config.json")));
  EXPECT_TRUE(folder.Read("config.json").find(R"("eos_token_id": 7)") != std::string::npos);
  EXPECT_TRUE(folder.Read("config.json").find("float16") == std::string::npos);
}

TEST(Gpt2Config, RefusesByNameWhatTheModelDoesNotImplement) {
  const ScratchFolder folder;
  const std::pair<std::string, std::string> cases[] = {
      {R"({"model_type": "llama", "activation_function": "silu"})", R"(model_type is "llama")"},
      {R"({"activation_function": "gelu"})", R"(activation_function is "gelu")"},
      {R"({"tie_word_embeddings": false})", "tie_word_embeddings is false"},
      {R"({"scale_attn_weights": false})", "scale_attn_weights"},
      {R"({"scale_attn_by_inverse_layer_idx": true})", "scale_attn_by_inverse_layer_idx"},
      {R"({"add_cross_attention": true})", "add_cross_attention"},
      {R"({"pruned_heads": {"0": [1]}})", "pruned_heads"},
      {R"({"n_layer": "12"})", "n_layer must be a whole number"},
      {R"({"n_layer": 4294967297})", "not 4294967297"},
      {R"({"vocab_size": 0})", "vocab_size must be"},
      {R"({"n_head": 5})", "multiple of n_head, 5"},
      {R"({"layer_norm_epsilon": -1})", "layer_norm_epsilon must be"},
      {"{\n\"n_layer\": }", "line 2"},
      {"[]", "not a JSON object"},
      {R"({"a":)" + std::string(100'000, '[') + std::string(100'000, ']') + "}",
       "nested too deeply"},
  };
  for (const auto& [text, message] : cases) {
    EXPECT_ERROR(Gpt2Config::Read(folder.Write("config.json", text)), kInvalidArgument, message);
  }
  EXPECT_ERROR(Gpt2Config::Read(folder.PathOf("absent")), kNotFound, "absent");
}

class Gpt2Weights : public testing::Test {
 protected:
  // The values are exact in every dtype, and differ from one tensor and place to the next.
  std::vector<TestTensor> Tensors(const std::string& prefix, Dtype dtype) {
    std::vector<TestTensor> tensors;
    expected_ = trainer_.Weights();
    for (size_t index = 0; index < expected_.size(); ++index) {
      std::vector<float>& values = expected_[index];
      for (size_t at = 0; at < values.size(); ++at)
        values[at] = static_cast<float>((at + index) % 251) / 8;
      std::string bytes(values.size() * BitWidth(dtype) / 8, '\0');
      EXPECT_OK(Cast(dtype, std::as_writable_bytes(std::span(bytes)), Dtype::kF32,
                     std::as_bytes(std::span(values))));
      const ParameterInfo& parameter = trainer_.model->parameters()[index];
      tensors.push_back({absl::StrCat(prefix, absl::StripPrefix(parameter.name, "transformer.")),
                         bytes, std::string(DtypeName(dtype)),
                         absl::StrCat("[", absl::StrJoin(parameter.shape, ","), "]")});
    }
    return tensors;
  }

  absl::Status Load(const Trainer& trainer, const std::vector<TestTensor>& tensors) const {
    folder_.Write("model.safetensors", Safetensors(tensors));
    return LoadGpt2(*trainer.model, *trainer.builder, folder_.path());
  }

  const ScratchFolder folder_;
  const Trainer trainer_;
  std::vector<std::vector<float>> expected_;
};

TEST_F(Gpt2Weights, SavedFolderLoadsAsTheSameBits) {
  ASSERT_OK(trainer_.Step({Tokens(0).Rows(0, kRows)}));
  ASSERT_OK(SaveGpt2(*trainer_.model, *trainer_.builder, folder_.PathOf("new/run")));
  Gpt2Config config = Must(Gpt2Config::Read(folder_.PathOf("new/run")));
  config.other_settings.clear();
  EXPECT_EQ(config, TinyConfig());

  const Trainer other({.precision = Precision::kBf16, .budget = 5760_KiB});
  ASSERT_FALSE(other.Weights() == trainer_.Weights());
  ASSERT_OK(LoadGpt2(*other.model, *other.builder, folder_.PathOf("new/run")));
  EXPECT_TRUE(other.Weights() == trainer_.Weights());
}

TEST_F(Gpt2Weights, LoadsEveryDtypeWithMasksAndATiedHead) {
  for (const auto& [prefix, dtype] :
       {std::pair{"", Dtype::kF32}, {"transformer.", Dtype::kF16}, {"", Dtype::kBf16}}) {
    std::vector<TestTensor> tensors = Tensors(prefix, dtype);
    tensors.push_back(tensors[0]);
    tensors.back().name = "lm_head.weight";
    tensors.push_back({absl::StrCat(prefix, "h.0.attn.bias"), "mask"});
    tensors.push_back({absl::StrCat(prefix, "h.0.attn.masked_bias"), "mask"});
    const Trainer trainer;
    ASSERT_OK(Load(trainer, tensors));
    EXPECT_TRUE(trainer.Weights() == expected_);
  }
}

TEST_F(Gpt2Weights, HeadStandsInForTheEmbedding) {
  std::vector<TestTensor> tensors = Tensors("transformer.", Dtype::kF32);
  tensors[0].name = "lm_head.weight";
  ASSERT_OK(Load(trainer_, tensors));
  EXPECT_TRUE(trainer_.Weights() == expected_);
}

TEST_F(Gpt2Weights, EveryFaultIsNamedAndNothingChanges) {
  std::vector<TestTensor> tensors = Tensors("", Dtype::kF32);
  tensors.push_back(tensors[0]);
  tensors.back().name = "lm_head.weight";
  tensors.back().bytes.back() ^= 1;
  tensors[1].shape = "[20,80]";
  tensors[2].dtype = "I32";
  tensors[3].name = "h.3.ln_1.bias";
  tensors.push_back(tensors[4]);
  tensors.back().name.insert(0, "transformer.");
  const auto before = trainer_.Weights();
  const absl::Status status = Load(trainer_, tensors);
  for (const char* fault :
       {R"("lm_head.weight" differs from "wte.weight")",
        R"("wpe.weight" has the shape [20, 80], not [80, 20])", R"("h.0.ln_1.weight" is I32)",
        R"("h.0.ln_1.bias" is missing)", R"("h.3.ln_1.bias" is not part of the model)",
        R"("transformer.h.0.attn.c_attn.weight" is also there)"}) {
    EXPECT_ERROR(status, kInvalidArgument, fault);
  }
  EXPECT_TRUE(trainer_.Weights() == before);
}

TEST_F(Gpt2Weights, SeedGivesGpt2sScheme) {
  const auto from_seed = [&](uint64_t seed) {
    EXPECT_OK(InitializeGpt2(*trainer_.model, *trainer_.builder, seed));
    return trainer_.Weights();
  };
  const auto weights = from_seed(1);
  EXPECT_FALSE(from_seed((uint64_t{1} << 32) + 1) == weights);
  EXPECT_TRUE(from_seed(1) == weights);
  EXPECT_NE(weights[0][0], weights[1][0]);
  for (size_t index = 0; index < weights.size(); ++index) {
    const ParameterInfo& parameter = trainer_.model->parameters()[index];
    const std::vector<float>& values = weights[index];
    SCOPED_TRACE(parameter.name);
    if (parameter.shape.size() == 1) {
      EXPECT_EQ(values,
                std::vector<float>(values.size(), parameter.name.ends_with("bias") ? 0 : 1));
      continue;
    }
    const auto count = static_cast<double>(values.size());
    const double deviation = parameter.name.ends_with("c_proj.weight") ? 0.02 / std::sqrt(6) : 0.02;
    const double error = 4 * deviation / std::sqrt(count);
    EXPECT_NEAR(std::accumulate(values.begin(), values.end(), 0.0) / count, 0, error);
    EXPECT_NEAR(
        std::sqrt(std::inner_product(values.begin(), values.end(), values.begin(), 0.0) / count),
        deviation, error);
  }
}

}  // namespace
}  // namespace tidegate::test
