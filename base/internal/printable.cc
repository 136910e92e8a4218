#include "tidegate/base/internal/printable.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>

#include "absl/strings/str_format.h"

namespace tidegate::internal {
namespace {

// Returns the length in bytes of the printable UTF-8 character that `text` starts with, or zero if
// it starts with anything else.
size_t PrintableLength(std::string_view text) {
  const auto first = static_cast<uint8_t>(text[0]);
  if (first < 0x80) return first >= 0x20 && first != 0x7f ? 1 : 0;
  const size_t length = std::countl_one(first);
  if (length < 2 || length > 4 || length > text.size()) return 0;
  uint32_t code = first & (0x7fU >> length);
  for (const char next : text.substr(1, length - 1)) {
    if (std::countl_one(static_cast<uint8_t>(next)) != 1) return 0;
    code = code << 6U | (static_cast<uint8_t>(next) & 0x3fU);
  }
  // The smallest code point for each length. A smaller one is an overlong encoding or, for two
  // bytes, a control character.
  constexpr std::array<uint32_t, 3> kLeast = {0xa0, 0x800, 0x10000};
  const bool valid =
      code >= kLeast[length - 2] && code <= 0x10ffff && (code < 0xd800 || code > 0xdfff);
  const bool reorders = (code >= 0x2028 && code <= 0x202e) || (code >= 0x2066 && code <= 0x2069);
  return valid && !reorders ? length : 0;
}

}  // namespace

std::string Printable(std::string_view text) {
  std::string printable;
  while (!text.empty()) {
    const size_t length = PrintableLength(text);
    printable += text.substr(0, length);
    if (length == 0) absl::StrAppendFormat(&printable, "\\x%02x", static_cast<uint8_t>(text[0]));
    text.remove_prefix(std::max<size_t>(length, 1));
  }
  return printable;
}

}  // namespace tidegate::internal
