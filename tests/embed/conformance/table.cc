#include "tidegate/tests/embed/conformance/table.h"

#include <cstdint>
#include <cstdio>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "gtest/gtest.h"
#include "tidegate/base/status.h"
#include "tidegate/embed/internal/table_backend.h"
#include "tidegate/tests/device/conformance.h"

namespace tidegate::test {
namespace {

absl::StatusOr<std::shared_ptr<Backend>> Open(tg_backend table) {
  // Pinning is optional in a table, and the suite pins its host memory.
  if (table.pin == nullptr && table.unpin == nullptr)
    table.pin = table.unpin = [](void*, void*, uint64_t) -> tg_status { return TG_OK; };
  TG_ASSIGN_OR_RETURN(auto backend, internal::TableBackend::Create(table));
  backend->Adopt();
  return backend;
}

// Returns a gtest pattern for the tests that ask for more than this table promises.
absl::StatusOr<std::string> TestsToLeaveOut() {
  const tg_backend table = tg_backend_under_test();
  TG_ASSIGN_OR_RETURN(const std::shared_ptr<Backend> backend, Open(table));
  TG_ASSIGN_OR_RETURN(const DeviceInfo info, backend->DescribeDevice(0));
  // A table has no timed events, and need not refuse arguments that Tidegate never gives it.
  std::string tests = "*Timed*:*.Refuses*:*.PinsOnlyWholePages*:*.HostFunctionsRunOnce*";
  if (table.identify_stream == nullptr) tests += ":*.StreamIdsAreStable*";
  // These launch a kernel of Tidegate's, which runs only where the processor reaches the memory.
  if (!info.host_accessible)
    tests += ":*.KernelsRun*:*.NoSubmissionWaits*:*.ManyThreads*:*.PeerAccessCovers*";
  return tests;
}

auto Table() {
  return testing::Values(
      Subject{.name = "Table", .open = [] { return Open(tg_backend_under_test()); }});
}

INSTANTIATE_TEST_SUITE_P(C, BackendTest, Table(), testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(C, GatedBackendTest, Table(), testing::PrintToStringParamName());

}  // namespace
}  // namespace tidegate::test

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  const absl::StatusOr<std::string> left_out = tidegate::test::TestsToLeaveOut();
  if (!left_out.ok()) {
    std::fprintf(stderr, "%s\n", left_out.status().ToString().c_str());
    return 1;
  }
  const std::string filter = GTEST_FLAG_GET(filter);
  GTEST_FLAG_SET(filter, filter + (filter.find('-') == std::string::npos ? "-" : ":") + *left_out);
  return RUN_ALL_TESTS();
}
