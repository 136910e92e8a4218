// Puts text from a user's file into a message. Thread-safe.

#ifndef TIDEGATE_BASE_INTERNAL_QUOTE_H_
#define TIDEGATE_BASE_INTERNAL_QUOTE_H_

#include <cstddef>
#include <string>
#include <string_view>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"

namespace tidegate::internal {

// Returns the text in double quotes, with control characters escaped, and cut short if it is very
// long.
inline std::string Quote(std::string_view text) {
  constexpr size_t kLongest = 200;
  return absl::StrCat("\"", absl::Utf8SafeCHexEscape(text.substr(0, kLongest)),
                      text.size() > kLongest ? "...\"" : "\"");
}

}  // namespace tidegate::internal

#endif  // TIDEGATE_BASE_INTERNAL_QUOTE_H_
