// The conformance suite over whichever libcuda.so.1 the loader finds. With none, it skips.

#include "gtest/gtest.h"
#include "tidegate/device/cuda/cuda_backend.h"
#include "tidegate/tests/device/conformance.h"

namespace tidegate::test {
namespace {

auto Subjects() {
  return testing::Values(Subject{.name = "Driver",
                                 .open = [] { return OpenCudaBackend(); },
                                 .optional = true,
                                 .shares_streams = true});
}

INSTANTIATE_TEST_SUITE_P(Cuda, BackendTest, Subjects(), testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(Cuda, GatedBackendTest, Subjects(), testing::PrintToStringParamName());

}  // namespace
}  // namespace tidegate::test
