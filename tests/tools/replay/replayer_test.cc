#include "tidegate/tools/replay/replayer.h"

#include <memory>
#include <string>

#include "absl/strings/str_cat.h"
#include "gtest/gtest.h"
#include "tidegate/device/forwarding_backend.h"
#include "tidegate/tests/support/status_matchers.h"
#include "tidegate/tests/tools/device_fixture.h"
#include "tidegate/tools/replay/allocation_file.h"

namespace tidegate::tools {
namespace {

using test::Must;

// Before the second launch, overwrites one byte of the first memory that was mapped.
class CorruptingBackend : public ForwardingBackend {
 public:
  CorruptingBackend(std::shared_ptr<Backend> inner, size_t offset)
      : ForwardingBackend(std::move(inner)), offset_(offset) {}

  absl::Status Map(int device, std::byte* address, Bytes size) override {
    if (target_ == nullptr) target_ = address + offset_;
    return ForwardingBackend::Map(device, address, size);
  }
  absl::Status Launch(StreamHandle stream, const Kernel& kernel, Grid grid,
                      std::span<const std::byte> parameters) override {
    if (++launches_ == 2) {
      EXPECT_OK(Fill(stream, target_, std::byte{0xee}, 1_B));
    }
    return ForwardingBackend::Launch(stream, kernel, grid, parameters);
  }

 private:
  const size_t offset_;
  std::byte* target_ = nullptr;
  int launches_ = 0;
};

class ReplayerTest : public test::DeviceFixture {};

TEST_P(ReplayerTest, VerifiesBlocksThatCrossStreams) {
  std::string text = "id,lower,upper,size,stream,used_on\n";
  for (int i = 0; i < 200; ++i) {
    absl::StrAppend(&text, i, ",", i, ",", i + 1 + i % 7, ",", i * 7919 % 50'000, ",", i % 3, ",",
                    i % 4, "\n");
  }
  const AllocationList list = Must(ParseAllocations(text));
  EXPECT_EQ(Must(ReplayAllocations(device, list, {.budget = granule, .verify = true})).peak_live,
            list.peak_live);
}

TEST_P(ReplayerTest, VerificationFindsOneChangedByte) {
  const AllocationList list = Must(ParseAllocations("id,lower,upper,size\n0,0,1,5003\n"));
  for (const size_t offset : {0, 2500, 5002}) {
    const DeviceChoice damaging{.backend =
                                    std::make_shared<CorruptingBackend>(device.backend, offset)};
    EXPECT_ERROR(ReplayAllocations(damaging, list, {.verify = true}), kDataLoss, "block of line 2");
  }
}

TEST_P(ReplayerTest, SecondReplayMakesNoDriverCall) {
  const AllocationList list =
      Must(ParseAllocations("id,lower,upper,size\n0,0,2,3000000\n1,1,3,100\n"));
  EXPECT_GT(Must(ReplayAllocations(device, list)).driver_calls, 0);
  EXPECT_EQ(Must(ReplayAllocations(device, list, {.passes = 2})).driver_calls, 0);
}

TEST_P(ReplayerTest, ReplaysInTheBudgetThatItAdvisesAndInNoLess) {
  // Small blocks that stay live pin the granules between the large ones.
  std::string text = "id,lower,upper,size\nlast,50,51,12000000\n";
  for (int i = 0; i < 6; ++i) {
    absl::StrAppend(&text, "large", i, ",", 2 * i, ",40,2000000\nsmall", i, ",", 2 * i + 1,
                    ",60,90000\n");
  }
  const AllocationList list = Must(ParseAllocations(text));
  const Bytes smallest = AdvisedBudget(ReplayAllocations(device, list, {.budget = 1_MiB}).status());
  EXPECT_GT(smallest, RoundUp(list.peak_live, granule));
  EXPECT_OK(ReplayAllocations(device, list, {.budget = smallest}));
  EXPECT_EQ(AdvisedBudget(ReplayAllocations(device, list, {.budget = smallest - granule}).status()),
            smallest);
}

INSTANTIATE_TEST_SUITE_P(On, ReplayerTest, testing::Values("host", "stand_in"),
                         [](const auto& info) { return info.param; });

}  // namespace
}  // namespace tidegate::tools
