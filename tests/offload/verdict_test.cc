// The verdict: its arithmetic, and what is measured for it, on a clock that only the test moves.

#include "tidegate/offload/verdict.h"

#include <atomic>
#include <latch>
#include <memory>
#include <string>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/offload/offloaded_model.h"
#include "tidegate/base/clock.h"
#include "tidegate/offload/internal/plan/stall_analysis.h"
#include "tidegate/offload/internal/timing/stall_timer.h"
#include "tidegate/tests/support/spy_backend.h"

namespace tidegate::test {
namespace {

using internal::BudgetToHide;
using internal::MakeVerdict;
using ::testing::HasSubstr;

// Ten layers of 2 MiB.
PlanRequest Layers(Bytes budget) {
  PlanRequest request = {.budget = budget};
  for (uint32_t layer = 0; layer < 10; ++layer) {
    request.storages.push_back(2_MiB);
    request.units.push_back({.reads = {StorageId{layer}}});
  }
  return request;
}

PassTimes Waiting(int percent) { return {1, absl::Seconds(100), absl::Seconds(percent)}; }

TEST(VerdictTest, TheBudgetIsTheLeastThatHidesTheLoads) {
  EXPECT_EQ(Must(BudgetToHide(Layers(2_MiB), 20_MiB)), 4_MiB);
  EXPECT_EQ(Must(BudgetToHide(Layers(2_MiB), 10_MiB)), 14_MiB);
  EXPECT_EQ(Must(BudgetToHide(Layers(2_MiB), 0_B)), 20_MiB);
}

TEST(VerdictTest, NamesABudgetWithWhatOthersTake) {
  const Verdict verdict = Must(MakeVerdict(Layers(4_MiB), Waiting(90), Waiting(30), 1_MiB, 1_GiB));
  EXPECT_EQ(verdict.budget, 15_MiB);
  EXPECT_THAT(verdict.text, HasSubstr("30% of the time"));
  EXPECT_THAT(verdict.text, HasSubstr("about 15 MiB should remove that wait."));
}

TEST(VerdictTest, LoadsThatTookTurnsWithComputeMayOnlyNeedToOverlap) {
  EXPECT_EQ(Must(MakeVerdict(Layers(2_MiB), Waiting(90), Waiting(30), 0_B, 1_GiB)).budget, 4_MiB);
}

TEST(VerdictTest, StateThatIsWrittenBackIsNotExpectedToHide) {
  PlanRequest request = Layers(4_MiB);
  for (Unit& unit : request.units) unit.writes.swap(unit.reads);
  EXPECT_EQ(Must(MakeVerdict(request, Waiting(90), Waiting(8), 0_B, 1_GiB)).budget, 20_MiB);
}

TEST(VerdictTest, SaysWhenThereIsNoBudgetToTake) {
  const auto text = [](Bytes budget, const PassTimes& steady) {
    return Must(MakeVerdict(Layers(budget), Waiting(90), steady, 0_B, 8_MiB)).text;
  };
  EXPECT_THAT(text(4_MiB, {}), HasSubstr("too little to go on"));
  EXPECT_THAT(text(4_MiB, Waiting(1)), HasSubstr("negligible"));
  EXPECT_THAT(text(4_MiB, Waiting(50)), HasSubstr("the device has only 8 MiB"));
  EXPECT_THAT(text(20_MiB, Waiting(50)), HasSubstr("would not help"));
}

class HandClock final : public Clock {
 public:
  absl::Duration Now() override { return absl::Seconds(seconds.load()); }
  void WaitFor(std::condition_variable& signal, std::unique_lock<std::mutex>& lock,
               absl::Duration duration) override {
    Monotonic().WaitFor(signal, lock, std::min(duration, absl::Milliseconds(1)));
  }

  std::atomic<int64_t> seconds = 0;
};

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

  HandClock clock_;
  const std::string home_ = std::string(kLayer.count(), 'x');
  const std::shared_ptr<SpyBackend> spy_ =
      std::make_shared<SpyBackend>(Must(OpenHostBackend({.granule = kGranule})));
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

TEST_F(WaitTest, ALongRunIsMeasuredNowAndThen) {
  for (int pass = 0; pass < 48; ++pass) Pass();
  const Verdict verdict = Must(offloader_->verdict());
  EXPECT_EQ(verdict.steady.passes, 16 + 1);
  EXPECT_EQ(verdict.steady.time, absl::Seconds(2 * 17));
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

TEST_F(WaitTest, WaitsAfterTheFirstPassAddUp) {
  internal::StallTimer meter(runtime_->sync());
  for (const int seconds : {9, 1, 5}) {
    meter.NoteLease(std::nullopt, 1);
    const internal::StallTimer::Wait wait = meter.BeginWait(std::nullopt);
    clock_.seconds += seconds;
    meter.EndWait(std::nullopt, wait);
    ++clock_.seconds;
    meter.Extend(std::nullopt);
    meter.EndPass();
  }
  EXPECT_EQ(meter.totals().steady.wait_share(), 0.75);
}

}  // namespace
}  // namespace tidegate::test
