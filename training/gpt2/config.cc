#include "tidegate/training/gpt2/config.h"

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <span>
#include <system_error>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "nlohmann/json.hpp"
#include "tidegate/base/status.h"
#include "tidegate/io/atomic_file.h"
#include "tidegate/io/file.h"

namespace tidegate {
namespace {

using Json = nlohmann::json;

constexpr Bytes kLargestFile = 1_MiB;
// Nesting is limited because the JSON writer recurses, and could overflow the stack.
constexpr int kDeepestNesting = 64;

struct Count {
  const char* name;
  // Hugging Face lets this name override the first.
  const char* alias;
  int Gpt2Config::* field;
  int least;
  int most;
};

constexpr Count kCounts[] = {
    {"n_layer", "num_hidden_layers", &Gpt2Config::n_layer, 1, 1 << 12},
    {"n_head", "num_attention_heads", &Gpt2Config::n_head, 1, 1 << 18},
    {"n_embd", "hidden_size", &Gpt2Config::n_embd, 1, 1 << 18},
    {"n_positions", "max_position_embeddings", &Gpt2Config::n_positions, 1, 1 << 24},
    {"vocab_size", nullptr, &Gpt2Config::vocab_size, 1, 1 << 24},
    {"n_inner", nullptr, &Gpt2Config::n_inner, 0, 1 << 20},
};

constexpr std::pair<const char*, double Gpt2Config::*> kReals[] = {
    {"layer_norm_epsilon", &Gpt2Config::layer_norm_epsilon},
    {"initializer_range", &Gpt2Config::initializer_range},
};

// For each setting that would change the arithmetic, the values that the model implements. The
// first is the default. The three activations are one formula.
Json ImplementedSettings() {
  return Json::parse(R"({
    "model_type": ["gpt2"],
    "activation_function": ["gelu_new", "gelu_pytorch_tanh", "gelu_fast"],
    "add_cross_attention": [false],
    "pruned_heads": [{}, null],
    "quantization_config": [null],
    "scale_attn_by_inverse_layer_idx": [false],
    "scale_attn_weights": [true],
    "tie_word_embeddings": [true]
  })");
}

std::string Show(const Json& value) { return value.dump(-1, ' ', true).substr(0, 200); }

absl::Status OutOfRange(const char* name, const Count& count, const std::string& value) {
  return absl::InvalidArgumentError(absl::StrCat(name, " must be a whole number from ", count.least,
                                                 " to ", count.most, ", not ", value));
}

absl::StatusOr<Json> ParseObject(const std::string& text) {
  bool too_deep = false;
  Json json;
  try {
    json = Json::parse(text, [&](int depth, Json::parse_event_t, const Json&) {
      too_deep |= depth > kDeepestNesting;
      return !too_deep;
    });
  } catch (const Json::exception& error) {
    return absl::InvalidArgumentError(absl::StrCat("not valid JSON: ", error.what()));
  }
  if (too_deep) return absl::InvalidArgumentError("the JSON is nested too deeply");
  if (!json.is_object()) return absl::InvalidArgumentError("not a JSON object");
  return json;
}

// Removes a setting and returns it, or null.
Json Take(Json& json, const char* name) {
  if (!name || !json.contains(name)) return nullptr;
  Json value = std::move(json[name]);
  json.erase(name);
  return value;
}

absl::StatusOr<Gpt2Config> Parse(const std::string& text) {
  TG_ASSIGN_OR_RETURN(Json json, ParseObject(text));
  const Json implemented = ImplementedSettings();
  // The model type is checked first, so that the error for another architecture says so, and does
  // not name some odd setting.
  std::vector<std::string> names = {"model_type"};
  for (const auto& setting : implemented.items()) names.push_back(setting.key());
  for (const std::string& name : names) {
    const Json& values = implemented[name];
    if (json.contains(name) &&
        std::find(values.begin(), values.end(), json[name]) == values.end()) {
      return absl::InvalidArgumentError(absl::StrCat(name, " is ", Show(json[name]),
                                                     ", but the GPT-2 model implements only ",
                                                     Show(values[0])));
    }
  }

  Gpt2Config config;
  for (const Count& count : kCounts) {
    for (const char* name : {count.name, count.alias}) {
      const Json value = Take(json, name);
      if (value.is_null()) continue;
      if (!value.is_number_unsigned() || std::cmp_greater(value.get<uint64_t>(), count.most)) {
        return OutOfRange(name, count, Show(value));
      }
      config.*count.field = value.get<int>();
    }
  }
  for (const auto& [name, field] : kReals) {
    const Json value = Take(json, name);
    if (value.is_null()) continue;
    if (!value.is_number()) {
      return absl::InvalidArgumentError(absl::StrCat(name, " must be a number, not ", Show(value)));
    }
    config.*field = value.get<double>();
  }
  // These describe the file that was read, not the one that will be written.
  for (const char* name : {"dtype", "torch_dtype", "transformers_version"}) json.erase(name);
  config.other_settings = json.dump();
  TG_RETURN_IF_ERROR(config.Check());
  return config;
}

absl::Status WriteTo(const Gpt2Config& config, const std::string& path) {
  TG_RETURN_IF_ERROR(config.Check());
  // If these were left out, they would get Hugging Face's defaults: dropout, and token ids from
  // GPT-2's own vocabulary.
  TG_ASSIGN_OR_RETURN(Json json,
                      ParseObject(!config.other_settings.empty() ? config.other_settings : R"({
    "attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0,
    "bos_token_id": null, "eos_token_id": null
  })"));
  json["model_type"] = "gpt2";
  json["architectures"] = Json::array({"GPT2LMHeadModel"});
  for (const Count& count : kCounts) json[count.name] = config.*count.field;
  if (config.n_inner == 0) json["n_inner"] = nullptr;
  for (const auto& [name, field] : kReals) json[name] = config.*field;

  const std::string text = json.dump(2) + "\n";
  internal::AtomicFile file(path);
  TG_RETURN_IF_ERROR(file.Open());
  TG_RETURN_IF_ERROR(file.Append(std::as_bytes(std::span(text))));
  return file.Commit();
}

}  // namespace

absl::StatusOr<Gpt2Config> Gpt2Config::Read(const std::string& path) {
  std::error_code ignored;
  const std::string name = std::filesystem::is_directory(path, ignored)
                               ? (std::filesystem::path(path) / "config.json").string()
                               : path;
  TG_ASSIGN_OR_RETURN(const auto file, internal::File::Open(name));
  if (file->info().size > kLargestFile) {
    return absl::InvalidArgumentError(
        absl::StrCat(name, ": ", file->info().size, " is too large for a model's config.json"));
  }
  TG_ASSIGN_OR_RETURN(const std::string text, file->ReadText(0, kLargestFile));
  absl::StatusOr<Gpt2Config> config = Parse(text);
  if (!config.ok()) return WithContext(config.status(), name);
  return config;
}

absl::Status Gpt2Config::Write(const std::string& path) const {
  return WithContext(WriteTo(*this, path), path);
}

absl::Status Gpt2Config::Check() const {
  for (const Count& count : kCounts) {
    const int value = this->*count.field;
    if (value < count.least || value > count.most) {
      return OutOfRange(count.name, count, absl::StrCat(value));
    }
  }
  for (const auto& [name, field] : kReals) {
    if (!std::isfinite(this->*field) || this->*field <= 0) {
      return absl::InvalidArgumentError(
          absl::StrCat(name, " must be a positive number, not ", this->*field));
    }
  }
  if (n_embd % n_head != 0) {
    return absl::InvalidArgumentError(
        absl::StrCat("n_embd, ", n_embd, ", must be a multiple of n_head, ", n_head));
  }
  return absl::OkStatus();
}

}  // namespace tidegate
