#include "tidegate/tools/cli/text.h"

#include <algorithm>
#include <string>
#include <string_view>

#include "gtest/gtest.h"
#include "tidegate/tests/support/status_matchers.h"

namespace tidegate::tools {
namespace {

using test::Must;

template <typename Char>
std::string BytesOf(std::basic_string_view<Char> text, bool big_endian = false) {
  std::string bytes;
  for (const Char unit : text) {
    std::string part(reinterpret_cast<const char*>(&unit), sizeof(unit));
    if (big_endian) std::ranges::reverse(part);
    bytes += part;
  }
  return bytes;
}

TEST(TextTest, EveryUnicodeEncodingGivesTheSameText) {
  const std::string text = "caf\u00e9 \U0001f30a\r\n";
  EXPECT_EQ(Must(DecodeText(text)), text);
  EXPECT_EQ(Must(DecodeText("\ufeff" + text)), text);
  for (const bool big_endian : {false, true}) {
    EXPECT_EQ(Must(DecodeText(BytesOf<char16_t>(u"\ufeffcaf\u00e9 \U0001f30a\r\n", big_endian))),
              text);
    EXPECT_EQ(Must(DecodeText(BytesOf<char32_t>(U"\ufeffcaf\u00e9 \U0001f30a\r\n", big_endian))),
              text);
  }
}

TEST(TextTest, ACodePageIsLeftAsItIs) { EXPECT_EQ(Must(DecodeText("caf\xe9,1")), "caf\xe9,1"); }

TEST(TextTest, DamageIsRefusedWithItsLine) {
  const std::string start = BytesOf<char16_t>(u"\ufeffone\ntwo");
  // These are half a character, half a surrogate pair, and a zero that more text follows.
  for (const std::string& rest :
       {std::string("x"), std::string("\x3c\xd8x\0", 4), std::string("\0\0x\0", 4)}) {
    EXPECT_ERROR(DecodeText(start + rest), kInvalidArgument, "line 2: the file is not text");
  }
}

}  // namespace
}  // namespace tidegate::tools
