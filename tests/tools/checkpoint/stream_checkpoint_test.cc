#include "tidegate/tools/checkpoint/stream_checkpoint.h"

#include <algorithm>
#include <atomic>
#include <memory>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "gtest/gtest.h"
#include "libdeflate.h"
#include "tidegate/device/forwarding_backend.h"
#include "tidegate/tests/offload/files.h"
#include "tidegate/tests/support/status_matchers.h"
#include "tidegate/tests/tools/device_fixture.h"
#include "tidegate/tools/checkpoint/synthetic_checkpoint.h"

namespace tidegate::tools {
namespace {

using test::Must;
using test::RandomBytes;
using test::TestTensor;

// Has room for one granule, and counts the fills that are queued but have not run.
class SmallDevice : public ForwardingBackend {
 public:
  explicit SmallDevice(std::shared_ptr<Backend> inner) : ForwardingBackend(std::move(inner)) {}

  absl::StatusOr<DeviceInfo> DescribeDevice(int device) override {
    DeviceInfo info = Must(ForwardingBackend::DescribeDevice(device));
    info.memory = info.granule;
    return info;
  }
  absl::Status Fill(StreamHandle stream, void* to, std::byte value, Bytes size) override {
    most_queued_ = std::max(most_queued_, ++queued_);
    EXPECT_OK(RunOnHost(stream, [this] { --queued_; }));
    return ForwardingBackend::Fill(stream, to, value, size);
  }
  int most_queued() const { return most_queued_; }

 private:
  std::atomic<int> queued_ = 0;
  int most_queued_ = 0;
};

class StreamCheckpointTest : public test::DeviceFixture {
 protected:
  Checkpoint Write(const std::vector<TestTensor>& tensors) {
    return Must(Checkpoint::Open(folder.Write("model.safetensors", test::Safetensors(tensors))));
  }

  absl::StatusOr<StreamResult> Stream(const Checkpoint& checkpoint, Bytes budget,
                                      size_t passes = 1) {
    const std::unique_ptr<Runtime> runtime = Must(Runtime::Open(device, {.budget = budget}));
    absl::StatusOr<StreamResult> result =
        StreamCheckpoint(*runtime, checkpoint, {.passes = passes});
    EXPECT_LE(runtime->pool().stats().peak_reserved, budget);
    EXPECT_LE(runtime->arena().stats().peak_reserved, 25_MiB);
    EXPECT_EQ(runtime->pool().stats().live, 0_B);
    return result;
  }

  static void ExpectCrcs(const Checkpoint& checkpoint, const StreamResult& result,
                         const std::vector<TestTensor>& tensors) {
    ASSERT_EQ(result.crcs.size(), tensors.size());
    for (const TestTensor& tensor : tensors) {
      EXPECT_EQ(result.crcs[checkpoint.Find(tensor.name) - checkpoint.tensors().data()],
                libdeflate_crc32(0, tensor.bytes.data(), tensor.bytes.size()))
          << tensor.name;
    }
  }

  test::ScratchFolder folder;
};

TEST_P(StreamCheckpointTest, StreamsScalarEmptyFp8AndOddlyAlignedTensors) {
  std::vector<TestTensor> tensors = {{"odd", "123"},
                                     {"scalar", "1234", "F32", "[]"},
                                     {"empty", "", "F16", "[0,7]"},
                                     {"h.0.empty", "", "I64", "[0]"},
                                     {"h.0.fp8", "12345", "F8_E4M3", "[5]"}};
  for (const size_t size : {1, 2, 1023, 1024, 1025, 4096, 262'143, 262'144, 1'500'001}) {
    tensors.push_back({absl::StrCat("h.", size % 3, ".", size), RandomBytes(size, size)});
  }
  const Checkpoint checkpoint = Write(tensors);
  ExpectCrcs(checkpoint, Must(Stream(checkpoint, 16_MiB)), tensors);
}

TEST_P(StreamCheckpointTest, StreamsInTheBudgetThatItAdvisesAndInNoLess) {
  std::vector<TestTensor> tensors;
  for (const size_t size : {100'000, 2'200'000, 5, 2'097'152, 900'000}) {
    tensors.push_back({absl::StrCat("h.", tensors.size(), ".w"), RandomBytes(size, size)});
  }
  const Checkpoint checkpoint = Write(tensors);
  const Bytes smallest = AdvisedBudget(Stream(checkpoint, 1_B).status());
  EXPECT_EQ(smallest, RoundUp(2'200'000_B, granule));
  EXPECT_ERROR(Stream(checkpoint, smallest - granule), kResourceExhausted, "layer \"h.1\"");

  const StreamResult tight = Must(Stream(checkpoint, smallest, 2));
  EXPECT_FALSE(tight.overlapped);
  EXPECT_GE(tight.moved, checkpoint.size() * 2 - smallest);
  EXPECT_LE(tight.moved, checkpoint.size() * 2);
  ExpectCrcs(checkpoint, tight, tensors);

  const StreamResult roomy = Must(Stream(checkpoint, tight.overlap_budget, 2));
  EXPECT_TRUE(roomy.overlapped);
  ExpectCrcs(checkpoint, roomy, tensors);

  const StreamResult resident = Must(Stream(checkpoint, 16_MiB, 3));
  EXPECT_EQ(resident.moved, checkpoint.size());
  ExpectCrcs(checkpoint, resident, tensors);
}

TEST_P(StreamCheckpointTest, LayerOfOneGranuleNeedsNoMoreForItsChecksum) {
  const std::vector<TestTensor> tensors = {{"h.0.w", RandomBytes(granule.count(), 1)},
                                           {"h.1.w", RandomBytes(granule.count(), 2)}};
  const Checkpoint checkpoint = Write(tensors);
  const StreamResult result = Must(Stream(checkpoint, granule, 2));
  EXPECT_EQ(result.moved, checkpoint.size() * 2);
  ExpectCrcs(checkpoint, result, tensors);
}

TEST_P(StreamCheckpointTest, AdvisesNoBudgetForALayerLargerThanTheDevice) {
  const Checkpoint checkpoint = Write({{"w", std::string(granule.count() + 1, 'x')}});
  const DeviceChoice small{.backend = std::make_shared<SmallDevice>(device.backend)};
  for (const Bytes budget : {1_B, Bytes::Unlimited()}) {
    EXPECT_ERROR(StreamCheckpoint(*Must(Runtime::Open(small, {.budget = budget})), checkpoint),
                 kResourceExhausted, "Use a larger device");
  }
}

TEST_P(StreamCheckpointTest, SubmissionStaysCloseToTheDevice) {
  const auto backend = std::make_shared<SmallDevice>(device.backend);
  const std::unique_ptr<Runtime> runtime = Must(Runtime::Open(DeviceChoice{.backend = backend}));
  ASSERT_OK(StreamCheckpoint(*runtime, Write({{"a", ""}, {"b", ""}}), {.passes = 5000}));
  EXPECT_GT(backend->most_queued(), 0);
  EXPECT_LE(backend->most_queued(), 1100);
}

TEST_P(StreamCheckpointTest, StreamsASyntheticCheckpointThatNeverReplacesARealOne) {
  const TransformerShape shape{.layers = 3, .width = 16, .vocabulary = 10, .positions = 4};
  ASSERT_OK(WriteSyntheticCheckpoint(folder.path(), shape));
  const Bytes size = Must(WriteSyntheticCheckpoint(folder.path(), shape));
  const StreamResult result = Must(Stream(Must(Checkpoint::Open(folder.path())), 16_MiB));
  EXPECT_EQ(result.moved, size);
  EXPECT_EQ(result.layers, 3 + 4);

  Write({{"precious", "1"}});
  EXPECT_ERROR(WriteSyntheticCheckpoint(folder.path(), shape), kInvalidArgument, "left alone");
}

INSTANTIATE_TEST_SUITE_P(On, StreamCheckpointTest, testing::Values("host", "stand_in"),
                         [](const auto& info) { return info.param; });

}  // namespace
}  // namespace tidegate::tools
