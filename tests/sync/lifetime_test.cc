// Importing and retiring streams, handles and points that are not valid, and shutdown.

#include <functional>
#include <memory>
#include <string>
#include <thread>

#include "tests/sync/fixture.h"

namespace tidegate::test {
namespace {

using LifetimeTest = SyncTest;

TEST_F(LifetimeTest, KnownStreamImportsAsTheSameHandle) {
  const Stream lazy = Foreign(Import::kLazy);
  const Stream eager = Foreign(Import::kEager);
  const int64_t calls = spy_->calls();
  EXPECT_EQ(Must(sync_->ImportStream(a_.handle(), Import::kEager)), a_);
  EXPECT_EQ(Must(sync_->ImportStream(lazy.handle(), Import::kLazy)), lazy);
  EXPECT_EQ(spy_->calls(), calls);
  EXPECT_EQ(Must(sync_->ImportStream(eager.handle(), Import::kLazy)), eager);
  EXPECT_ERROR(sync_->ImportStream({lazy.native(), 1}, Import::kLazy), kInvalidArgument, "device");
}

// Its handles mean another stream on each thread, as CUDA's per-thread handle does.
class PerThreadBackend final : public ForwardingBackend {
 public:
  using ForwardingBackend::ForwardingBackend;

  absl::StatusOr<StreamInfo> DescribeStream(StreamHandle /*stream*/) override {
    return StreamInfo{.id = static_cast<uint64_t>(ThisThread()), .thread_relative = true};
  }
};

TEST_F(LifetimeTest, PerThreadStreamIsEagerAndServesOnlyItsThread) {
  const auto sync = SyncManager::Create(std::make_shared<PerThreadBackend>(spy_));
  const Stream mine = Must(sync->ImportStream(a_.handle(), Import::kLazy));
  const Point point = sync->Mark(mine);
  EXPECT_EQ(sync->stats().events_recorded, 1);
  std::thread([&] {
    EXPECT_ERROR(sync->Record(mine), kFailedPrecondition, "Import it on each thread");
    EXPECT_NE(Must(sync->ImportStream(a_.handle(), Import::kLazy)), mine);
    EXPECT_OK(sync->HostWait(point));
  }).join();
  EXPECT_OK(sync->Record(mine));
}

TEST_F(LifetimeTest, LastPointOfAnEagerStreamCoversWorkAfterItsLastMark) {
  const Stream retired = Foreign(Import::kEager);
  const Stream outliving = Foreign(Import::kEager);
  Gate first = Hold(retired);
  ASSERT_OK(sync_->Retire(retired));
  EXPECT_FALSE(Must(sync_->Query(sync_->Mark(retired))));
  first.Open();

  ASSERT_OK(sync_->Shutdown(absl::InfiniteDuration()));
  const Gate second = Hold(outliving);
  EXPECT_FALSE(Must(sync_->Query(sync_->Mark(outliving))));
}

TEST_F(LifetimeTest, HandleOfADestroyedManagerIsRefused) {
  const Stream stale = a_;
  for (int attempt = 0; attempt < 8; ++attempt) {
    Restart({.polling = Polling::kManual});
    EXPECT_ERROR(sync_->Record(stale), kInvalidArgument, "another SyncManager");
  }
}

TEST_F(LifetimeTest, RetireDestroysOnlyOwnStreams) {
  const Stream foreign = Foreign(Import::kLazy);
  ASSERT_OK(sync_->Retire(foreign));
  EXPECT_EQ(spy_->calls(Call::kDestroyStream), 0);
  EXPECT_NE(Must(sync_->ImportStream(foreign.handle(), Import::kLazy)), foreign);
  ASSERT_OK(sync_->Retire(a_));
  EXPECT_EQ(spy_->calls(Call::kDestroyStream), 1);
}

TEST_F(LifetimeTest, RetiredStreamKeepsItsSlotUntilItsWorkIsComplete) {
  Gate gate = Hold(a_);
  const Point last = sync_->Mark(a_);
  ASSERT_OK(sync_->ReleaseWhenComplete(last, Count()));
  ASSERT_OK(sync_->Retire(a_));
  EXPECT_EQ(sync_->Mark(a_), last);
  EXPECT_NE(Must(sync_->NewStream("too early")).id(), a_.id());
  EXPECT_OK(sync_->Wait(b_, last));
  sync_->Poll();
  EXPECT_EQ(ran_, 0);

  Finish(gate, a_);
  EXPECT_EQ(ran_, 1);
  const Stream next = Must(sync_->NewStream("next"));
  EXPECT_EQ(next.id(), a_.id());
  EXPECT_GT(sync_->Mark(next), last);
  EXPECT_EQ(sync_->StateOf(last), PointState::kComplete);
}

TEST_F(LifetimeTest, RetiredHandleIsNeverTakenForItsSlotsNextStream) {
  ASSERT_OK(sync_->Retire(a_));
  const Stream next = Must(sync_->NewStream("next"));
  ASSERT_EQ(next.id(), a_.id());
  const Gate gate = Hold(next);
  EXPECT_ERROR(sync_->Check(a_), kFailedPrecondition, "retired");
  EXPECT_ERROR(sync_->Record(a_), kFailedPrecondition, "retired");
  EXPECT_ERROR(sync_->Wait(a_, Point()), kFailedPrecondition, "retired");
  EXPECT_ERROR(sync_->Wait(a_, Fence()), kFailedPrecondition, "retired");
  EXPECT_ERROR(sync_->Retire(a_), kFailedPrecondition, "retired");
  EXPECT_FALSE(sync_->IsOrdered(sync_->Mark(next), a_));
  EXPECT_TRUE(sync_->IsComplete(sync_->Mark(a_)));

  ASSERT_OK(sync_->Retire(next));
  EXPECT_TRUE(sync_->IsComplete(sync_->Mark(a_)));
  EXPECT_FALSE(sync_->IsComplete(sync_->Mark(next)));
}

TEST_F(LifetimeTest, NewStreamInheritsNoOrderFromARetiredOne) {
  const Gate gate = Hold(a_);
  const Point point = sync_->Mark(a_);
  const Stream eager = Foreign(Import::kEager);
  ASSERT_OK(sync_->Wait(eager, point));
  ASSERT_OK(sync_->Retire(eager));
  const Stream next = Must(sync_->NewStream("next"));
  EXPECT_NE(next.id(), eager.id());
  EXPECT_FALSE(sync_->IsOrdered(point, next));
}

// Calls a stream by a new identity each time it is told that the old one was destroyed.
class ReusingBackend final : public ForwardingBackend {
 public:
  using ForwardingBackend::ForwardingBackend;

  absl::StatusOr<StreamInfo> DescribeStream(StreamHandle stream) override {
    TG_ASSIGN_OR_RETURN(StreamInfo info, ForwardingBackend::DescribeStream(stream));
    info.id += destroyed << 32;
    return info;
  }

  uint64_t destroyed = 0;
};

TEST_F(LifetimeTest, StreamThatGetsADestroyedOnesHandleInheritsItsSlotButNoOrder) {
  const auto backend = std::make_shared<ReusingBackend>(spy_);
  const auto sync = SyncManager::Create(backend, {.polling = Polling::kManual});
  const Stream held = Must(sync->NewStream("held"));
  const Gate gate = Hold(held);
  const Point point = sync->Mark(held);
  const Stream first = Must(sync->ImportStream(a_.handle(), Import::kEager));
  ASSERT_OK(sync->Wait(first, point));

  ++backend->destroyed;
  const Stream second = Must(sync->ImportStream(a_.handle(), Import::kEager));
  EXPECT_EQ(second.id(), first.id());
  EXPECT_FALSE(sync->IsOrdered(point, second));
  EXPECT_ERROR(sync->Check(first), kFailedPrecondition, "retired");
}

TEST_F(LifetimeTest, ShutdownKeepsItsDeadlineBehindAStuckCallback) {
  Restart({});
  std::atomic<int> stage = 0;
  ASSERT_OK(sync_->ReleaseWhenComplete(Point(), [&stage] {
    stage = 1;
    Await([&stage] { return stage == 2; });
  }));
  Await([&stage] { return stage == 1; });
  EXPECT_ERROR(sync_->Shutdown(absl::ZeroDuration()), kDeadlineExceeded, "has not returned");
  stage = 2;
  EXPECT_OK(sync_->Shutdown(absl::InfiniteDuration()));
}

TEST_F(LifetimeTest, FailedHostTimelineNeverReleases) {
  const HostTimeline reads = Must(sync_->NewHostTimeline("reads"));
  const Point point = Must(sync_->Issue(reads));
  ASSERT_OK(sync_->ReleaseWhenComplete(point, Count()));
  ASSERT_OK(sync_->Fail(reads, absl::InternalError("lost track")));
  EXPECT_ERROR(sync_->HostWait(point), kAborted, "lost track");
  sync_->Poll();
  EXPECT_EQ(sync_->stats().releases_leaked, 1);
}

TEST_F(LifetimeTest, RetiredHostTimelineStillTakesCompletions) {
  const HostTimeline reads = Must(sync_->NewHostTimeline("reads"));
  const Point point = Must(sync_->Issue(reads));
  ASSERT_OK(sync_->Retire(reads));
  EXPECT_ERROR(sync_->Issue(reads), kFailedPrecondition, "retired");
  EXPECT_NE(Must(sync_->NewStream("too early")).id(), point.stream());
  ASSERT_OK(sync_->Complete(point));
  EXPECT_EQ(Must(sync_->NewStream("next")).id(), point.stream());
  EXPECT_TRUE(sync_->IsComplete(point));
}

TEST_F(LifetimeTest, SlotsRunOutAndComeBack) {
  HostTimeline last;
  for (int live = 3; live < 65'534; ++live) last = Must(sync_->NewHostTimeline("many"));
  EXPECT_ERROR(sync_->NewStream("one more"), kResourceExhausted, "all 65534 stream slots");
  EXPECT_EQ(spy_->calls(Call::kDestroyStream), 1);
  ASSERT_OK(sync_->Retire(last));
  EXPECT_OK(sync_->HostWait(Must(sync_->NewStream("one more"))));
}

TEST_F(LifetimeTest, UnsetAndForeignHandlesAreRefused) {
  const auto other = SyncManager::Create(spy_, {.polling = Polling::kManual});
  for (const Stream& stream : {Stream(), Must(other->NewStream("other"))}) {
    for (const absl::Status& status :
         {sync_->Check(stream), sync_->Record(stream).status(), sync_->Wait(stream, Point()),
          sync_->Wait(a_, sync_->Mark(stream)), sync_->HostWait(stream), sync_->Retire(stream),
          sync_->ReleaseWhenOrdered(Fence(), stream, Count())}) {
      EXPECT_ERROR(status, kInvalidArgument, "another SyncManager");
    }
    EXPECT_FALSE(sync_->IsOrdered(sync_->Mark(a_), stream));
  }
  EXPECT_ERROR(sync_->Issue(HostTimeline()), kInvalidArgument, "unset");
  EXPECT_ERROR(sync_->Retire(Must(other->NewHostTimeline("other"))), kInvalidArgument, "another");
}

TEST_F(LifetimeTest, PointThatWasNeverIssuedIsRefusedAndItsReleaseLeaked) {
  const auto captured = std::make_shared<int>();
  const Stream eager = Foreign(Import::kEager);
  for (const Point point : {Point(a_.id(), Epoch{2}), Point(eager.id(), Epoch{1}),
                            Point(StreamId{0}, Epoch{1}), Point(StreamId{999}, Epoch{1})}) {
    EXPECT_EQ(sync_->StateOf(point), PointState::kNeverIssued);
    EXPECT_FALSE(sync_->IsOrdered(point, a_));
    const auto owners = captured.use_count();
    for (const absl::Status& status :
         {sync_->Wait(a_, point), sync_->Query(point).status(), sync_->HostWait(point),
          sync_->Complete(point), sync_->OnComplete(point, Note()),
          sync_->ReleaseWhenComplete(point, [captured] {}),
          sync_->ReleaseWhenComplete({sync_->Mark(b_), point}, [captured] {}),
          sync_->ReleaseWhenOrdered(point, a_, [captured] {})}) {
      EXPECT_ERROR(status, kInvalidArgument, "never issued");
    }
    EXPECT_EQ(captured.use_count(), owners + 3);
  }
  EXPECT_EQ(sync_->stats().releases_pending, 0);
}

TEST_F(LifetimeTest, ShutdownWaitsForWorkAndRunsItsReleases) {
  Gate gate = Hold(a_);
  const Point point = sync_->Mark(a_);
  ASSERT_OK(sync_->ReleaseWhenComplete(point, Count()));
  spy_->OnNext(Call::kQueryEvent, [&](auto forward) {
    absl::Status status = forward();
    gate.Open();
    return status;
  });
  ASSERT_OK(sync_->Shutdown(absl::InfiniteDuration()));
  EXPECT_EQ(ran_, 1);
  EXPECT_EQ(spy_->calls(Call::kDestroyStream), 3);
  EXPECT_ERROR(sync_->Check(a_), kFailedPrecondition, "retired");
  EXPECT_ERROR(sync_->NewStream("late"), kFailedPrecondition, "shut down");
  EXPECT_ERROR(sync_->NewHostTimeline("late"), kFailedPrecondition, "shut down");
  EXPECT_OK(sync_->Shutdown(absl::ZeroDuration()));

  // A blob may outlive the shutdown, and there is no thread left to free it.
  ASSERT_OK(sync_->ReleaseWhenComplete(sync_->Mark(a_), Count()));
  EXPECT_EQ(ran_, 2);
}

TEST_F(LifetimeTest, ShutdownFollowsALongChainOfReleases) {
  std::function<void()> link = [&] {
    if (++ran_ < 1000) {
      EXPECT_OK(sync_->ReleaseWhenComplete(Point(), std::ref(link)));
    }
  };
  link();
  EXPECT_OK(sync_->Shutdown(absl::InfiniteDuration()));
  EXPECT_EQ(ran_, 1000);
  sync_.reset();
}

TEST_F(LifetimeTest, CallbackThatQueuesItselfForEverCannotHoldUpTheEnd) {
  RestartWithInstantClock();
  std::function<void(const absl::Status&)> again;
  again = [&again, &sync = *sync_](const absl::Status& /*status*/) {
    EXPECT_OK(sync.OnComplete(Fence(), std::ref(again)));
  };
  again(absl::OkStatus());
  EXPECT_ERROR(sync_->Shutdown(absl::Microseconds(50)), kDeadlineExceeded, "keep queueing");
  sync_.reset();
}

TEST_F(LifetimeTest, ShutdownSaysWhatIsStuck) {
  RestartWithInstantClock();
  const Point point = Must(sync_->Issue(Must(sync_->NewHostTimeline("reads"))));
  ASSERT_OK(sync_->ReleaseWhenComplete(point, Count()));
  EXPECT_ERROR(sync_->Shutdown(absl::Seconds(1)), kDeadlineExceeded, "host timeline \"reads\"");
  sync_.reset();
  EXPECT_EQ(ran_, 0);
  EXPECT_TRUE(warnings_.empty());
}

TEST_F(LifetimeTest, DestructorLeaksWhatIsInFlightAndWarnsOnce) {
  Restart({.shutdown_timeout = absl::Seconds(1), .clock = &clock_});
  const Gate gate = Hold(a_);
  const auto captured = std::make_shared<int>();
  const Point point = sync_->Mark(a_);
  ASSERT_OK(sync_->ReleaseWhenComplete(point, [captured] {}));
  ASSERT_OK(sync_->ReleaseWhenOrdered(point, b_, [captured] {}));
  ASSERT_OK(sync_->ReleaseWhenComplete(sync_->Mark(b_), Count()));
  // What a cancelled callback queues is in flight as well.
  ASSERT_OK(sync_->OnComplete(point, [&, &sync = *sync_](const absl::Status& /*status*/) {
    EXPECT_OK(sync.ReleaseWhenComplete(point, [captured] {}));
    EXPECT_OK(sync.OnComplete(point, Note()));
  }));
  sync_.reset();

  EXPECT_EQ(clock_.Now(), absl::Seconds(1));
  EXPECT_EQ(ran_, 1);
  EXPECT_EQ(captured.use_count(), 4);
  ASSERT_EQ(warnings_.size(), 1);
  EXPECT_NE(warnings_[0].find("stream \"a\""), std::string::npos) << warnings_[0];
  ASSERT_EQ(statuses_.size(), 1);
  EXPECT_ERROR(statuses_[0], kCancelled, "destroyed");
}

}  // namespace
}  // namespace tidegate::test
