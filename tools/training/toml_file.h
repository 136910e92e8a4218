// Reads TOML into a flat list, so that only one file compiles the library for it.

#ifndef TIDEGATE_TOOLS_TRAINING_TOML_FILE_H_
#define TIDEGATE_TOOLS_TRAINING_TOML_FILE_H_

#include <cstdint>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "absl/status/statusor.h"

namespace tidegate::tools {

struct TomlEntry {
  // A table, an array, a date or a truth value.
  using Other = std::monostate;
  using Value = std::variant<Other, int64_t, double, std::string>;

  // Empty outside any table.
  std::string table;
  std::string key;
  Value value;
  // For messages: `4`, `the text "4"` or `an array`.
  std::string description;
  bool is_table = false;
  uint32_t line = 0;
};

// The top level and one level of tables below it, in the order of the file. An error is
// kInvalidArgument, and begins with "<file>:<line>".
absl::StatusOr<std::vector<TomlEntry>> ParseToml(std::string_view text, const std::string& file);

}  // namespace tidegate::tools

#endif  // TIDEGATE_TOOLS_TRAINING_TOML_FILE_H_
