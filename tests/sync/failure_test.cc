// Driver errors: those that leave a stream's progress unknown, and those that pass.

#include <memory>
#include <thread>

#include "tests/sync/fixture.h"

namespace tidegate::test {
namespace {

class FailureTest : public SyncTest {
 protected:
  void Break(const Stream& stream) {
    spy_->FailNext(Call::kRecordEvent, lost_);
    EXPECT_ERROR(sync_->Record(stream), kAborted, "failed: device lost");
  }

  const absl::Status lost_ = absl::AbortedError("device lost");
  const absl::Status passing_ = absl::ResourceExhaustedError("try again");
};

TEST_F(FailureTest, FailedStreamRefusesUnfinishedWorkAndKeepsWhatWasComplete) {
  const Point done = sync_->Mark(a_);
  ASSERT_OK(sync_->HostWait(done));
  const Point point = sync_->Mark(a_);
  Break(a_);
  EXPECT_EQ(sync_->StateOf(point), PointState::kFailed);
  for (const absl::Status& status :
       {sync_->Check(a_), sync_->Record(a_).status(), sync_->Wait(a_, Point()),
        sync_->Wait(b_, point), sync_->Query(point).status(), sync_->HostWait(a_)}) {
    EXPECT_ERROR(status, kAborted, "stream \"a\" failed: device lost");
  }
  EXPECT_FALSE(sync_->IsOrdered(point, a_));

  EXPECT_EQ(sync_->StateOf(done), PointState::kComplete);
  ASSERT_OK(sync_->ReleaseWhenComplete(done, Count()));
  sync_->Poll();
  EXPECT_EQ(ran_, 1);
  EXPECT_OK(sync_->HostWait(b_));
}

TEST_F(FailureTest, FailureSpreadsToThoseThatWaitAndNoFurther) {
  const Stream bystander = Must(sync_->NewStream("bystander"));
  ASSERT_OK(sync_->Wait(bystander, sync_->Mark(a_)));
  ASSERT_OK(sync_->HostWait(a_));
  const Gate gate = Hold(a_);
  ASSERT_OK(sync_->Wait(b_, sync_->Mark(a_)));
  ASSERT_OK(sync_->Wait(c_, sync_->Mark(b_)));
  Break(a_);
  EXPECT_ERROR(sync_->Check(b_), kAborted, "stream \"a\" failed");
  EXPECT_ERROR(sync_->HostWait(c_), kAborted, "stream \"a\" failed");
  EXPECT_OK(sync_->HostWait(bystander));
}

TEST_F(FailureTest, StreamThatStartsToWaitAsTheOtherFailsFailsToo) {
  const Gate gate = Hold(a_);
  spy_->OnNext(Call::kWaitEvent, [&](auto forward) {
    std::thread([&] { Break(a_); }).join();
    return forward();
  });
  EXPECT_ERROR(sync_->Wait(b_, sync_->Mark(a_)), kAborted, "stream \"b\" failed");
}

TEST_F(FailureTest, ReleasesAreLeakedAndCallbacksToldOnce) {
  const auto captured = std::make_shared<int>();
  const Point point = sync_->Mark(a_);
  const Fence both = {point, sync_->Mark(b_)};
  const auto queue = [&] {
    ASSERT_OK(sync_->ReleaseWhenComplete(point, [captured] {}));
    ASSERT_OK(sync_->ReleaseWhenComplete(both, [captured] {}));
    ASSERT_OK(sync_->ReleaseWhenOrdered(both, c_, [captured] {}));
    ASSERT_OK(sync_->OnComplete(both, Note()));
  };
  queue();
  Break(a_);
  sync_->Poll();
  queue();
  sync_->Poll();
  EXPECT_EQ(sync_->stats().releases_leaked, 6);
  EXPECT_EQ(sync_->stats().releases_pending, 0);
  EXPECT_ERROR(sync_->Shutdown(absl::InfiniteDuration()), kAborted, "shutdown leaks");
  sync_.reset();
  EXPECT_EQ(captured.use_count(), 7);
  EXPECT_EQ(statuses_.size(), 2);
  for (const absl::Status& status : statuses_) EXPECT_ERROR(status, kAborted, "device lost");
}

TEST_F(FailureTest, BlockedHostWaitWakesWithTheError) {
  const Gate gate = Hold(a_);
  ASSERT_OK(sync_->Wait(b_, sync_->Mark(a_)));
  const std::jthread breaker([&, waiter = ThisThread()] {
    Await([&] { return IsAsleep(waiter); });
    Break(a_);
  });
  EXPECT_ERROR(sync_->HostWait(b_), kAborted, "device lost");
}

TEST_F(FailureTest, AnyFailedQueryFailsTheStream) {
  spy_->FailNext(Call::kQueryEvent, passing_);
  EXPECT_ERROR(sync_->Query(sync_->Mark(a_)), kAborted, "try again");
}

TEST_F(FailureTest, FailedSlotIsNeverReused) {
  Break(a_);
  ASSERT_OK(sync_->Retire(a_));
  EXPECT_NE(Must(sync_->NewStream("next")).id(), a_.id());
  EXPECT_EQ(sync_->StateOf(sync_->Mark(a_)), PointState::kFailed);
}

TEST_F(FailureTest, FailedEagerStreamNeverLooksFinishedOnceRetired) {
  const Stream eager = Foreign(Import::kEager);
  ASSERT_OK(sync_->HostWait(eager));
  Break(eager);
  ASSERT_OK(sync_->Retire(eager));
  EXPECT_EQ(sync_->StateOf(sync_->Mark(eager)), PointState::kFailed);
}

TEST_F(FailureTest, EagerMarkThatCannotRecordFailsTheStream) {
  const Stream eager = Foreign(Import::kEager);
  spy_->FailNext(Call::kRecordEvent, passing_);
  EXPECT_ERROR(sync_->HostWait(sync_->Mark(eager)), kAborted, "try again");
}

TEST_F(FailureTest, PassingErrorIsReturnedAndItsPointsStillComplete) {
  Gate gate = Hold(a_);
  const Point point = sync_->Mark(a_);
  ASSERT_OK(sync_->ReleaseWhenComplete(point, Count()));
  for (const Call call : {Call::kCreateEvent, Call::kRecordEvent}) {
    spy_->FailEvery(call, passing_);
    EXPECT_EQ(sync_->Record(a_).status(), passing_);
    EXPECT_EQ(sync_->Wait(b_, point), passing_);
    EXPECT_EQ(sync_->Query(point).status(), passing_);
    EXPECT_EQ(sync_->Retire(a_), passing_);
    sync_->Poll();
    spy_->FailEvery(call, absl::OkStatus());
    EXPECT_OK(sync_->Check(a_));
  }
  sync_->Poll();
  EXPECT_EQ(ran_, 0);
  Finish(gate, a_);
  EXPECT_EQ(ran_, 1);
}

TEST_F(FailureTest, ShutdownRetriesALastRecordThatFailed) {
  ASSERT_OK(sync_->ReleaseWhenComplete(sync_->Mark(a_), Count()));
  spy_->FailNext(Call::kRecordEvent, passing_);
  EXPECT_OK(sync_->Shutdown(absl::InfiniteDuration()));
  EXPECT_EQ(ran_, 1);
  EXPECT_EQ(spy_->calls(Call::kDestroyStream), 3);
}

}  // namespace
}  // namespace tidegate::test
