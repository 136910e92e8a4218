#include "gtest/gtest.h"
#include "tidegate/device/host/host_backend.h"
#include "tidegate/tests/device/conformance.h"

namespace tidegate::test {
namespace {

auto Subjects() {
  return testing::Values(
      Subject{.name = "TwoDevices", .open = [] { return OpenHostBackend({.devices = 2}); }},
      Subject{.name = "SmallGranule",
              .open = [] { return OpenHostBackend({.devices = 2, .granule = 4_KiB}); }});
}

INSTANTIATE_TEST_SUITE_P(Host, BackendTest, Subjects(), testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(Host, GatedBackendTest, Subjects(), testing::PrintToStringParamName());

}  // namespace
}  // namespace tidegate::test
