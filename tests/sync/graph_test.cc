// The service's side of graph capture. The host backend builds no graph, so "captured" work simply
// runs; what counts here is which calls reach the backend, and when points complete.

#include <vector>

#include "tests/sync/fixture.h"
#include "tidegate/sync/graph_capture.h"

namespace tidegate::test {
namespace {

class GraphTest : public SyncTest {
 protected:
  GraphCapture Begin(const std::vector<Stream>& streams) {
    return Must(GraphCapture::Begin(sync_, streams));
  }
};

TEST_F(GraphTest, EarlierReleasesRunWithoutTouchingTheStream) {
  ASSERT_OK(sync_->ReleaseWhenComplete(sync_->Mark(a_), Count()));
  const GraphCapture capture = Begin({a_});
  ASSERT_OK(sync_->ReleaseWhenComplete(sync_->Mark(a_), Count()));
  ASSERT_OK(sync_->ReleaseWhenComplete(Must(sync_->Record(a_)), Count()));
  sync_->Poll();
  EXPECT_EQ(ran_, 1);
  EXPECT_EQ(spy_->calls(Call::kRecordEvent), 1);
}

TEST_F(GraphTest, ReleaseWaitsForTheGraphAndItsLastLaunch) {
  GraphCapture capture = Begin({a_});
  const Point captured = sync_->Mark(a_);
  ASSERT_OK(sync_->ReleaseWhenOrdered(captured, a_, Count()));
  ASSERT_OK(capture.End());
  ASSERT_OK(capture.Use(b_));
  ASSERT_OK(sync_->HostWait(captured));
  sync_->Poll();
  EXPECT_EQ(sync_->StateOf(captured), PointState::kInGraph);
  EXPECT_ERROR(sync_->Complete(captured), kInvalidArgument, "graph");

  Gate launch = Hold(b_);
  capture = {};
  EXPECT_FALSE(Must(sync_->Query(captured)));
  sync_->Poll();
  EXPECT_EQ(ran_, 0);
  launch.Open();
  Settle(b_);
  EXPECT_TRUE(Must(sync_->Query(captured)));
  sync_->Poll();
  EXPECT_EQ(ran_, 1);
}

TEST_F(GraphTest, LaunchFollowsEarlierWorkAndWaitersFollowTheLaunch) {
  Gate earlier = Hold(a_);
  const Point before = sync_->Mark(a_);
  GraphCapture capture = Begin({a_});
  const Point captured = sync_->Mark(a_);
  ASSERT_OK(capture.End());
  ASSERT_OK(capture.Use(b_));
  EXPECT_TRUE(sync_->IsOrdered(before, b_));
  const Point launched = sync_->Mark(b_);
  ASSERT_OK(sync_->Wait(c_, captured));
  EXPECT_TRUE(sync_->IsOrdered(launched, c_));
}

TEST_F(GraphTest, StreamsOfOneCaptureWaitForEachOtherWithoutMovingFrontiers) {
  const Gate gate = Hold(a_);
  const Point before = sync_->Mark(a_);
  const GraphCapture capture = Begin({a_, b_, a_});
  ASSERT_OK(sync_->Wait(a_, sync_->Mark(a_)));
  EXPECT_EQ(spy_->calls(Call::kLink), 0);
  ASSERT_OK(sync_->Wait(b_, sync_->Mark(a_)));
  EXPECT_EQ(spy_->calls(Call::kLink), 1);
  EXPECT_FALSE(sync_->IsOrdered(before, b_));
}

TEST_F(GraphTest, WhatWouldBreakTheCaptureIsRefused) {
  Gate gate = Hold(b_);
  const Point outside = Must(sync_->Record(b_));
  GraphCapture capture = Begin({a_});
  EXPECT_ERROR(sync_->Wait(a_, outside), kFailedPrecondition, "outside the capture");
  EXPECT_ERROR(sync_->Wait(c_, sync_->Mark(a_)), kFailedPrecondition, "being captured");
  EXPECT_ERROR(sync_->HostWait(a_), kFailedPrecondition, "being captured");
  EXPECT_ERROR(sync_->Retire(a_), kFailedPrecondition, "capturing");
  EXPECT_ERROR(capture.Use(c_), kFailedPrecondition, "End()");
  EXPECT_ERROR(GraphCapture::Begin(sync_, std::vector{c_, a_}), kFailedPrecondition, "second");
  EXPECT_TRUE(sync_->IsCapturing(a_));
  EXPECT_FALSE(sync_->IsCapturing(c_));

  gate.Open();
  Settle(b_);
  EXPECT_OK(sync_->Wait(a_, outside));
  EXPECT_EQ(spy_->calls(Call::kWaitEvent), 0);
  ASSERT_OK(capture.End());
  EXPECT_OK(sync_->HostWait(a_));
}

TEST_F(GraphTest, GraphThatIsReleasedDuringTheNextCaptureDoesNotWaitForThat) {
  GraphCapture capture = Begin({a_});
  const Point first = sync_->Mark(a_);
  ASSERT_OK(capture.End());
  ASSERT_OK(capture.Use(a_));
  capture = Begin({a_});
  EXPECT_TRUE(Must(sync_->Query(first)));
}

TEST_F(GraphTest, CaptureThatUsesAnotherGraphsResultIsLaunchedAfterIt) {
  GraphCapture first = Begin({a_});
  const Point result = sync_->Mark(a_);
  ASSERT_OK(first.End());
  ASSERT_OK(first.Use(b_));
  const Gate launch = Hold(b_);
  const Point launched = sync_->Mark(b_);

  GraphCapture second = Begin({a_});
  ASSERT_OK(sync_->Wait(a_, result));
  EXPECT_EQ(spy_->calls(Call::kWaitEvent), 1);
  ASSERT_OK(second.End());
  ASSERT_OK(second.Use(c_));
  EXPECT_TRUE(sync_->IsOrdered(launched, c_));
}

TEST_F(GraphTest, EachCallThatFailsLeavesTheStreamsUsable) {
  for (const Call call : {Call::kCreateEvent, Call::kRecordEvent, Call::kLink, Call::kWaitEvent}) {
    Restart({.polling = Polling::kManual});
    Gate gate = Hold(a_);
    const auto program = [this]() -> absl::Status {
      TG_ASSIGN_OR_RETURN(GraphCapture capture, GraphCapture::Begin(sync_, std::vector{a_, b_}));
      TG_RETURN_IF_ERROR(sync_->Wait(b_, sync_->Mark(a_)));
      TG_RETURN_IF_ERROR(capture.End());
      return capture.Use(c_);
    };
    spy_->FailNext(call, absl::InternalError("injected"));
    EXPECT_ERROR(program(), kInternal, "injected");
    EXPECT_OK(program());
    gate.Open();
    EXPECT_OK(sync_->Shutdown(absl::InfiniteDuration()));
  }
}

TEST_F(GraphTest, FailedLaunchLeaksWhatTheGraphHeld) {
  GraphCapture capture = Begin({a_});
  ASSERT_OK(sync_->ReleaseWhenComplete(sync_->Mark(a_), Count()));
  ASSERT_OK(capture.End());
  ASSERT_OK(capture.Use(b_));
  capture = {};
  spy_->FailEvery(Call::kQueryEvent, absl::AbortedError("the device fell off"));
  for (int round = 0; round < 3; ++round) sync_->Poll();
  EXPECT_EQ(ran_, 0);
  EXPECT_EQ(sync_->stats().releases_leaked, 1);
}

TEST_F(GraphTest, GraphMayOutliveShutdown) {
  GraphCapture capture = Begin({a_});
  ASSERT_OK(sync_->ReleaseWhenComplete(sync_->Mark(a_), Count()));
  ASSERT_OK(capture.End());
  ASSERT_OK(sync_->Shutdown(absl::InfiniteDuration()));
  EXPECT_EQ(ran_, 0);
  capture = {};
  EXPECT_EQ(ran_, 1);
}

}  // namespace
}  // namespace tidegate::test
