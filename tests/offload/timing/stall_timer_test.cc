// StallTimer alone, over two host devices whose timed events read a clock that the test moves.

#include "tidegate/offload/internal/timing/stall_timer.h"

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <utility>

#include "gtest/gtest.h"
#include "tidegate/device/host/host_backend.h"
#include "tidegate/sync/sync_manager.h"
#include "tidegate/tests/cuda/host_program.h"
#include "tidegate/tests/fake_cuda/fake_cuda.h"
#include "tidegate/tests/offload/timing/manual_clock.h"
#include "tidegate/tests/support/gate.h"
#include "tidegate/tests/support/spy_backend.h"
#include "tidegate/tests/support/status_matchers.h"

namespace tidegate::test {
namespace {

using absl::Seconds;
using internal::StallTimer;

constexpr std::optional<Stream> kHost;

class StallTimerTest : public testing::Test {
 protected:
  // Queues work that takes this long.
  void Work(const Stream& stream, int seconds) {
    EXPECT_OK(spy_->RunOnHost(stream.handle(), [this, seconds] { clock_.seconds += seconds; }));
  }
  void Finish(const Stream& stream) { EXPECT_OK(sync_->HostWait(stream)); }

  // The caller blocks for this long.
  void Stall(const std::optional<Stream>& stream, int seconds) {
    const StallTimer::Wait wait = timer_->BeginWait(stream);
    clock_.seconds += seconds;
    timer_->EndWait(stream, wait);
  }

  // A pass of one lease, with a stall of two seconds and then one of the caller's own work.
  void PassThatStalls(const std::optional<Stream>& stream) {
    timer_->NoteLease(stream, 1);
    Stall(stream, 2);
    ++clock_.seconds;
    timer_->Extend(stream);
    timer_->EndPass();
  }

  void ExpectFirstPass(int seconds, int waited) {
    const PassTimes first = timer_->totals().first;
    EXPECT_EQ(first.passes, 1);
    EXPECT_EQ(first.time, Seconds(seconds));
    EXPECT_EQ(first.waited, Seconds(waited));
  }

  ManualClock clock_;
  const std::shared_ptr<SpyBackend> spy_ =
      std::make_shared<SpyBackend>(Must(OpenHostBackend({.devices = 2, .clock = &clock_})));
  const std::shared_ptr<SyncManager> sync_ =
      SyncManager::Create(spy_, {.polling = Polling::kManual, .clock = &clock_});
  const Stream stream_ = Must(sync_->NewStream("compute"));
  std::optional<StallTimer> timer_{std::in_place, *sync_};
};

TEST_F(StallTimerTest, WaitsAfterTheFirstPassAddUp) {
  for (const int seconds : {9, 1, 5}) {
    timer_->NoteLease(kHost, 1);
    Stall(kHost, seconds);
    ++clock_.seconds;
    timer_->Extend(kHost);
    timer_->EndPass();
  }
  EXPECT_EQ(timer_->totals().steady.wait_share(), 0.75);
}

TEST_F(StallTimerTest, AStreamsWaitCountsOnceTheStreamHasGotThroughIt) {
  const Stream loads = Must(sync_->NewStream("loads"));
  Gate compute_gate(*spy_, stream_.handle());
  Gate load_gate(*spy_, loads.handle());
  // This work is from before the pass, and the lease's own work follows the wait.
  Work(stream_, 100);
  timer_->NoteLease(stream_, 1);
  const StallTimer::Wait wait = timer_->BeginWait(stream_);
  const Point idle = Must(sync_->Record(stream_));
  Work(loads, 3);
  ASSERT_OK(sync_->Wait(stream_, Must(sync_->Record(loads))));
  timer_->EndWait(stream_, wait);
  Work(stream_, 1);
  timer_->Extend(stream_);
  timer_->EndPass();
  EXPECT_EQ(timer_->totals().first.passes, 0);

  compute_gate.Open();
  ASSERT_OK(sync_->HostWait(idle));
  load_gate.Open();
  Finish(stream_);
  ExpectFirstPass(4, 3);
}

TEST_F(StallTimerTest, APassSpansTheHostAndSeveralStreamsAndDevices) {
  timer_->NoteLease(kHost, 5);
  Stall(kHost, 1);
  for (const Stream& stream :
       {stream_, Must(sync_->NewStream("other device", 1)), Must(sync_->NewStream("second"))}) {
    timer_->NoteLease(stream, 5);
    Stall(stream, 2);
    Work(stream, 10);
    timer_->Extend(stream);
    Finish(stream);
  }
  timer_->NoteLease(kHost, 5);
  clock_.seconds += 100;
  timer_->Extend(kHost);
  clock_.seconds += 1000;
  timer_->EndPass();
  ExpectFirstPass(137, 7);
}

TEST_F(StallTimerTest, APassThatEndsOnTheHostLeavesOutWorkQueuedBeforeIt) {
  Gate gate(*spy_, stream_.handle());
  Work(stream_, 100);
  timer_->NoteLease(stream_, 2);
  Work(stream_, 1);
  gate.Open();
  Finish(stream_);
  timer_->Extend(stream_);
  timer_->NoteLease(kHost, 2);
  clock_.seconds += 5;
  timer_->Extend(kHost);
  ExpectFirstPass(6, 0);
}

TEST_F(StallTimerTest, WaitsMayOverlap) {
  const Stream second = Must(sync_->NewStream("second"));
  timer_->NoteLease(stream_, 1);
  const StallTimer::Wait outer = timer_->BeginWait(stream_);
  ++clock_.seconds;
  const StallTimer::Wait inner = timer_->BeginWait(second);
  ++clock_.seconds;
  timer_->EndWait(stream_, outer);
  ++clock_.seconds;
  timer_->EndWait(second, inner);
  clock_.seconds += 7;
  timer_->Extend(stream_);
  ExpectFirstPass(10, 4);
}

TEST_F(StallTimerTest, AWaitThatOutlivesItsPassIsNotChargedToTheNext) {
  for (const auto end : {&StallTimer::EndPass, &StallTimer::Restart}) {
    timer_->Restart();
    timer_->NoteLease(stream_, 1);
    const StallTimer::Wait wait = timer_->BeginWait(stream_);
    ((*timer_).*end)();
    timer_->EndWait(stream_, wait);
    timer_->NoteLease(stream_, 1);
    clock_.seconds += 5;
    timer_->EndWait(stream_, wait);
    timer_->Extend(stream_);
    const StallTimer::Totals totals = timer_->totals();
    EXPECT_EQ(totals.first.time + totals.steady.time, Seconds(5));
    EXPECT_EQ(totals.first.waited + totals.steady.waited, Seconds(0));
  }
}

TEST_F(StallTimerTest, WithoutTimedEventsTheCallersClockIsRead) {
  spy_->FailEvery(Call::kCreateTimedEvent, absl::UnimplementedError("none"));
  PassThatStalls(stream_);
  ExpectFirstPass(3, 2);
  EXPECT_EQ(spy_->calls(Call::kCreateTimedEvent), 1);
  EXPECT_EQ(spy_->calls(Call::kRunOnHost), 0);
}

TEST_F(StallTimerTest, ARetiredStreamIsNotTouched) {
  timer_->NoteLease(stream_, 1);
  Stall(stream_, 2);
  ASSERT_OK(sync_->Retire(stream_));
  const int64_t records = spy_->calls(Call::kRecordEvent);
  ++clock_.seconds;
  timer_->Extend(stream_);
  ExpectFirstPass(3, 2);
  EXPECT_EQ(spy_->calls(Call::kRecordEvent), records);
}

TEST_F(StallTimerTest, AFailedCallCostsAtMostOneReading) {
  for (const Call call :
       {Call::kCreateTimedEvent, Call::kRecordEvent, Call::kQueryEvent, Call::kElapsedTime}) {
    timer_.emplace(*sync_);
    spy_->FailNext(call, absl::InternalError("injected"));
    PassThatStalls(stream_);
    PassThatStalls(stream_);
    EXPECT_EQ(timer_->totals().first.time, Seconds(3));
    EXPECT_EQ(timer_->totals().steady.time, Seconds(3));
    EXPECT_EQ(timer_->totals().steady.waited, Seconds(2));
  }
}

TEST_F(StallTimerTest, AnEndlessPassReusesItsEventsAndAllAreDestroyed) {
  timer_->NoteLease(stream_, 1);
  for (int i = 0; i < 10'000; ++i) Stall(stream_, 1);
  ExpectFirstPass(10'000, 10'000);
  EXPECT_LT(spy_->calls(Call::kCreateTimedEvent), 100);
  timer_.reset();
  EXPECT_EQ(spy_->calls(Call::kDestroyEvent), spy_->calls(Call::kCreateTimedEvent));
}

TEST_F(StallTimerTest, AStuckStreamBoundsTheBacklogAndMeasuringResumesAfterIt) {
  Gate gate(*spy_, stream_.handle());
  for (size_t pass = 0; pass < StallTimer::kMaxBacklog; ++pass) PassThatStalls(stream_);
  EXPECT_LE(spy_->calls(Call::kCreateTimedEvent), StallTimer::kMaxBacklog);
  gate.Open();
  Finish(stream_);
  const PassTimes before = timer_->totals().steady;
  PassThatStalls(stream_);
  EXPECT_EQ(timer_->totals().steady.passes, before.passes + 1);
  EXPECT_EQ(timer_->totals().steady.waited, before.waited + Seconds(2));
}

TEST_F(StallTimerTest, TheMiddleOfAPassReadsNoClockEvenIfPassesAreCutShort) {
  const auto pass = [this] {
    for (int lease = 0; lease < 50; ++lease) {
      timer_->NoteLease(kHost, 100);
      ++clock_.seconds;
      timer_->Extend(kHost);
    }
    clock_.seconds += 1000;
    timer_->EndPass();
  };
  pass();
  clock_.readings = 0;
  const int64_t calls = spy_->calls();
  pass();
  EXPECT_EQ(clock_.readings, 2);
  EXPECT_EQ(spy_->calls(), calls);
  EXPECT_EQ(timer_->totals().steady.passes, 0.5);
  EXPECT_EQ(timer_->totals().steady.time, Seconds(50));
}

TEST(StallTimerOnCudaTest, NoEventEntersTheCaptureOfAGraph) {
  const auto sync = SyncManager::Create(Must(OpenFakeCuda()), {.polling = Polling::kManual});
  const Stream stream = Must(sync->NewStream("compute"));
  const HostProgram cu(FakeCudaPath());
  StallTimer timer(*sync);
  timer.NoteLease(stream, 1);
  ASSERT_OK(sync->HostWait(stream));

  cu.BeginCapture(stream.native());
  const int64_t records = FakeCuda().Calls("cuEventRecord");
  timer.EndWait(stream, timer.BeginWait(stream));
  timer.Extend(stream);
  timer.EndPass();
  EXPECT_EQ(timer.totals().first.passes, 1);
  EXPECT_EQ(FakeCuda().Calls("cuEventRecord"), records);
  cu.GraphExecDestroy(cu.EndCapture(stream.native()));
}

}  // namespace
}  // namespace tidegate::test
