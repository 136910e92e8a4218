#include "tidegate/tools/training/config.h"

#include <string>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "gtest/gtest.h"
#include "tidegate/tests/support/status_matchers.h"
#include "tidegate/tools/training/config_keys.h"

namespace tidegate::tools {
namespace {

using test::Must;

constexpr std::string_view kStart = R"([model]
checkpoint = "gpt2"
[data]
path = "train.bin"
sequence_length = 64
[training]
)";

// `more` begins on line 7.
absl::StatusOr<Config> Parse(std::string_view more) {
  return ParseConfig(absl::StrCat(kStart, more), "runs/a.toml");
}

absl::StatusOr<Config> ParseWith(std::string_view from, std::string_view to) {
  return ParseConfig(absl::StrReplaceAll(kStart, {{from, to}}), "a.toml");
}

TEST(ConfigTest, ReadsEachKindOfValue) {
  const Config config = Must(Parse(R"(max_steps = 1_000
learning_rate = 1
adam_eps = 1e-6
optimizer = "AdamW"
precision = "BF16"
cpu_threads = 3
[offload]
weights = "home"
activations = "recompute"
spill_dir = "/scratch")"));
  EXPECT_EQ(config.checkpoint, "runs/gpt2");
  EXPECT_EQ(config.data_path, "runs/train.bin");
  EXPECT_EQ(config.max_steps, 1000);
  EXPECT_EQ(config.learning_rate, 1);
  EXPECT_EQ(config.step.optimizer.epsilon, 1e-6);
  EXPECT_EQ(config.step.precision, Precision::kBf16);
  EXPECT_EQ(config.step.threads, 3);
  EXPECT_EQ(config.step.weights, WeightPlacement::kHome);
  EXPECT_EQ(config.step.activations, ActivationPlacement::kRecompute);
  EXPECT_EQ(config.step.offload.spill_dir, "/scratch");
  EXPECT_EQ(config.Where("training.adam_eps"), "runs/a.toml:9");
}

TEST(ConfigTest, ATxtFileIsTextUnlessTheFormatIsSet) {
  EXPECT_EQ(Must(Parse("")).format, DataFormat::kUint16);
  EXPECT_EQ(Must(ParseWith(".bin\"", ".TXT\"")).format, DataFormat::kText);
  EXPECT_EQ(Must(ParseWith(".bin\"", ".txt\"\nformat = 'uint32'")).format, DataFormat::kUint32);
}

TEST(ConfigTest, AnUnknownKeyIsNamedWithItsLineAndTheNearest) {
  EXPECT_ERROR(Parse("\nlearnig_rate = 1"), kInvalidArgument,
               R"(a.toml:8: there is no key "learnig_rate" in [training]. The nearest is )"
               "learning_rate in [training]");
  EXPECT_ERROR(Parse("warmup = 1"), kInvalidArgument, "nearest is warmup_steps");
  EXPECT_ERROR(Parse("lr = 1"), kInvalidArgument, "nearest is learning_rate");
  EXPECT_ERROR(Parse("order = 'bucketed'"), kInvalidArgument, "nearest is order in [data]");
  EXPECT_ERROR(Parse("[ofload]"), kInvalidArgument,
               R"(:7: there is no table "ofload". The nearest is [offload])");
  EXPECT_ERROR(ParseWith("[model]", ""), kInvalidArgument, R"("checkpoint" outside a table)");
}

TEST(ConfigTest, AWrongValueIsNamedWithItsLineAndWhatWouldDo) {
  EXPECT_ERROR(
      Parse("batch_size = '4'"), kInvalidArgument,
      R"(:7: training.batch_size must be a whole number from 1 to 16777216, not the text)");
  for (const std::string setting :
       {"batch_size = 0", "batch_size = 4.5", "batch_size = true", "batch_size = [4]",
        "max_steps = 4294967297", "learning_rate = nan", "learning_rate = inf",
        "learning_rate = -1e-3", "adam_beta2 = 1", "adam_eps = 0", "min_lr_ratio = 1.01"}) {
    EXPECT_ERROR(Parse(setting), kInvalidArgument,
                 ":7: training." + setting.substr(0, setting.find(' ')) + " must be");
  }
  EXPECT_ERROR(Parse("optimizer = 'sgd'"), kInvalidArgument, R"("adamw", not the text "sgd")");
  EXPECT_ERROR(ParseWith("[training]", "[[training]]"), kInvalidArgument, "must be a table");
}

TEST(ConfigTest, ThereMustBeExactlyOneModelAndSomeData) {
  EXPECT_ERROR(ParseWith("[data]", "n_layer = 2\n[data]"), kInvalidArgument,
               ":3: model.n_layer is set beside model.checkpoint");
  EXPECT_ERROR(ParseWith("checkpoint = \"gpt2\"", "n_layer = 2"), kInvalidArgument,
               "model.n_head is missing");
  EXPECT_ERROR(ParseWith("checkpoint = \"gpt2\"",
                         "n_layer=1\nn_head=3\nn_embd=8\nn_positions=64\nvocab_size=9"),
               kInvalidArgument, ":3: model.n_head, 3, must divide model.n_embd, 8");
  EXPECT_ERROR(ParseWith("sequence_length = 64", ""), kInvalidArgument,
               "data.sequence_length is missing");
}

TEST(ConfigTest, ReadsWhatWindowsSaves) {
  const std::string text = "\xef\xbb\xbf" + absl::StrReplaceAll(kStart, {{"\n", " \r\n"}});
  EXPECT_EQ(Must(ParseConfig(text, "a.toml")).sequence_length, 64);
  // PowerShell's `>` writes UTF-16.
  std::string utf16 = "\xff\xfe";
  for (const char c : text.substr(3)) utf16 += {c, '\0'};
  EXPECT_EQ(Must(ParseConfig(utf16, "a.toml")).sequence_length, 64);
}

TEST(ConfigTest, BrokenTomlIsShownWithAWayToMendIt) {
  EXPECT_ERROR(Parse("min_lr_ratio = 0,1"), kInvalidArgument, R"(:7: "min_lr_ratio = 0,1" is not)");
  EXPECT_ERROR(Parse("seed = 1\nseed = 2"), kInvalidArgument, ":8:");
  EXPECT_ERROR(ParseWith("train.bin", R"(C:\data\x)"), kInvalidArgument, "in single quotes");
  EXPECT_ERROR(ParseWith("\"gpt2\"", "\u201cgpt2\u201d"), kInvalidArgument, "straight quotes");
  EXPECT_ERROR(Parse("# caf\xe9 noir\n"), kInvalidArgument, "as UTF-8");
  EXPECT_ERROR(ParseConfig({"\xff\xfe[\0m", 5}, "a.toml"), kInvalidArgument, "saved as UTF-8");
  EXPECT_ERROR(Parse("seed =\u00a01"), kInvalidArgument, "no-break space");
  EXPECT_ERROR(Parse("```"), kInvalidArgument, "Markdown fence");
  EXPECT_ERROR(ParseWith("\n", "\r"), kInvalidArgument, "LF or CRLF");
  EXPECT_ERROR(ParseConfig("", "a.toml"), kInvalidArgument, "it has no settings");
  // toml++ alone has undefined behaviour on these, or overflows its stack.
  std::string deep;
  for (int i = 0; i < 200'000; ++i) deep += "a.";
  for (const std::string& text : {deep + "a = 1", std::string("\u00e9 = 1"), std::string("[=]")}) {
    EXPECT_ERROR(Parse(text), kInvalidArgument, ":7:");
  }
}

// Checkpoints hold this text, and stand for any key that they lack by its default.
TEST(ConfigTest, DefaultsAndTheirSpellingNeverChange) {
  const Settings frozen = {{"data.end_token", "unset"},
                           {"data.format", "uint16"},
                           {"data.order", "sequential"},
                           {"data.sequence_length", "64"},
                           {"training.adam_beta1", "0.9"},
                           {"training.adam_beta2", "0.95"},
                           {"training.adam_eps", "1e-08"},
                           {"training.batch_size", "4"},
                           {"training.bucket_multiplier", "32"},
                           {"training.cpu_threads", "0"},
                           {"training.data_epoch_offset", "0"},
                           {"training.grad_clip", "1"},
                           {"training.gradient_accumulation", "1"},
                           {"training.learning_rate", "3e-04"},
                           {"training.min_lr_ratio", "0.1"},
                           {"training.optimizer", "adamw"},
                           {"training.precision", "fp32"},
                           {"training.prefix_crop_min_remaining_tokens", "1"},
                           {"training.prefix_crop_probability", "0"},
                           {"training.recurrent_steps", "1"},
                           {"training.recurrent_steps_ramp", "0"},
                           {"training.recurrent_steps_start", "unset"},
                           {"training.seed", "0"},
                           {"training.warmup_steps", "0"},
                           {"training.weight_decay", "0.1"}};
  EXPECT_EQ(DecisiveSettings(Must(Parse(""))), frozen);
  EXPECT_EQ(DecisiveSettings(Must(Parse("grad_clip = 1\nlearning_rate = 0.000_30"))), frozen);
}

}  // namespace
}  // namespace tidegate::tools
