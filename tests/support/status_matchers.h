// Assertions on absl::Status and absl::StatusOr.

#ifndef TIDEGATE_TESTS_SUPPORT_STATUS_MATCHERS_H_
#define TIDEGATE_TESTS_SUPPORT_STATUS_MATCHERS_H_

#include <string_view>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "gtest/gtest.h"
#include "tidegate/base/status.h"

namespace tidegate::test {

// NOLINTNEXTLINE(bugprone-return-const-ref-from-parameter): it is used within one expression.
inline const absl::Status& StatusOf(const absl::Status& status) { return status; }
template <typename T>
const absl::Status& StatusOf(const absl::StatusOr<T>& result) {
  return result.status();
}

testing::AssertionResult IsOk(const absl::Status& status);
testing::AssertionResult IsError(const absl::Status& status, absl::StatusCode code,
                                 std::string_view part_of_message);

[[noreturn]] void Die(const absl::Status& status);

// The value, for set-up that cannot go on without it. An error ends the test program.
template <typename T>
T Must(absl::StatusOr<T> result) {
  if (!result.ok()) Die(result.status());
  return *std::move(result);
}

}  // namespace tidegate::test

#define ASSERT_OK(...) ASSERT_TRUE(::tidegate::test::IsOk(::tidegate::test::StatusOf(__VA_ARGS__)))
#define EXPECT_OK(...) EXPECT_TRUE(::tidegate::test::IsOk(::tidegate::test::StatusOf(__VA_ARGS__)))

// EXPECT_ERROR(pool.Trim(), kAborted, "part of the message")
#define EXPECT_ERROR(result, code, part_of_message)                         \
  EXPECT_TRUE(::tidegate::test::IsError(::tidegate::test::StatusOf(result), \
                                        absl::StatusCode::code, part_of_message))

#endif  // TIDEGATE_TESTS_SUPPORT_STATUS_MATCHERS_H_
