// Visits the values of a JSON text in order, without building a tree.
//
// Parsing hostile input into a tree takes many times the input's size, and hides duplicate keys.
// With this SAX-style walk, the visitor keeps only what it needs and can stop at the first bad
// value.

#ifndef TIDEGATE_OFFLOAD_INTERNAL_CHECKPOINT_JSON_WALK_H_
#define TIDEGATE_OFFLOAD_INTERNAL_CHECKPOINT_JSON_WALK_H_

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"

namespace tidegate::internal {

inline constexpr size_t kMaxJsonDepth = 64;

struct JsonValue {
  // A count is a whole number from 0 to 2^63 - 1.
  enum class Kind : uint8_t { kObject, kArray, kString, kCount, kNull, kOther };

  // The keys that lead here from the root. An array's elements have an empty key.
  std::span<const std::string> path;
  Kind kind = Kind::kOther;
  std::string_view string;
  int64_t count = 0;
};

// Objects and arrays are visited before their contents. Returns the visitor's first error, or
// kInvalidArgument with the position of a syntax error.
absl::Status WalkJson(std::string_view text,
                      absl::FunctionRef<absl::Status(const JsonValue&)> visit);

// Whether the text is valid UTF-8, as a JSON string must be.
bool IsUtf8(const std::string& text);

}  // namespace tidegate::internal

#endif  // TIDEGATE_OFFLOAD_INTERNAL_CHECKPOINT_JSON_WALK_H_
