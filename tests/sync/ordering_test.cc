// Marks, events, waits, queries and host waits.

#include <optional>
#include <thread>
#include <vector>

#include "tests/sync/fixture.h"

namespace tidegate::test {
namespace {

using OrderingTest = SyncTest;

TEST(FenceTest, KeepsTheLatestPointOfEachStream) {
  const Point early(StreamId{1}, Epoch{3});
  const Point late(StreamId{1}, Epoch{4});
  const Point other(StreamId{2}, Epoch{1});
  Fence fence = {early, Point(), late};
  fence.Add(Fence{other, early});
  EXPECT_EQ(std::vector(fence.begin(), fence.end()), (std::vector{late, other}));
}

TEST_F(OrderingTest, TryMarkAnswersOnlyForALiveLazyStream) {
  EXPECT_NE(a_.TryMark(), Point());
  EXPECT_EQ(a_.TryMark(), sync_->Mark(a_));
  EXPECT_EQ(Foreign(Import::kEager).TryMark(), Point());
  EXPECT_EQ(Stream().TryMark(), Point());
  EXPECT_FALSE(Stream().is_set());
  ASSERT_OK(sync_->Retire(a_));
  EXPECT_EQ(a_.TryMark(), Point());
  EXPECT_TRUE(a_.is_set());
}

TEST_F(OrderingTest, LazyMarksMakeNoDriverCallAndShareOneEvent) {
  for (const Stream& stream : {a_, Foreign(Import::kLazy)}) {
    const Gate gate = Hold(stream);
    const int64_t calls = spy_->calls();
    const Point point = sync_->Mark(stream);
    EXPECT_EQ(sync_->Mark(stream), point);
    EXPECT_EQ(sync_->StateOf(point), PointState::kQueued);
    EXPECT_EQ(spy_->calls(), calls);

    const int64_t records = spy_->calls(Call::kRecordEvent);
    ASSERT_OK(sync_->Wait(b_, point));
    ASSERT_OK(sync_->Wait(c_, point));
    EXPECT_FALSE(Must(sync_->Query(point)));
    EXPECT_EQ(spy_->calls(Call::kRecordEvent), records + 1);
    EXPECT_GT(sync_->Mark(stream), point);
  }
}

TEST_F(OrderingTest, EagerStreamIsRecordedOnByItsMarksAlone) {
  const Stream eager = Foreign(Import::kEager);
  const Point first = sync_->Mark(eager);
  const Point second = sync_->Mark(eager);
  EXPECT_LT(first, second);
  ASSERT_OK(spy_->DestroyStream(eager.handle()));
  EXPECT_OK(sync_->Wait(a_, first));
  EXPECT_OK(sync_->HostWait(second));
  EXPECT_EQ(spy_->calls(Call::kRecordEvent), 2);
  EXPECT_OK(sync_->Shutdown(absl::InfiniteDuration()));
}

TEST_F(OrderingTest, RecordCoversNoLaterWork) {
  const Point point = Must(sync_->Record(a_));
  const Gate gate = Hold(a_);
  ASSERT_OK(sync_->Record(a_));
  EXPECT_TRUE(Must(sync_->Query(point)));
}

TEST_F(OrderingTest, WaitUsesTheOldestEventThatCoversThePoint) {
  Gate first = Hold(a_);
  const Point early = Must(sync_->Record(a_));
  const Gate second = Hold(a_);
  const Point late = Must(sync_->Record(a_));
  ASSERT_OK(sync_->Wait(b_, early));
  EXPECT_FALSE(sync_->IsOrdered(late, b_));
  Finish(first, b_);
}

TEST_F(OrderingTest, EventsAreReusedAndAllDestroyedInTheEnd) {
  for (int i = 0; i < 100; ++i) ASSERT_OK(sync_->HostWait(a_));
  EXPECT_EQ(spy_->calls(Call::kCreateEvent), 1);
  // A program that never polls must not pile them up either.
  for (int i = 0; i < 1000; ++i) ASSERT_OK(sync_->Record(a_));
  EXPECT_LT(spy_->calls(Call::kCreateEvent), 100);
  sync_.reset();
  EXPECT_EQ(spy_->calls(Call::kDestroyEvent), spy_->calls(Call::kCreateEvent));
}

TEST_F(OrderingTest, WaitOrdersWorkAcrossDevices) {
  ASSERT_OK(sync_->HostWait(a_));  // Leaves an idle event, which suits only device 0.
  const Stream far = Must(sync_->NewStream("far", 1));
  int value = 0;
  int seen = 0;
  Gate gate = Hold(far);
  ASSERT_OK(spy_->RunOnHost(far.handle(), [&] { value = 7; }));
  ASSERT_OK(sync_->Wait(a_, sync_->Mark(far)));
  ASSERT_OK(spy_->RunOnHost(a_.handle(), [&] { seen = value; }));
  EXPECT_FALSE(Must(sync_->Query(sync_->Mark(a_))));
  Finish(gate, a_);
  EXPECT_EQ(seen, 7);
}

TEST_F(OrderingTest, ImpliedWaitsMakeNoDriverCall) {
  const Point complete = sync_->Mark(c_);
  ASSERT_OK(sync_->HostWait(complete));
  const Gate gate = Hold(a_);
  const Point earlier = Must(sync_->Record(a_));
  const Point followed = Must(sync_->Record(a_));
  ASSERT_OK(sync_->Wait(b_, followed));

  const int64_t calls = spy_->calls();
  for (const Point point : {Point(), complete, earlier, followed, sync_->Mark(b_)}) {
    EXPECT_TRUE(sync_->IsOrdered(point, b_));
    EXPECT_OK(sync_->Wait(b_, point));
  }
  EXPECT_EQ(spy_->calls(), calls);
  EXPECT_FALSE(sync_->IsOrdered(sync_->Mark(a_), b_));

  const SyncStats stats = sync_->stats();
  EXPECT_EQ(stats.waits_skipped, 5);
  EXPECT_EQ(stats.waits_issued, 1);
  EXPECT_EQ(stats.events_recorded, 3);
  EXPECT_EQ(stats.queries, spy_->calls(Call::kQueryEvent));
}

// Longer than a frontier's first row.
TEST_F(OrderingTest, OrderAndCompletionPassAlongAChain) {
  Gate gate = Hold(a_);
  Fence earlier;
  Stream last = a_;
  for (int i = 0; i < 20; ++i) {
    const Point point = sync_->Mark(last);
    earlier.Add(point);
    last = Must(sync_->NewStream("link"));
    ASSERT_OK(sync_->Wait(last, point));
  }
  ASSERT_OK(sync_->Wait(last, earlier));
  EXPECT_EQ(spy_->calls(Call::kWaitEvent), 20);

  gate.Open();
  Settle(last);
  EXPECT_FALSE(sync_->IsComplete(earlier));
  ASSERT_OK(sync_->HostWait(last));
  EXPECT_TRUE(sync_->IsComplete(earlier));
}

TEST_F(OrderingTest, OneQueryCompletesEveryPointThatAnEventFollows) {
  const Fence earlier = {sync_->Mark(a_), sync_->Mark(b_)};
  ASSERT_OK(sync_->Wait(c_, earlier));
  const Point last = Must(sync_->Record(c_));
  Settle(c_);
  EXPECT_TRUE(Must(sync_->Query(last)));
  EXPECT_TRUE(Must(sync_->Query(earlier)));
  EXPECT_EQ(spy_->calls(Call::kQueryEvent), 1);
}

TEST_F(OrderingTest, FenceNeedsAllOfItsPoints) {
  Gate gate = Hold(b_);
  const Fence fence = {sync_->Mark(a_), sync_->Mark(b_)};
  EXPECT_FALSE(Must(sync_->Query(fence)));
  EXPECT_FALSE(sync_->IsComplete(fence));
  EXPECT_FALSE(sync_->IsOrdered(fence, a_));
  EXPECT_TRUE(sync_->IsOrdered(fence, b_));
  gate.Open();
  EXPECT_OK(sync_->HostWait(fence));
  EXPECT_TRUE(sync_->IsOrdered(fence, c_));
}

class BacklogTest : public SyncTest {
 protected:
  // Checks that one round finds exactly the finished events, and returns the queries that it took.
  int64_t QueriesToPoll(int events, int finished) {
    Gate start = Hold(a_);
    std::vector<Point> points;
    std::atomic<bool> reached = false;
    std::optional<Gate> rest;
    for (int i = 0; i <= events; ++i) {
      if (i == finished) {
        EXPECT_OK(spy_->RunOnHost(a_.handle(), [&] { reached = true; }));
        rest.emplace(*spy_, a_.handle());
      }
      if (i < events) points.push_back(Must(sync_->Record(a_)));
    }
    ran_ = 0;
    for (const Point point : points) sync_->ReleaseWhenComplete(point, Count()).IgnoreError();
    if (finished > 0) {
      start.Open();
      Await([&] { return reached.load(); });
    }

    const int64_t before = spy_->calls(Call::kQueryEvent);
    sync_->Poll();
    const int64_t queries = spy_->calls(Call::kQueryEvent) - before;
    EXPECT_EQ(ran_, finished);
    rest.reset();
    Finish(start, a_);
    EXPECT_EQ(ran_, events);
    return queries;
  }
};

TEST_F(BacklogTest, EveryPrefixIsFoundExactly) {
  constexpr int kEvents = 13;
  EXPECT_EQ(QueriesToPoll(kEvents, 0), 1);
  for (int finished = 1; finished < kEvents; ++finished) QueriesToPoll(kEvents, finished);
  EXPECT_EQ(QueriesToPoll(kEvents, kEvents), 2);
}

TEST_F(BacklogTest, HundredThousandEventsTakeAtMostFortyQueries) {
  for (const int finished : {0, 1, 61'803, 99'999, 100'000}) {
    EXPECT_LE(QueriesToPoll(100'000, finished), 40) << finished;
  }
}

TEST_F(OrderingTest, HostWaitGivesUpAtItsDeadline) {
  RestartWithInstantClock();
  Gate gate = Hold(a_);
  EXPECT_ERROR(sync_->HostWait(a_, absl::ZeroDuration()), kDeadlineExceeded, "it is stuck");
  EXPECT_ERROR(sync_->HostWait(a_, absl::Seconds(2)), kDeadlineExceeded, "after 2s, stream \"a\"");
  EXPECT_EQ(clock_.Now(), absl::Seconds(2));
  Finish(gate, a_);
}

TEST_F(OrderingTest, DeadlineNamesTheStreamAtTheRootAndWhatWaitsThere) {
  RestartWithInstantClock();
  const Gate gate = Hold(a_);
  ASSERT_OK(sync_->ReleaseWhenComplete(sync_->Mark(a_), Count()));
  ASSERT_OK(sync_->Wait(b_, sync_->Mark(a_)));
  ASSERT_OK(sync_->Wait(c_, sync_->Mark(b_)));
  EXPECT_ERROR(sync_->HostWait(c_, absl::Seconds(1)), kDeadlineExceeded,
               "stream \"c\" has not reached point 1: stream \"a\" is stuck at point 1. "
               "Waiting on it: stream \"b\", stream \"c\", 1 release or callback");
}

TEST_F(OrderingTest, HostPointsCompleteInTheOrderOfIssue) {
  const HostTimeline reads = Must(sync_->NewHostTimeline("reads"));
  const Point first = Must(sync_->Issue(reads));
  const Point second = Must(sync_->Issue(reads));
  ASSERT_OK(sync_->ReleaseWhenComplete(second, Count()));
  ASSERT_OK(sync_->Complete(second));
  EXPECT_ERROR(sync_->Complete(second), kInvalidArgument, "only once");
  sync_->Poll();
  EXPECT_EQ(ran_, 0);
  EXPECT_EQ(sync_->StateOf(second), PointState::kOnHost);
  EXPECT_ERROR(sync_->HostWait(second, absl::ZeroDuration()), kDeadlineExceeded,
               "host timeline \"reads\"");

  ASSERT_OK(sync_->Complete(first));
  sync_->Poll();
  EXPECT_EQ(ran_, 1);
  EXPECT_ERROR(sync_->Complete(first), kInvalidArgument, "only once");
  EXPECT_ERROR(sync_->Complete(sync_->Mark(a_)), kInvalidArgument, "from Issue()");
  EXPECT_EQ(spy_->calls(Call::kRecordEvent), 0);
}

TEST_F(OrderingTest, CallerWaitsForAHostPointInTheStreamsPlace) {
  const Point point = Must(sync_->Issue(Must(sync_->NewHostTimeline("reads"))));
  const std::jthread reader([&, caller = ThisThread()] {
    Await([&] { return IsAsleep(caller); });
    EXPECT_OK(sync_->Complete(point));
  });
  EXPECT_OK(sync_->Wait(a_, point));
  EXPECT_TRUE(sync_->IsComplete(point));
  EXPECT_EQ(spy_->calls(Call::kWaitEvent), 0);
}

}  // namespace
}  // namespace tidegate::test
