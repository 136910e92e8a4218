#include "tidegate/tools/training/config.h"

#include <algorithm>
#include <array>
#include <filesystem>
#include <memory>
#include <numeric>
#include <span>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "tidegate/base/internal/quote.h"
#include "tidegate/base/status.h"
#include "tidegate/io/file.h"
#include "tidegate/tools/cli/text.h"
#include "tidegate/tools/training/config_keys.h"
#include "tidegate/tools/training/toml_file.h"

namespace tidegate::tools {
namespace {

using internal::Quote;

constexpr Bytes kLargestFile = 1_MiB;
constexpr auto kTables = std::to_array<std::string_view>({"model", "data", "training", "offload"});
constexpr auto kSizes = std::to_array<std::string_view>(
    {"model.n_layer", "model.n_head", "model.n_embd", "model.n_positions", "model.vocab_size"});

std::string_view TableOf(std::string_view name) { return name.substr(0, name.find('.')); }
std::string_view KeyOf(std::string_view name) { return name.substr(name.find('.') + 1); }

// The Levenshtein distance. It is at most 2 if `typed` is a part of `known`, as "warmup" is.
size_t Distance(std::string_view typed, std::string_view known) {
  const std::string lower = absl::AsciiStrToLower(typed.substr(0, 100));
  std::vector<size_t> row(known.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : lower) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j < row.size(); ++j) {
      const size_t replace = diagonal + (letter == known[j - 1] ? 0 : 1);
      diagonal = std::exchange(row[j], std::min({replace, row[j] + 1, row[j - 1] + 1}));
    }
  }
  const bool part = lower.size() > 2 && absl::StrContains(known, lower);
  return part ? std::min<size_t>(row.back(), 2) : row.back();
}

// Translates other trainers' names for a key, which the edit distance would not find.
std::string_view Expand(std::string_view key) {
  if (key == "lr") return "learning_rate";
  if (key == "seq_len" || key == "block_size") return "sequence_length";
  if (key == "max_grad_norm") return "grad_clip";
  return key;
}

std::string Unknown(const TomlEntry& entry, std::span<const ConfigKey> keys) {
  if (entry.table.empty() && entry.is_table) {
    const std::string_view nearest = std::ranges::min(
        kTables, {}, [&](std::string_view table) { return Distance(entry.key, table); });
    return absl::StrCat("there is no table ", Quote(entry.key), ". The nearest is [", nearest,
                        "].");
  }
  const ConfigKey& nearest = *std::ranges::min_element(keys, {}, [&](const ConfigKey& key) {
    return std::pair(Distance(Expand(entry.key), KeyOf(key.name)),
                     TableOf(key.name) != entry.table);
  });
  return absl::StrCat(
      "there is no key ", Quote(entry.key),
      entry.table.empty() ? " outside a table" : absl::StrCat(" in [", entry.table, "]"),
      ". The nearest is ", KeyOf(nearest.name), " in [", TableOf(nearest.name), "].");
}

absl::Status Refuse(std::string_view where, std::string_view cause) {
  return absl::InvalidArgumentError(absl::StrCat(where, ": ", cause));
}

absl::Status Apply(const TomlEntry& entry, std::span<const ConfigKey> keys, Config& config) {
  const std::string where = absl::StrCat(config.file, ":", entry.line);
  if (entry.table.empty() && std::ranges::count(kTables, entry.key) > 0) {
    if (entry.is_table) return absl::OkStatus();
    return Refuse(where, absl::StrCat(entry.key, " must be a table, headed [", entry.key, "], not ",
                                      entry.description));
  }
  const std::string name = absl::StrCat(entry.table, ".", entry.key);
  const auto key = std::ranges::find(keys, name, &ConfigKey::name);
  if (key == keys.end()) return Refuse(where, Unknown(entry, keys));
  if (!key->set(entry.value)) {
    return Refuse(where,
                  absl::StrCat(name, " must be ", key->expected, ", not ", entry.description));
  }
  config.lines[name] = entry.line;
  return absl::OkStatus();
}

absl::Status CheckModel(const Config& config) {
  if (config.lines.empty()) {
    return Refuse(config.file, "it has no settings. It needs at least [model] and [data].");
  }
  const bool loaded = !config.checkpoint.empty();
  for (const std::string_view size : kSizes) {
    if (loaded != config.lines.contains(size)) continue;
    return Refuse(config.Where(size),
                  absl::StrCat(size, loaded ? " is set beside model.checkpoint" : " is missing",
                               ". [model] takes either checkpoint, or all of n_layer, n_head, "
                               "n_embd, n_positions and vocab_size."));
  }
  if (loaded || config.n_embd % config.n_head == 0) return absl::OkStatus();
  return Refuse(
      config.Where("model.n_head"),
      absl::StrCat("model.n_head, ", config.n_head, ", must divide model.n_embd, ", config.n_embd));
}

absl::Status CheckData(const Config& config) {
  for (const std::string_view name : {"data.path", "data.sequence_length"}) {
    if (!config.lines.contains(name)) return Refuse(config.file, absl::StrCat(name, " is missing"));
  }
  return absl::OkStatus();
}

}  // namespace

std::string Config::Where(std::string_view key) const {
  const auto line = lines.find(key);
  return line == lines.end() ? file : absl::StrCat(file, ":", line->second);
}

absl::StatusOr<Config> ParseConfig(std::string_view bytes, const std::string& file) {
  const absl::StatusOr<std::string> text = DecodeText(std::string(bytes));
  if (!text.ok()) {
    return Refuse(file,
                  absl::StrCat(text.status().message(), ". A config is TOML, saved as UTF-8."));
  }
  TG_ASSIGN_OR_RETURN(const std::vector<TomlEntry> entries, ParseToml(*text, file));
  Config config{.file = file};
  const std::vector<ConfigKey> keys = KeysOf(config);
  for (const TomlEntry& entry : entries) TG_RETURN_IF_ERROR(Apply(entry, keys, config));
  TG_RETURN_IF_ERROR(CheckModel(config));
  TG_RETURN_IF_ERROR(CheckData(config));

  if (!config.lines.contains("data.format") && absl::EndsWithIgnoreCase(config.data_path, ".txt")) {
    config.format = DataFormat::kText;
  }
  const std::filesystem::path folder = std::filesystem::path(file).parent_path();
  for (std::string* path :
       {&config.checkpoint, &config.data_path, &config.step.offload.spill_dir}) {
    if (!path->empty()) *path = folder / *path;
  }
  return config;
}

absl::StatusOr<Config> ReadConfig(const std::string& file) {
  TG_ASSIGN_OR_RETURN(const std::shared_ptr<internal::File> opened, internal::File::Open(file));
  if (opened->info().size > kLargestFile) {
    return Refuse(file, absl::StrCat("a config is a TOML file of at most ", kLargestFile,
                                     ", and this has ", opened->info().size));
  }
  TG_ASSIGN_OR_RETURN(const std::string bytes, opened->ReadText(0, kLargestFile));
  return ParseConfig(bytes, file);
}

}  // namespace tidegate::tools
