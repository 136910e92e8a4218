#include "tidegate/tests/support/status_matchers.h"

#include <cstdlib>
#include <iostream>

#include "absl/strings/match.h"

namespace tidegate::test {

testing::AssertionResult IsOk(const absl::Status& status) {
  if (status.ok()) return testing::AssertionSuccess();
  return testing::AssertionFailure() << status;
}

testing::AssertionResult IsError(const absl::Status& status, absl::StatusCode code,
                                 std::string_view part_of_message) {
  if (status.code() == code && absl::StrContains(status.message(), part_of_message)) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure()
         << "wanted " << code << " with \"" << part_of_message << "\", got " << status;
}

void Die(const absl::Status& status) {
  std::cerr << "unexpected error: " << status << '\n';
  std::abort();
}

}  // namespace tidegate::test
