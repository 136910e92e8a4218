// Reads the plain data in a Python pickle of any protocol. Nothing in it is run or imported.
//
// A reference shares its value and nothing recurses, so time and memory are in proportion to the
// input. Lists may therefore repeat or hold themselves: whoever walks them must count the steps.
// Errors are kInvalidArgument, with the byte's offset. A Pickle is immutable.

#ifndef TIDEGATE_TOOLS_REPLAY_SNAPSHOT_PICKLE_H_
#define TIDEGATE_TOOLS_REPLAY_SNAPSHOT_PICKLE_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace tidegate::tools {

class Pickle {
 public:
  static constexpr int kMaxDepth = 64;

  struct Value {
    // A tuple is a list. kOther is None, a boolean, a float, bytes, or an integer past 64 bits.
    enum class Kind : uint8_t { kOther, kInteger, kNegative, kText, kList, kDict };

    Kind kind = Kind::kOther;
    // The length of a text.
    uint32_t length = 0;
    // An integer in two's complement, or where the contents are.
    uint64_t bits = 0;
  };

  struct Options {
    // Dictionaries keep only these keys.
    std::span<const std::string_view> keys;
    // A list under this key is emptied as well, to give its memory back.
    std::string_view bulky_key;
    // How many values may be held at once. Each takes 16 bytes.
    size_t max_values = 100'000'000;
  };

  // Whether `bytes` begin as the pickle of a dictionary or a list does.
  static bool Begins(std::string_view bytes);

  // `bytes` must outlive the result. REQUIRES: they are less than 4 GiB.
  static absl::StatusOr<Pickle> Read(std::string_view bytes, const Options& options);

  Value root() const { return root_; }
  // Empty unless it is a text. Protocol 0's escapes are left as they are.
  std::string_view Text(Value value) const;
  // Empty unless it is a list.
  std::span<const Value> Items(Value list) const;
  std::optional<Value> Find(Value dict, std::string_view key) const;

 private:
  class Reader;

  explicit Pickle(std::string_view bytes) : bytes_(bytes) {}

  std::string_view bytes_;
  // A list's items, or a dictionary's keys and values in turn.
  std::vector<std::vector<Value>> containers_;
  Value root_;
};

}  // namespace tidegate::tools

#endif  // TIDEGATE_TOOLS_REPLAY_SNAPSHOT_PICKLE_H_
