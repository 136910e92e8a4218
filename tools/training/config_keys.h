// Every key of a config: its name, the values that it takes, and whether it decides the results.

#ifndef TIDEGATE_TOOLS_TRAINING_CONFIG_KEYS_H_
#define TIDEGATE_TOOLS_TRAINING_CONFIG_KEYS_H_

#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "tidegate/tools/training/config.h"
#include "tidegate/tools/training/toml_file.h"

namespace tidegate::tools {

// Bound to a member of one Config, which must outlive it.
struct ConfigKey {
  // Such as "data.path".
  std::string_view name;
  // Completes "it must be ...".
  std::string expected;
  // False, with nothing changed, if the value is not one of those.
  std::function<bool(const TomlEntry::Value&)> set;
  // Exact, and the same for every spelling of a value. Checkpoints hold this text.
  std::function<std::string()> get;
};

std::vector<ConfigKey> KeysOf(Config& config);

// From a key's name to its value.
using Settings = std::map<std::string, std::string>;

// The keys that decide a step's results, apart from those that name the model and the data.
Settings DecisiveSettings(Config config);

// The shortest text that reads back as `value`.
std::string ExactText(double value);

}  // namespace tidegate::tools

#endif  // TIDEGATE_TOOLS_TRAINING_CONFIG_KEYS_H_
