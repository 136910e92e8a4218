// Callbacks, deferred releases and the poller that runs them.

#include <fstream>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "tests/sync/fixture.h"

namespace tidegate::test {
namespace {

using CallbackTest = SyncTest;

TEST_F(CallbackTest, ReleasesOnOnePointAllWaitShareAnEventAndRunOnce) {
  constexpr int kReleases = 3000;
  Gate gate = Hold(a_);
  for (int i = 0; i < kReleases; ++i) {
    ASSERT_OK(sync_->ReleaseWhenComplete(sync_->Mark(a_), Count()));
  }
  sync_->Poll();
  sync_->Poll();
  EXPECT_EQ(ran_, 0);
  EXPECT_EQ(sync_->stats().releases_pending, kReleases);
  EXPECT_EQ(sync_->stats().events_recorded, 1);
  EXPECT_EQ(sync_->stats().poll_rounds, 2);
  Finish(gate, a_);
  EXPECT_EQ(ran_, kReleases);
  EXPECT_EQ(sync_->stats().releases_pending, 0);
  sync_.reset();
  EXPECT_EQ(ran_, kReleases);
}

TEST_F(CallbackTest, ReleasesQueuedOutOfOrderEachWaitForTheirOwnPoint) {
  const Point early = Must(sync_->Record(a_));
  Gate gate = Hold(a_);
  const Point late = sync_->Mark(a_);
  for (const Point point : {late, early, late, early}) {
    ASSERT_OK(sync_->ReleaseWhenComplete(point, Count()));
  }
  sync_->Poll();
  EXPECT_EQ(ran_, 2);
  Finish(gate, a_);
  EXPECT_EQ(ran_, 4);
}

TEST_F(CallbackTest, NothingRunsInsideTheCallThatQueuesIt) {
  ASSERT_OK(sync_->ReleaseWhenComplete(Point(), Count()));
  ASSERT_OK(sync_->ReleaseWhenComplete(Fence(), Count()));
  ASSERT_OK(sync_->ReleaseWhenOrdered(Fence(), a_, Count()));
  ASSERT_OK(sync_->OnComplete(Fence(), Note()));
  ASSERT_OK(sync_->HostWait(a_));
  EXPECT_EQ(ran_, 0);
  EXPECT_TRUE(statuses_.empty());
  sync_->Poll();
  EXPECT_EQ(ran_, 3);
  EXPECT_EQ(statuses_, std::vector{absl::OkStatus()});
}

TEST_F(CallbackTest, FenceIsReleasedByItsLastPoint) {
  Gate on_a = Hold(a_);
  Gate on_b = Hold(b_);
  const Fence fence = {sync_->Mark(a_), sync_->Mark(b_)};
  ASSERT_OK(sync_->ReleaseWhenComplete(fence, Count()));
  ASSERT_OK(sync_->OnComplete(fence, Note()));
  Finish(on_a, a_);
  EXPECT_EQ(ran_, 0);
  EXPECT_TRUE(statuses_.empty());
  EXPECT_EQ(sync_->stats().releases_pending, 1);
  Finish(on_b, b_);
  EXPECT_EQ(ran_, 1);
  EXPECT_EQ(statuses_, std::vector{absl::OkStatus()});
  EXPECT_EQ(sync_->stats().releases_pending, 0);
}

TEST_F(CallbackTest, OrderedReleaseOnItsOwnStreamNeedsNoEvent) {
  const Gate gate = Hold(a_);
  ASSERT_OK(sync_->ReleaseWhenOrdered(sync_->Mark(a_), a_, Count()));
  sync_->Poll();
  EXPECT_EQ(ran_, 1);
  EXPECT_EQ(sync_->stats().events_recorded, 0);
}

TEST_F(CallbackTest, OrderedReleaseWaitsUntilEveryPointIsOrdered) {
  Gate on_a = Hold(a_);
  Gate on_b = Hold(b_);
  const Point from_a = sync_->Mark(a_);
  const Point from_b = sync_->Mark(b_);
  ASSERT_OK(sync_->ReleaseWhenOrdered({from_a, from_b, sync_->Mark(c_)}, c_, Count()));
  ASSERT_OK(sync_->Wait(c_, from_a));
  ASSERT_OK(sync_->Wait(a_, from_b));  // Another stream's wait does not count.
  Finish(on_a, c_);                    // Nor does one point that arrives twice.
  EXPECT_EQ(ran_, 0);

  ASSERT_OK(sync_->Wait(c_, sync_->Mark(a_)));  // Follows `from_b` at one remove.
  sync_->Poll();
  EXPECT_EQ(ran_, 1);
  EXPECT_FALSE(sync_->IsComplete(from_b));
  Finish(on_b, c_);
  EXPECT_EQ(ran_, 1);
  EXPECT_EQ(sync_->stats().releases_pending, 0);
}

TEST_F(CallbackTest, OrderedReleasesOnOnePointRunInTheOrderGiven) {
  const Gate gate = Hold(a_);
  // The second round reuses the first one's heap memory, which comes back in another order.
  for (int round = 0; round < 2; ++round) {
    const Point point = sync_->Mark(round == 0 ? c_ : a_);
    ran_ = 0;
    for (int i = 0; i < 32; ++i) {
      ASSERT_OK(sync_->ReleaseWhenOrdered(point, b_, [this, i] { EXPECT_EQ(ran_++, i); }));
    }
    ASSERT_OK(sync_->Wait(b_, point));
    if (round == 0) Settle(c_);
    sync_->Poll();
    EXPECT_EQ(ran_, 32);
  }
}

TEST_F(CallbackTest, OrderedReleaseIsNotFreedByAWaitForAnEarlierPoint) {
  Gate gate = Hold(a_);
  const Point earlier = Must(sync_->Record(a_));
  ASSERT_OK(sync_->ReleaseWhenOrdered(sync_->Mark(a_), b_, Count()));
  ASSERT_OK(sync_->Wait(b_, earlier));
  sync_->Poll();
  EXPECT_EQ(ran_, 0);
  Finish(gate, a_);
  EXPECT_EQ(ran_, 1);
}

TEST_F(CallbackTest, OrderedReleaseIgnoresTheWaitsOfItsSlotsNextStream) {
  Gate gate = Hold(a_);
  const Point point = sync_->Mark(a_);
  ASSERT_OK(sync_->ReleaseWhenOrdered(point, b_, Count()));
  ASSERT_OK(sync_->Retire(b_));
  const Stream next = Must(sync_->NewStream("next"));
  ASSERT_EQ(next.id(), b_.id());
  ASSERT_OK(sync_->Wait(next, point));
  sync_->Poll();
  EXPECT_EQ(ran_, 0);
  Finish(gate, a_);
  EXPECT_EQ(ran_, 1);
}

TEST_F(CallbackTest, CallbackThatWouldBlockGetsAnError) {
  const Gate gate = Hold(a_);
  const Point on_host = Must(sync_->Issue(Must(sync_->NewHostTimeline("reads"))));
  ASSERT_OK(sync_->ReleaseWhenComplete(Point(), [&] {
    EXPECT_ERROR(sync_->HostWait(a_), kFailedPrecondition, "OnComplete()");
    EXPECT_ERROR(sync_->Wait(b_, on_host), kFailedPrecondition, "OnComplete()");
    EXPECT_ERROR(sync_->Shutdown(absl::Seconds(1)), kFailedPrecondition, "inside a callback");
    sync_->Close();
    EXPECT_OK(sync_->HostWait(c_));  // It is idle, so this does not block.
    ++ran_;
  }));
  sync_->Poll();
  EXPECT_EQ(ran_, 1);
  EXPECT_OK(sync_->Complete(on_host));
}

TEST_F(CallbackTest, NullCallbacksAreRefused) {
  EXPECT_ERROR(sync_->OnComplete(Fence(), nullptr), kInvalidArgument, "null");
  EXPECT_ERROR(sync_->ReleaseWhenComplete(Point(), nullptr), kInvalidArgument, "null");
  EXPECT_ERROR(sync_->ReleaseWhenComplete({sync_->Mark(a_), sync_->Mark(b_)}, nullptr),
               kInvalidArgument, "null");
  EXPECT_ERROR(sync_->ReleaseWhenOrdered(Fence(), a_, nullptr), kInvalidArgument, "null");
}

class PollerTest : public SyncTest, public testing::WithParamInterface<Polling> {
 protected:
  PollerTest() { Restart({.polling = GetParam()}); }

  void AwaitRuns(int count) {
    Await([&] { return ran_ == count; });
  }

  pid_t PollerThread() {
    std::atomic<pid_t> thread = 0;
    EXPECT_OK(sync_->ReleaseWhenComplete(Point(), [&] { thread = ThisThread(); }));
    Await([&] { return thread != 0; });
    return thread;
  }
};

INSTANTIATE_TEST_SUITE_P(Threads, PollerTest,
                         testing::Values(Polling::kDefault, Polling::kLowLatency),
                         [](const auto& setting) {
                           return setting.param == Polling::kDefault ? "Default" : "LowLatency";
                         });

TEST_P(PollerTest, ReleaseOnAMarkRunsWithNoFurtherCall) {
  Gate gate = Hold(a_);
  ASSERT_OK(sync_->ReleaseWhenComplete(sync_->Mark(a_), Count()));
  Await([&] { return spy_->calls(Call::kQueryEvent) >= 3; });
  EXPECT_EQ(ran_, 0);
  gate.Open();
  AwaitRuns(1);
}

TEST_P(PollerTest, ThreadIsNamedAndSleepsWhileNothingIsPending) {
  EXPECT_EQ(sync_->stats().poll_rounds, 0);
  const pid_t thread = PollerThread();
  std::string name;
  std::ifstream("/proc/self/task/" + std::to_string(thread) + "/comm") >> name;
  EXPECT_EQ(name, "tidegate-poller");

  // Work that nobody waits for is not pending.
  const Gate gate = Hold(a_);
  ASSERT_OK(sync_->Record(a_));
  Await([&] { return IsAsleep(thread); });
  for (int i = 0; i < 200; ++i) Settle(b_);
  EXPECT_EQ(sync_->stats().poll_rounds, 1);
}

TEST_P(PollerTest, ParkingMissesNoRelease) {
  for (int count = 1; count <= 300; ++count) {
    ASSERT_OK(sync_->ReleaseWhenComplete(sync_->Mark(a_), Count()));
    AwaitRuns(count);
  }
}

TEST_P(PollerTest, ReleaseAndItsCapturesMayCallBackIn) {
  const auto release_another = [this](void* /*unused*/) {
    EXPECT_OK(sync_->ReleaseWhenComplete(sync_->Mark(a_), Count()));
  };
  ASSERT_OK(sync_->ReleaseWhenComplete(
      sync_->Mark(a_), [=, this, blob = std::shared_ptr<void>(nullptr, release_another)] {
        EXPECT_OK(sync_->Wait(b_, Must(sync_->Record(a_))));
        EXPECT_OK(sync_->Retire(Must(sync_->NewStream("brief"))));
        sync_->Poll();
        release_another(nullptr);
      }));
  AwaitRuns(2);
}

TEST_P(PollerTest, SlowCallbackDoesNotHoldUpHostWait) {
  ASSERT_OK(sync_->ReleaseWhenComplete(Point(), [this] {
    ++ran_;
    AwaitRuns(2);
  }));
  AwaitRuns(1);
  EXPECT_OK(sync_->HostWait(a_));
  ++ran_;
}

TEST_P(PollerTest, CallbackMayHoldTheLastReference) {
  Gate gate = Hold(a_);
  ASSERT_OK(sync_->ReleaseWhenComplete(sync_->Mark(a_), [owner = sync_] {}));
  sync_.reset();
  gate.Open();
  Await([&] { return spy_.use_count() == 1; });
  EXPECT_EQ(spy_->calls(Call::kDestroyStream), spy_->calls(Call::kCreateStream));
}

TEST_P(PollerTest, NoReleaseOvertakesItsWorkUnderContention) {
  constexpr int kRounds = 1000;
  const std::vector streams = {a_, b_, c_};
  const auto submit = [&](size_t first) {
    for (size_t round = 0; round < kRounds; ++round) {
      const Stream& writer = streams[(first + round) % 3];
      const Stream& reader = streams[(first + round + 1) % 3];
      const auto steps = std::make_shared<int>(0);
      ASSERT_OK(spy_->RunOnHost(writer.handle(), [steps] { *steps = 1; }));
      ASSERT_OK(sync_->Wait(reader, sync_->Mark(writer)));
      ASSERT_OK(spy_->RunOnHost(reader.handle(), [steps] { *steps *= 2; }));
      ASSERT_OK(sync_->ReleaseWhenComplete(sync_->Mark(reader), [this, steps] {
        EXPECT_EQ(*steps, 2);
        ++ran_;
      }));
    }
  };
  {
    const std::jthread first(submit, 0);
    const std::jthread second(submit, 1);
    submit(2);
  }
  EXPECT_OK(sync_->Shutdown(absl::InfiniteDuration()));
  EXPECT_EQ(ran_, 3 * kRounds);
}

}  // namespace
}  // namespace tidegate::test
