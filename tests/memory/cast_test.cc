#include "tidegate/memory/cast.h"

#include <cstring>
#include <vector>

#include "gtest/gtest.h"
#include "hwy/targets.h"
#include "tidegate/memory/host_tensor.h"
#include "tidegate/memory/kernels/convert_run.h"
#include "tidegate/tests/memory/cast_reference.h"
#include "tidegate/tests/support/status_matchers.h"

namespace tidegate::test {
namespace {

using enum Dtype;

TEST(CastReference, GivesValuesKnownFromTheFormats) {
  EXPECT_EQ(ReferenceCast(kF16, kF32, 0x3f800000), 0x3c00U);   // 1
  EXPECT_EQ(ReferenceCast(kF16, kF32, 0x477fefff), 0x7bffU);   // Just under 65,520
  EXPECT_EQ(ReferenceCast(kF16, kF32, 0x477ff000), 0x7c00U);   // 65,520
  EXPECT_EQ(ReferenceCast(kF16, kF32, 0xb3000000), 0x8000U);   // -2^-25, a tie
  EXPECT_EQ(ReferenceCast(kF16, kF32, 0x33000001), 0x0001U);   // Just over 2^-25
  EXPECT_EQ(ReferenceCast(kBf16, kF32, 0x3f808000), 0x3f80U);  // Ties go to even
  EXPECT_EQ(ReferenceCast(kBf16, kF32, 0x3f818000), 0x3f82U);
  EXPECT_EQ(ReferenceCast(kBf16, kF32, 0xff800001), 0xffc0U);  // A NaN stays one
  EXPECT_EQ(ReferenceCast(kF32, kF16, 0x0001), 0x33800000U);   // 2^-24
}

// Under each instruction set that the casts are built for.
class CastTest : public testing::TestWithParam<int64_t> {
 protected:
  void SetUp() override {
    constexpr int64_t kPlain = HWY_EMU128 | HWY_SCALAR;
    if (GetParam() != HWY_SCALAR && (hwy::SupportedTargets() & GetParam()) == 0) {
      GTEST_SKIP() << "the processor lacks " << hwy::TargetName(GetParam());
    }
    hwy::SetSupportedTargetsForTest(GetParam() | kPlain);
  }
  void TearDown() override { hwy::SetSupportedTargetsForTest(0); }
};
INSTANTIATE_TEST_SUITE_P(With, CastTest, testing::Values(HWY_SCALAR, HWY_AVX2, HWY_AVX3),
                         [](const auto& info) { return hwy::TargetName(info.param); });

TEST_P(CastTest, MatchesTheReferenceForEvery16BitInputAndAroundEveryTie) {
  for (const CastCase& test : CastCases()) {
    EXPECT_TRUE(test.Matches(Must(test.input.Cast(test.expected.dtype()))));
  }
}

TEST_P(CastTest, TakesAnyLengthAndAlignmentAndWritesNothingElse) {
  for (const CastCase& test : CastCases()) {
    const size_t from_width = BitWidth(test.input.dtype()) / 8;
    const size_t to_width = BitWidth(test.expected.dtype()) / 8;
    constexpr size_t kFirst = 15'000;
    for (size_t count = 0; count < 70; ++count) {
      std::vector<std::byte> from(1 + count * from_width);
      std::memcpy(from.data() + 1, &test.input.bytes()[kFirst * from_width], count * from_width);
      std::vector<std::byte> to(3 + count * to_width + 64, std::byte{0xAA});
      std::vector<std::byte> expected = to;
      std::memcpy(&expected[3], &test.expected.bytes()[kFirst * to_width], count * to_width);
      ASSERT_OK(Cast(test.expected.dtype(), std::span(to).subspan(3, count * to_width),
                     test.input.dtype(), std::span(from).subspan(1)));
      ASSERT_TRUE(to == expected) << count;
    }
  }
}

TEST_P(CastTest, ResultsTooLargeForTheCacheAreTheSame) {
  for (const CastCase& test : CastCases()) {
    const std::span<const std::byte> in = test.input.bytes();
    const std::span<const std::byte> out = test.expected.bytes();
    const size_t repeats = internal::kUncachedResultBytes / out.size() + 1;
    std::string from(repeats * in.size(), 0);
    for (size_t i = 0; i < repeats; ++i) std::memcpy(&from[i * in.size()], in.data(), in.size());
    // Off a cache line's start, and off an element's.
    for (const size_t shift : {4, 1}) {
      std::string to(shift + repeats * out.size(), 0);
      ASSERT_OK(Cast(test.expected.dtype(), std::as_writable_bytes(std::span(to)).subspan(shift),
                     test.input.dtype(), std::as_bytes(std::span(from))));
      for (size_t i = 0; i < repeats; ++i) {
        ASSERT_EQ(std::memcmp(&to[shift + i * out.size()], out.data(), out.size()), 0);
      }
    }
  }
}

TEST(Cast, RefusesBadInput) {
  std::vector<std::byte> memory(64);
  const std::span<std::byte> all = memory;
  EXPECT_FALSE(CanCast(kF32, kI32));
  EXPECT_TRUE(CanCast(kI32, kI32));
  EXPECT_ERROR(Cast(kF32, all.first(4), kI32, all.last(4)), kInvalidArgument, "I32 to F32");
  EXPECT_ERROR(Cast(kF32, all.first(4), kF16, all.last(4)), kInvalidArgument, "same whole number");
  EXPECT_ERROR(Cast(kF32, all.first(4), kF16, all.last(3)), kInvalidArgument, "same whole number");
  EXPECT_ERROR(Cast(kF32, all.first(8), kF16, all.subspan(6, 4)), kInvalidArgument, "overlap");
  EXPECT_ERROR(HostTensor::Adopt(kF32, {3}, std::vector<float>(2)), kInvalidArgument,
               "needs 12 bytes, not 8");
}

}  // namespace
}  // namespace tidegate::test
