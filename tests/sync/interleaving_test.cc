// The narrow interleavings in which a plausible mistake in sealing or waiting would corrupt memory.
// Each is forced from inside the backend call that it surrounds.

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <thread>

#include "tests/sync/fixture.h"
#include "tidegate/sync/internal/service.h"

namespace tidegate::test {
namespace {

using InterleavingTest = SyncTest;

// Starts `work` on another thread, and returns once that has finished or is blocked on a lock.
std::jthread Interleave(const std::function<void()>& work) {
  struct Progress {
    std::atomic<pid_t> thread = 0;
    std::atomic<bool> finished = false;
  };
  const auto progress = std::make_shared<Progress>();
  std::jthread rival([progress, work] {
    progress->thread = ThisThread();
    work();
    progress->finished = true;
  });
  Await([&] { return progress->finished || IsAsleep(progress->thread); });
  return rival;
}

// The mistake: recording before the epoch advances.
TEST_F(InterleavingTest, WorkSubmittedJustAfterARecordGetsALaterPoint) {
  std::optional<Gate> late_work;
  Point late;
  spy_->OnNext(Call::kRecordEvent, [&](auto forward) {
    absl::Status status = forward();
    late_work.emplace(*spy_, a_.handle());
    late = sync_->Mark(a_);
    return status;
  });
  const Point recorded = Must(sync_->Record(a_));
  EXPECT_TRUE(Must(sync_->Query(recorded)));
  EXPECT_FALSE(Must(sync_->Query(late)));
}

// The mistake: recording, and then taking the snapshot, outside the lock.
TEST_F(InterleavingTest, WaitThatRacesWithARecordStaysOutOfItsSnapshot) {
  const Gate gate = Hold(c_);
  const Point held = Must(sync_->Record(c_));
  std::jthread rival;
  spy_->OnNext(Call::kRecordEvent, [&](auto forward) {
    absl::Status status = forward();
    rival = Interleave([&] { EXPECT_OK(sync_->Wait(a_, held)); });
    return status;
  });
  const Point recorded = Must(sync_->Record(a_));
  rival.join();
  ASSERT_OK(sync_->Wait(b_, recorded));
  EXPECT_FALSE(sync_->IsOrdered(held, b_));
  EXPECT_TRUE(Must(sync_->Query(recorded)));
  EXPECT_FALSE(sync_->IsComplete(held));
}

// The same mistake with the record still under the lock. No backend call lies between that unlock
// and the snapshot, so no rival can be steered there. The test makes the rival's change itself.
TEST_F(InterleavingTest, SnapshotIsTakenBeforeTheRecord) {
  internal::Service service(spy_, {.polling = Polling::kManual});
  internal::Timeline& timeline = *service.table().Find(Must(service.NewStream("own", 0)).id());
  const Point late(Must(service.NewStream("other", 0)).id(), Epoch{1});
  spy_->OnNext(Call::kRecordEvent, [&](auto forward) {
    absl::Status status = forward();
    timeline.frontier.Merge(late);
    return status;
  });
  const Point recorded = Must(timeline.Record(timeline.generation()));
  EXPECT_TRUE(Must(timeline.EventFor(recorded.epoch()))->snapshot.empty());
}

// The mistake: merging the other stream's live frontier.
TEST_F(InterleavingTest, WaitLearnsOnlyWhatTheEventFollowed) {
  const Stream d = Must(sync_->NewStream("d"));
  const Gate on_c = Hold(c_);
  const Gate on_d = Hold(d);
  const Point before_the_wait = Must(sync_->Record(c_));
  const Point during_the_wait = Must(sync_->Record(d));
  const Point recorded = Must(sync_->Record(a_));
  ASSERT_OK(sync_->Wait(a_, before_the_wait));
  spy_->OnNext(Call::kWaitEvent, [&](auto forward) {
    std::thread([&] { EXPECT_OK(sync_->Wait(a_, during_the_wait)); }).join();
    return forward();
  });
  ASSERT_OK(sync_->Wait(b_, recorded));
  ASSERT_OK(sync_->HostWait(b_));
  EXPECT_FALSE(sync_->IsOrdered(before_the_wait, b_));
  EXPECT_FALSE(sync_->IsOrdered(during_the_wait, b_));
}

// The mistake: publishing the frontier before the wait is in the stream.
TEST_F(InterleavingTest, WaitIsNotSkippedWhileTheSameWaitIsStillOnItsWay) {
  const Gate gate = Hold(a_);
  const Point first = sync_->Mark(a_);
  ASSERT_OK(sync_->Wait(b_, first));
  const Point second = Must(sync_->Record(b_));
  std::atomic<bool> enqueued = false;
  std::jthread rival;
  spy_->OnNext(Call::kWaitEvent, [&](auto forward) {
    EXPECT_FALSE(sync_->IsOrdered(first, c_));
    EXPECT_FALSE(sync_->IsOrdered(second, c_));
    rival = Interleave([&] {
      EXPECT_OK(sync_->Wait(c_, second));
      EXPECT_TRUE(enqueued);
    });
    absl::Status status = forward();
    enqueued = true;
    return status;
  });
  ASSERT_OK(sync_->Wait(c_, second));
  EXPECT_TRUE(sync_->IsOrdered({first, second}, c_));
}

TEST_F(InterleavingTest, WaitThatTheDriverRefusedOrdersNothing) {
  const Gate gate = Hold(a_);
  const Point point = sync_->Mark(a_);
  spy_->FailNext(Call::kWaitEvent, absl::ResourceExhaustedError("try again"));
  EXPECT_ERROR(sync_->Wait(b_, point), kResourceExhausted, "try again");
  EXPECT_FALSE(sync_->IsOrdered(point, b_));
  ASSERT_OK(sync_->Wait(b_, point));
  EXPECT_FALSE(Must(sync_->Query(sync_->Mark(b_))));
}

// An event that has not been recorded yet queries as complete.
TEST_F(InterleavingTest, PollPassesOverAStreamThatIsBeingSealed) {
  const Gate gate = Hold(a_);
  ASSERT_OK(sync_->ReleaseWhenComplete(sync_->Mark(a_), Count()));
  ASSERT_OK(sync_->ReleaseWhenComplete(sync_->Mark(b_), Count()));
  spy_->OnNext(Call::kRecordEvent, [&](auto forward) {
    std::thread([&] { sync_->Poll(); }).join();
    return forward();
  });
  ASSERT_OK(sync_->Record(a_));
  EXPECT_EQ(ran_, 1);
}

TEST_F(InterleavingTest, EventIsNotRecordedAgainWhileAWaitHoldsIt) {
  const Point point = Must(sync_->Record(a_));
  std::optional<Gate> gate;
  spy_->OnNext(Call::kWaitEvent, [&](auto forward) {
    std::thread([&] {
      EXPECT_OK(sync_->HostWait(point));
      gate.emplace(*spy_, c_.handle());
      EXPECT_OK(sync_->Record(c_));
    }).join();
    return forward();
  });
  ASSERT_OK(sync_->Wait(b_, point));
  EXPECT_TRUE(Must(sync_->Query(sync_->Mark(b_))));
}

TEST_F(InterleavingTest, MarkDuringRetirementGivesTheLastPoint) {
  const Point last = sync_->Mark(a_);
  std::jthread rival;
  spy_->OnNext(Call::kRecordEvent, [&](auto forward) {
    rival = Interleave([&] { EXPECT_EQ(sync_->Mark(a_), last); });
    return forward();
  });
  EXPECT_OK(sync_->Retire(a_));
}

}  // namespace
}  // namespace tidegate::test
