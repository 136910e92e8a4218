#include "tidegate/tools/training/config_keys.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdint>
#include <limits>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"

namespace tidegate::tools {
namespace {

using Value = TomlEntry::Value;

// Far beyond any run, and small enough that no product of two settings overflows.
constexpr int64_t kMostSize = 1 << 24;
constexpr int64_t kMostCount = std::numeric_limits<int32_t>::max();
constexpr int64_t kMostRepeats = 1 << 16;
constexpr int64_t kMostThreads = 1024;
constexpr int64_t kMostWorkers = 256;
constexpr int64_t kMostDepth = 1024;

std::string TextOf(int64_t value) { return absl::StrCat(value); }
std::string TextOf(std::optional<int64_t> value) { return value ? TextOf(*value) : "unset"; }
std::string TextOf(int value) { return absl::StrCat(value); }

template <typename Member>
ConfigKey Whole(std::string_view name, Member& member, int64_t least, int64_t most) {
  const auto set = [&member, least, most](const Value& value) {
    const int64_t* number = std::get_if<int64_t>(&value);
    if (number == nullptr || *number < least || *number > most) return false;
    member = static_cast<Member>(*number);
    return true;
  };
  return {name, absl::StrCat("a whole number from ", least, " to ", most), set,
          [&member] { return TextOf(member); }};
}

struct Range {
  std::string_view text;
  bool (*has)(double);
};

// The optimizer computes in fp32. Every test is false for a NaN.
constexpr double kMostFloat = std::numeric_limits<float>::max();
constexpr double kLeastFloat = std::numeric_limits<float>::min();
constexpr Range kNotNegative = {"a finite number, 0 or more",
                                [](double x) { return x >= 0 && x <= kMostFloat; }};
constexpr Range kPositive = {"a finite number above 0",
                             [](double x) { return x >= kLeastFloat && x <= kMostFloat; }};
constexpr Range kFraction = {"a number from 0 to 1", [](double x) { return x >= 0 && x <= 1; }};
constexpr Range kBelowOne = {"a number from 0 to less than 1",
                             [](double x) { return x >= 0 && x < 1; }};

ConfigKey Real(std::string_view name, double& member, Range range) {
  const auto set = [&member, range](const Value& value) {
    double number = std::numeric_limits<double>::quiet_NaN();
    if (const auto* whole = std::get_if<int64_t>(&value)) number = static_cast<double>(*whole);
    if (const auto* real = std::get_if<double>(&value)) number = *real;
    if (!range.has(number)) return false;
    member = number == 0 ? 0 : number;  // Turns -0 into 0.
    return true;
  };
  return {name, std::string(range.text), set, [&member] { return ExactText(member); }};
}

ConfigKey Path(std::string_view name, std::string& member) {
  const auto set = [&member](const Value& value) {
    const auto* text = std::get_if<std::string>(&value);
    if (text == nullptr || text->empty() || absl::StrContains(*text, '\0')) return false;
    member = *text;
    return true;
  };
  return {name, "a path in quotes", set, [&member] { return member; }};
}

// Names are matched in any letter case.
template <typename T>
ConfigKey Choice(std::string_view name, T& member,
                 const std::vector<std::pair<std::string_view, T>>& choices) {
  std::string expected;
  for (const auto& choice : choices) {
    const char* separator = &choice == &choices.back() ? " or " : ", ";
    absl::StrAppend(&expected, expected.empty() ? "" : separator, "\"", choice.first, "\"");
  }
  const auto set = [&member, choices](const Value& value) {
    const auto* text = std::get_if<std::string>(&value);
    const auto choice = std::ranges::find_if(choices, [text](const auto& candidate) {
      return text != nullptr && absl::EqualsIgnoreCase(*text, candidate.first);
    });
    if (choice != choices.end()) member = choice->second;
    return choice != choices.end();
  };
  const auto get = [&member, choices] {
    return std::string(
        std::ranges::find(choices, member, &std::pair<std::string_view, T>::second)->first);
  };
  return {name, expected, set, get};
}

std::vector<ConfigKey> DecisiveKeysOf(Config& c) {
  using enum DataFormat;
  using enum DataOrder;
  OptimizerOptions& optimizer = c.step.optimizer;
  return {
      Choice("data.format", c.format, {{"uint16", kUint16}, {"uint32", kUint32}, {"text", kText}}),
      Whole("data.sequence_length", c.sequence_length, 1, kMostSize),
      Choice("data.order", c.order, {{"sequential", kSequential}, {"bucketed", kBucketed}}),
      Whole("data.end_token", c.end_token, 0, kMostCount),
      Whole("training.batch_size", c.batch_size, 1, kMostSize),
      Whole("training.gradient_accumulation", c.gradient_accumulation, 1, kMostRepeats),
      Whole("training.seed", c.seed, 0, std::numeric_limits<int64_t>::max()),
      Choice("training.precision", c.step.precision,
             {{"fp32", Precision::kFp32}, {"bf16", Precision::kBf16}}),
      Choice("training.optimizer", optimizer.name, {{"adamw", "adamw"}}),
      Real("training.learning_rate", c.learning_rate, kNotNegative),
      Real("training.weight_decay", optimizer.weight_decay, kNotNegative),
      Real("training.adam_beta1", optimizer.beta1, kBelowOne),
      Real("training.adam_beta2", optimizer.beta2, kBelowOne),
      Real("training.adam_eps", optimizer.epsilon, kPositive),
      Real("training.grad_clip", optimizer.gradient_clip, kNotNegative),
      Whole("training.warmup_steps", c.warmup_steps, -kMostCount, kMostCount),
      Real("training.min_lr_ratio", c.min_lr_ratio, kFraction),
      // The number of threads decides how sums are split, and so how they round.
      Whole("training.cpu_threads", c.step.threads, 0, kMostThreads),
      Whole("training.bucket_multiplier", c.bucket_multiplier, 1, kMostSize),
      Whole("training.data_epoch_offset", c.data_epoch_offset, 0, kMostCount),
      Real("training.prefix_crop_probability", c.prefix_crop_probability, kFraction),
      Whole("training.prefix_crop_min_remaining_tokens", c.prefix_crop_min_remaining_tokens, 1,
            kMostSize),
      Whole("training.recurrent_steps", c.recurrent_steps, 1, kMostDepth),
      Whole("training.recurrent_steps_start", c.recurrent_steps_start, 1, kMostDepth),
      Whole("training.recurrent_steps_ramp", c.recurrent_steps_ramp, -kMostCount, kMostCount),
  };
}

}  // namespace

std::vector<ConfigKey> KeysOf(Config& config) {
  std::vector<ConfigKey> keys = {
      Path("model.checkpoint", config.checkpoint),
      Whole("model.n_layer", config.n_layer, 1, kMostRepeats),
      Whole("model.n_head", config.n_head, 1, kMostSize),
      Whole("model.n_embd", config.n_embd, 1, kMostSize),
      Whole("model.n_positions", config.n_positions, 1, kMostSize),
      Whole("model.vocab_size", config.vocab_size, 1, kMostSize),
      Path("data.path", config.data_path),
      Whole("training.max_steps", config.max_steps, 1, kMostCount),
      Whole("training.epochs", config.epochs, 1, kMostSize),
      Whole("training.lr_decay_steps", config.lr_decay_steps, -kMostCount, kMostCount),
      Whole("training.num_workers", config.num_workers, 0, kMostWorkers),
      Whole("training.checkpoint_every", config.checkpoint_every, 0, kMostCount),
      Choice("offload.weights", config.step.weights,
             {{"auto", WeightPlacement::kAuto},
              {"device", WeightPlacement::kDevice},
              {"home", WeightPlacement::kHome}}),
      Choice("offload.activations", config.step.activations,
             {{"auto", ActivationPlacement::kAuto},
              {"keep", ActivationPlacement::kKeep},
              {"recompute", ActivationPlacement::kRecompute},
              {"offload", ActivationPlacement::kOffload}}),
      Path("offload.spill_dir", config.step.offload.spill_dir),
  };
  std::ranges::move(DecisiveKeysOf(config), std::back_inserter(keys));
  return keys;
}

Settings DecisiveSettings(Config config) {
  Settings settings;
  for (const ConfigKey& key : DecisiveKeysOf(config)) settings.emplace(key.name, key.get());
  return settings;
}

std::string ExactText(double value) {
  std::array<char, 32> text{};
  return {text.data(), std::to_chars(text.data(), text.data() + text.size(), value).ptr};
}

}  // namespace tidegate::tools
