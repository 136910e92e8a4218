// A fixture that runs each test on the host and over the stand-in CUDA driver. The stand-in runs
// each kernel's CUDA body on the processor, which tests its arithmetic and its launch.

#ifndef TIDEGATE_TESTS_TOOLS_DEVICE_FIXTURE_H_
#define TIDEGATE_TESTS_TOOLS_DEVICE_FIXTURE_H_

#include <string_view>

#include "gtest/gtest.h"
#include "tidegate/runtime/device_choice.h"
#include "tidegate/tests/fake_cuda/fake_cuda.h"
#include "tidegate/tests/support/status_matchers.h"

namespace tidegate::test {

// The parameter is "host" or "stand_in".
class DeviceFixture : public testing::TestWithParam<const char*> {
 protected:
  // The budget that a "too small" error tells the user to give.
  static Bytes AdvisedBudget(const absl::Status& status) {
    EXPECT_ERROR(status, kResourceExhausted, "Use --budget ");
    std::string_view text = status.message();
    text = text.substr(text.rfind(' ') + 1);
    return Must(Bytes::Parse(text.substr(0, text.find('.'))));
  }

  const DeviceChoice device = GetParam() == std::string_view("host")
                                  ? Must(ChooseDevice("host"))
                                  : DeviceChoice{.backend = Must(OpenFakeCuda())};
  const Bytes granule = Must(device.backend->DescribeDevice(0)).granule;
};

}  // namespace tidegate::test

#endif  // TIDEGATE_TESTS_TOOLS_DEVICE_FIXTURE_H_
