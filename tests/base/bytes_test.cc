#include "tidegate/base/bytes.h"

#include "gtest/gtest.h"
#include "tidegate/tests/support/status_matchers.h"

namespace tidegate {
namespace {

using test::Must;

TEST(BytesTest, ParsesTheUsualSpellings) {
  EXPECT_EQ(Must(Bytes::Parse("96MiB")), 96_MiB);
  EXPECT_EQ(Must(Bytes::Parse(" 96 mib ")), 96_MiB);
  EXPECT_EQ(Must(Bytes::Parse("1.5GB")), 1'500'000'000_B);
  EXPECT_EQ(Must(Bytes::Parse("2g")), 2_GiB);
  EXPECT_EQ(Must(Bytes::Parse("4097")), 4097_B);
}

TEST(BytesTest, RefusesWhatIsNoSize) {
  for (const char* text : {"", "MiB", "-1", "1.5", "1,5GB", "1.2.3k", "12 bananas", "1e3"}) {
    EXPECT_ERROR(Bytes::Parse(text), kInvalidArgument, "is not a size") << text;
  }
  EXPECT_ERROR(Bytes::Parse("99999999999999999999999"), kInvalidArgument, "above 8 PiB");
}

TEST(BytesTest, PrintsNoLessThanItIs) {
  EXPECT_EQ(Bytes().ToString(), "0 B");
  EXPECT_EQ((1000_B).ToString(), "1000 B");
  EXPECT_EQ((100_MiB).ToString(), "100 MiB");
  EXPECT_EQ((1536_MiB).ToString(), "1.5 GiB");
  EXPECT_EQ((1_GiB + 1_B).ToString(), "1.01 GiB");
}

}  // namespace
}  // namespace tidegate
