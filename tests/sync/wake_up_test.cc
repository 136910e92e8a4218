// How the default poller is woken, and that a wrong wake-up costs only time.

#include <atomic>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "tests/sync/fixture.h"
#include "tidegate/device/host/host_backend.h"
#include "tidegate/sync/internal/forecast.h"
#include "tidegate/sync/internal/pacer.h"
#include "tidegate/sync/internal/poller.h"

namespace tidegate::test {
namespace {

using absl::Microseconds;
using absl::Milliseconds;
using internal::Forecast;
using internal::Pacer;

// Keeps every wake-up until the test sends it.
class HeldWakeUps final : public ForwardingBackend {
 public:
  HeldWakeUps() : ForwardingBackend(Must(OpenHostBackend())) {}

  bool WakeOnCompletion(EventHandle event, absl::AnyInvocable<void() &&> wake) override {
    if (refuse) return false;
    const std::scoped_lock lock(mu_);
    held_.emplace_back(event, std::move(wake));
    return true;
  }

  size_t asked() {
    const std::scoped_lock lock(mu_);
    return held_.size();
  }
  void Send(size_t index) {
    const std::scoped_lock lock(mu_);
    std::move(held_.at(index).second)();
  }
  bool IsComplete(size_t index) {
    const std::scoped_lock lock(mu_);
    return Must(QueryEvent(held_.at(index).first));
  }

  std::atomic<bool> refuse = false;

 private:
  std::mutex mu_;
  std::vector<std::pair<EventHandle, absl::AnyInvocable<void() &&>>> held_;
};

class WakeUpTest : public testing::Test {
 protected:
  void Release() {
    ASSERT_OK(sync_->ReleaseWhenComplete(sync_->Mark(stream_), [this] { ++ran_; }));
  }
  void AwaitRounds(uint64_t count) {
    const uint64_t target = sync_->stats().poll_rounds + count;
    Await([&] { return sync_->stats().poll_rounds >= target; });
  }

  std::atomic<int> ran_ = 0;
  const std::shared_ptr<HeldWakeUps> backend_ = std::make_shared<HeldWakeUps>();
  std::shared_ptr<SyncManager> sync_ = SyncManager::Create(backend_);
  const Stream stream_ = Must(sync_->NewStream("work"));
};

TEST_F(WakeUpTest, ALostOneOnlyDelaysTheReleaseAndMayTurnUpAfterTheManagerIsGone) {
  Gate gate(*backend_, stream_.handle());
  Release();
  Await([&] { return backend_->asked() == 1; });
  gate.Open();
  Await([&] { return ran_ == 1; });
  sync_.reset();
  backend_->Send(0);
  EXPECT_EQ(ran_, 1);
}

TEST_F(WakeUpTest, AnEarlyOneReleasesNothingAndIsNotAskedForAgain) {
  Gate gate(*backend_, stream_.handle());
  Release();
  Await([&] { return backend_->asked() == 1; });
  backend_->Send(0);
  AwaitRounds(5);
  EXPECT_EQ(ran_, 0);
  EXPECT_EQ(backend_->asked(), 1);
  gate.Open();
  Await([&] { return ran_ == 1; });
}

TEST_F(WakeUpTest, ALateOneForWorkThatWasFoundByPollingReleasesNothingTwiceOrEarly) {
  Gate first(*backend_, stream_.handle());
  Release();
  Await([&] { return backend_->asked() == 1; });
  Gate second(*backend_, stream_.handle());
  Release();
  first.Open();
  Await([&] { return backend_->asked() == 2 && ran_ == 1; });
  backend_->Send(0);
  AwaitRounds(2);
  EXPECT_EQ(ran_, 1);
  second.Open();
  Await([&] { return ran_ == 2; });
}

TEST_F(WakeUpTest, WithoutAnyThePollerStillFindsCompletion) {
  backend_->refuse = true;
  for (int count = 1; count <= 10; ++count) {
    Gate gate(*backend_, stream_.handle());
    Release();
    AwaitRounds(2);
    EXPECT_EQ(ran_, count - 1);
    gate.Open();
    Await([&] { return ran_ == count; });
  }
}

// The backstop would hide a missing wake-up from the tests above, so these drive the parts by hand.
class PacerTest : public testing::Test {
 protected:
  using Kind = internal::Tenant::Kind;

  internal::Timeline& Open(Kind kind) {
    internal::Timeline& timeline = *Must(table_.AcquireSlot());
    timeline.Open({.kind = kind, .handle = handle_});
    return timeline;
  }
  Point Record() { return Must(stream_.Record(stream_.generation())); }
  void AddWaiter(Point point) {
    poller_.Add(*table_.Find(point.stream()), point.epoch(), internal::Release([] {}));
  }
  absl::Duration Plan(internal::Timeline& timeline, absl::Duration now = {}) {
    pacer_.NoteRound(now);
    return pacer_.Plan(std::vector{&timeline}, now);
  }

  HeldWakeUps backend_;
  const StreamHandle handle_ = Must(backend_.CreateStream(0, "work"));
  internal::TimelineTable table_{backend_};
  internal::Alarm& alarm_ = *table_.alarm();
  internal::Timeline& stream_ = Open(Kind::kOwn);
  internal::Poller poller_{table_, Polling::kManual};
  Pacer pacer_{table_};
};

TEST_F(PacerTest, AsksOnceForTheOldestWaitersEventAndSleepsUntilItComes) {
  Record();
  Gate first(backend_, handle_);
  const Point older = Record();
  const Gate second(backend_, handle_);
  AddWaiter(Record());
  AddWaiter(older);
  EXPECT_EQ(Plan(stream_), Pacer::kBackstop);
  EXPECT_EQ(Plan(stream_), Pacer::kBackstop);
  ASSERT_EQ(backend_.asked(), 1);
  EXPECT_FALSE(backend_.IsComplete(0));
  first.Open();
  Await([&] { return backend_.IsComplete(0); });

  alarm_.Reset();
  backend_.Send(0);
  alarm_.Doze(absl::InfiniteDuration());
  // No round has found the event complete, so the wake-up counts as early.
  EXPECT_EQ(Plan(stream_), internal::kBatchingPause);
}

TEST_F(PacerTest, KeepsPollingWhileAWaiterHasNoEvent) {
  const Gate gate(backend_, handle_);
  AddWaiter(Record());
  AddWaiter(stream_.newest());
  EXPECT_EQ(Plan(stream_), internal::kBatchingPause);
  EXPECT_EQ(Plan(stream_, absl::Seconds(1)), internal::kLongestPause);
  poller_.Round();
  EXPECT_EQ(Plan(stream_, absl::Seconds(1)), Pacer::kBackstop);
}

TEST_F(PacerTest, LearnsHowLongAStreamTakesIfTheBackendRefuses) {
  backend_.refuse = true;
  AddWaiter(Record());
  EXPECT_EQ(Plan(stream_), internal::kBatchingPause);
  Plan(stream_, Microseconds(990));
  ASSERT_TRUE(poller_.Round());
  AddWaiter(Record());
  EXPECT_EQ(Plan(stream_, Microseconds(1010)), Microseconds(900));
}

TEST_F(PacerTest, PollsBesideAWakeUpOnlyAfterLongWaits) {
  absl::Duration now;
  for (const absl::Duration work : {Milliseconds(1), Milliseconds(100)}) {
    AddWaiter(Record());
    EXPECT_EQ(Plan(stream_, now), Pacer::kBackstop);
    Plan(stream_, now += work);
    ASSERT_TRUE(poller_.Round());
  }
  AddWaiter(Record());
  EXPECT_LE(Plan(stream_, now), internal::kLongestPause);
}

TEST_F(PacerTest, NewWaitersFinishedHostWorkAndFailuresNudgeThePoller) {
  internal::Timeline& host = Open(Kind::kHost);
  const Point unawaited = Must(host.Issue(host.generation()));
  const Point awaited = Must(host.Issue(host.generation()));
  AddWaiter(awaited);
  EXPECT_TRUE(alarm_.Reset());
  AddWaiter(awaited);
  EXPECT_FALSE(alarm_.Reset()) << "the poller has yet to look at the first";
  host.waiters().MarkSeen();
  AddWaiter(awaited);
  EXPECT_TRUE(alarm_.Reset());

  EXPECT_EQ(Plan(host), Pacer::kBackstop);
  ASSERT_OK(host.Finish(unawaited.epoch()));
  EXPECT_FALSE(alarm_.Reset());
  ASSERT_OK(host.Finish(awaited.epoch()));
  EXPECT_TRUE(alarm_.Reset());
  host.Fail(absl::DataLossError("the disk is gone"));
  EXPECT_TRUE(alarm_.Reset());
}

struct Outcome {
  int polls = 0;
  absl::Duration late;
};

// Polls as the forecast says until `work` has passed, and then tells it what the poller would.
Outcome Simulate(Forecast& forecast, absl::Duration work) {
  Outcome outcome;
  absl::Duration before;
  absl::Duration now;
  for (; now < work; ++outcome.polls) before = std::exchange(now, now + forecast.PauseAfter(now));
  forecast.Add((before + now) / 2);
  outcome.late = now - work;
  return outcome;
}

TEST(ForecastTest, SteadyWorkIsFoundPromptlyInFewPollsWhateverCameBefore) {
  Forecast forecast;
  for (const absl::Duration work : {Milliseconds(1), Milliseconds(100), Microseconds(300)}) {
    for (int i = 0; i < 40; ++i) EXPECT_LE(Simulate(forecast, work).late, internal::kLongestPause);
    const Outcome outcome = Simulate(forecast, work);
    EXPECT_LE(outcome.late, Microseconds(25)) << work;
    EXPECT_LE(outcome.polls, 16 + (work / internal::kLongestPause)) << work;
  }
}

}  // namespace
}  // namespace tidegate::test
