// What an offloader measures for its verdict, on a clock that only the test moves.

#include <atomic>
#include <cstdint>
#include <latch>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "gtest/gtest.h"
#include "tidegate/device/host/host_backend.h"
#include "tidegate/offload/offloader.h"
#include "tidegate/offload/verdict.h"
#include "tidegate/runtime/runtime.h"
#include "tidegate/tests/fake_cuda/fake_cuda.h"
#include "tidegate/tests/offload/timing/manual_clock.h"
#include "tidegate/tests/support/spy_backend.h"
#include "tidegate/tests/support/status_matchers.h"

namespace tidegate::test {
namespace {

constexpr Bytes kGranule = 16_KiB;
constexpr Bytes kLayer = 2 * kGranule;

// Two layers in memory, with room for one. The caller never blocks for them.
class WaitTest : public testing::Test {
 protected:
  WaitTest() {
    RuntimeOptions options = {.budget = kLayer};
    options.sync.clock = &clock_;
    runtime_ = Must(Runtime::Open(DeviceChoice{spy_}, options));
    stream_ = Must(runtime_->NewStream("compute"));
    offloader_ = Must(Offloader::Create(*runtime_));
    for (int layer = 0; layer < 2; ++layer) {
      const StorageId id = Must(offloader_->AddStorage("layer", HostRange{home_.data(), kLayer}));
      EXPECT_OK(offloader_->AddUnit({.reads = {id}}));
    }
  }

  // Each layer computes for a second.
  void Pass() {
    for (const uint32_t layer : {0, 1}) {
      const Lease lease = Must(offloader_->Acquire(UnitId{layer}, stream_));
      EXPECT_OK(spy_->RunOnHost(stream_.handle(), [this] { ++clock_.seconds; }));
    }
    EXPECT_OK(offloader_->EndPass());
    EXPECT_OK(runtime_->sync().HostWait(stream_));
  }

  ManualClock clock_;
  const std::string home_ = std::string(kLayer.count(), 'x');
  const std::shared_ptr<SpyBackend> spy_ =
      std::make_shared<SpyBackend>(Must(OpenHostBackend({.granule = kGranule, .clock = &clock_})));
  std::unique_ptr<Runtime> runtime_;
  Stream stream_;
  std::optional<Offloader> offloader_;
};

TEST_F(WaitTest, NeitherQueuedWorkNorTimeBetweenPassesIsAWait) {
  for (int pass = 0; pass < 3; ++pass) {
    Pass();
    clock_.seconds += 10;
  }
  const Verdict verdict = Must(offloader_->verdict());
  EXPECT_EQ(verdict.first.time, absl::Seconds(2));
  EXPECT_EQ(verdict.steady.passes, 2);
  EXPECT_EQ(verdict.steady.time, absl::Seconds(4));
  EXPECT_EQ(verdict.steady.waited, absl::ZeroDuration());
}

TEST_F(WaitTest, EveryPassOfALongRunIsMeasured) {
  for (int pass = 0; pass < 48; ++pass) Pass();
  const Verdict verdict = Must(offloader_->verdict());
  EXPECT_EQ(verdict.steady.passes, 47);
  EXPECT_EQ(verdict.steady.time, absl::Seconds(2 * 47));
}

TEST_F(WaitTest, AnIdleStreamCountsAndTheFirstPassIsToldApart) {
  // The first load takes three seconds from when the stream has run dry.
  spy_->OnNext(Call::kCopy, [this](absl::FunctionRef<absl::Status()> copy) {
    const auto dry = std::make_shared<std::latch>(1);
    EXPECT_OK(spy_->RunOnHost(stream_.handle(), [dry] { dry->count_down(); }));
    dry->wait();
    clock_.seconds += 3;
    return copy();
  });
  Pass();
  Pass();
  const Verdict verdict = Must(offloader_->verdict());
  EXPECT_EQ(verdict.first.time, absl::Seconds(5));
  EXPECT_EQ(verdict.first.waited, absl::Seconds(3));
  EXPECT_EQ(verdict.steady.waited, absl::ZeroDuration());
}

TEST_F(WaitTest, LeasesThatDoNotComputeAreNoPartOfAPass) {
  const UnitId saving = Must(offloader_->AddUnit({.reads = {StorageId{0}}, .computes = false}));
  const auto save = [&] {
    const Lease lease = Must(offloader_->Acquire(saving, stream_));
    EXPECT_OK(spy_->RunOnHost(stream_.handle(), [this] { clock_.seconds += 100; }));
    EXPECT_OK(runtime_->sync().HostWait(stream_));
  };
  save();
  ASSERT_OK(offloader_->SetOrder({{UnitId{0}}, {UnitId{1}}}));
  for (int pass = 0; pass < 3; ++pass) {
    Pass();
    save();
  }
  const Verdict verdict = Must(offloader_->verdict());
  EXPECT_EQ(verdict.first.time, absl::Seconds(2));
  EXPECT_EQ(verdict.steady.time, absl::Seconds(4));
}

// Counts the host functions that are queued on one stream.
class HostFunctionCounter final : public ForwardingBackend {
 public:
  using ForwardingBackend::ForwardingBackend;

  absl::Status RunOnHost(StreamHandle stream, absl::AnyInvocable<void() &&> function) override {
    if (stream == watched) ++count;
    return ForwardingBackend::RunOnHost(stream, std::move(function));
  }

  StreamHandle watched;
  std::atomic<int> count = 0;
};

TEST(OffloaderStallsTest, NoHostFunctionIsQueuedOnTheUsersStream) {
  const std::string home(kLayer.count(), 'x');
  for (const auto& backend : {Must(OpenHostBackend({.granule = kGranule})),
                              Must(OpenFakeCuda({.granularity = kGranule.count()}))}) {
    const auto counter = std::make_shared<HostFunctionCounter>(backend);
    const auto runtime = Must(Runtime::Open(DeviceChoice{counter}, {.budget = kLayer}));
    const Stream stream = Must(runtime->NewStream("compute"));
    counter->watched = stream.handle();
    Offloader offloader = Must(Offloader::Create(*runtime));
    for (int layer = 0; layer < 2; ++layer) {
      const StorageId id = Must(offloader.AddStorage("layer", HostRange{home.data(), kLayer}));
      ASSERT_OK(offloader.AddUnit({.reads = {id}}));
    }
    for (int pass = 0; pass < 3; ++pass) {
      for (const uint32_t layer : {0, 1}) {
        // Or its prefetch might be done in time, and leave no stall to measure.
        ASSERT_OK(offloader.SendHome(StorageId{layer}));
        ASSERT_OK(offloader.Acquire(UnitId{layer}, stream));
      }
      ASSERT_OK(offloader.EndPass());
    }
    ASSERT_OK(runtime->sync().HostWait(stream));
    const Verdict verdict = Must(offloader.verdict());
    EXPECT_EQ(verdict.steady.passes, 2);
    EXPECT_GT(verdict.steady.waited, absl::ZeroDuration());
    EXPECT_EQ(counter->count, 0);
  }
}

}  // namespace
}  // namespace tidegate::test
