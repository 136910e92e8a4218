#include <string>
#include <utility>

#include "gtest/gtest.h"
#include "tidegate/tests/device/conformance.h"
#include "tidegate/tests/fake_cuda/fake_cuda.h"

namespace tidegate::test {
namespace {

Subject Over(std::string name, const fake_cuda::Options& driver, const CudaOptions& options = {}) {
  return {.name = std::move(name),
          .open = [=] { return OpenFakeCuda(driver, options); },
          .shares_streams = true};
}

auto Subjects() {
  return testing::Values(Over("TwoDevices", {}), Over("LargeGranule", {}, {.granule = 8_MiB}),
                         Over("OneDeviceThatCannotMap", {.devices = 1, .can_map = false}));
}

INSTANTIATE_TEST_SUITE_P(StandIn, BackendTest, Subjects(), testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(StandIn, GatedBackendTest, Subjects(), testing::PrintToStringParamName());

}  // namespace
}  // namespace tidegate::test
