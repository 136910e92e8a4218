// Pool::Pause() and Resume().

#include <cstring>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "tests/memory/fixture.h"
#include "tidegate/device/check/checker.h"
#include "tidegate/device/sim/sim_backend.h"
#include "tidegate/memory/pointer_table.h"
#include "tidegate/memory/private_pool.h"
#include "tidegate/sync/graph_capture.h"

namespace tidegate::test {
namespace {

const PauseOptions kPauseNoWait = {.timeout = absl::ZeroDuration()};

TEST_P(MappingTest, APauseGivesAllMemoryBackAndAResumeRestoresTheContents) {
  // There are holes and free blocks between them, and one spans several chunks of the host's copy.
  std::vector<Allocation> kept;
  std::vector<Allocation> gaps;
  for (const Bytes size : {100_B, 70 * kGranule + 256_B, 3_KiB, kGranule}) {
    Put(kept.emplace_back(Allocate(size, a_)), static_cast<int>(gaps.size()) + 1, a_);
    gaps.push_back(Allocate(gaps.size() % 2 == 0 ? 512_B : 3 * kGranule, a_));
  }
  for (const Allocation& gap : gaps) Free(gap);
  Finish(a_);
  ASSERT_GT(Must(pool_.Trim()), 0_B);
  const MemoryStats before = pool_.stats();

  for (int round = 0; round < 2; ++round) {
    ASSERT_OK(pool_.Pause());
    EXPECT_TRUE(pool_.paused());
    EXPECT_EQ(budget_.used(), 0_B);
    EXPECT_EQ(pool_.stats().reserved, 0_B);
    EXPECT_EQ(pool_.stats().live, before.live);
    EXPECT_EQ(pool_.saved(), before.allocated);
    EXPECT_OK(pool_.CheckInvariants());

    ASSERT_OK(pool_.Resume());
    EXPECT_FALSE(pool_.paused());
    EXPECT_EQ(budget_.used(), before.reserved);
    EXPECT_EQ(pool_.saved(), 0_B);
    for (size_t i = 0; i < kept.size(); ++i) EXPECT_EQ(ValueOf(Peek(kept[i], b_)), i + 1);
  }
  for (const Allocation& allocation : kept) Free(allocation);
}

TEST_P(MappingTest, DroppedContentsAreNotCopied) {
  const Allocation cache = Allocate(2 * kGranule, a_);
  ASSERT_OK(pool_.Pause({.keep = false}));
  EXPECT_EQ(pool_.saved(), 0_B);
  EXPECT_EQ(budget_.used(), 0_B);
  ASSERT_OK(pool_.Resume());
  EXPECT_EQ(spy_->calls(Call::kCopy), 0);
  Put(cache, 5, a_);
  EXPECT_EQ(ValueOf(Peek(cache, a_)), 5);
  Free(cache);
}

TEST_P(MappingTest, PausingOrResumingTwiceChangesNothing) {
  ASSERT_OK(pool_.Resume());
  const Allocation weights = Allocate(kGranule, a_);
  Put(weights, 3, a_);
  ASSERT_OK(pool_.Pause());
  ASSERT_OK(pool_.Pause({.keep = false}));
  ASSERT_OK(pool_.Resume());
  ASSERT_OK(pool_.Resume());
  EXPECT_EQ(ValueOf(Peek(weights, a_)), 3);
  Free(weights);
}

TEST_P(MappingTest, APauseWaitsForEveryKindOfWork) {
  const auto expect_to_wait = [this](const char* what, const Fence& uses = {}) {
    SCOPED_TRACE(what);
    EXPECT_ERROR(pool_.Pause({.uses = uses, .timeout = absl::ZeroDuration()}), kDeadlineExceeded,
                 "cannot pause");
    EXPECT_FALSE(pool_.paused());
  };
  const Stream c = Must(sync_->NewStream("c"));
  const Allocation block = Allocate(kGranule, a_);
  const Blob blob = Filled(kGranule, 1, a_);
  {
    const Gate gate = Hold(a_);
    expect_to_wait("the allocation's stream");
  }
  Finish(a_);
  {
    const Gate gate = Hold(b_);
    expect_to_wait("the caller's points", sync_->Mark(b_));
    ASSERT_OK(pool_.RecordStream(block, b_));
    expect_to_wait("another user");
    Free(block);
    expect_to_wait("a freed block");
  }
  Finish(b_);
  {
    const Gate gate = Hold(c);
    ASSERT_OK(Fill(blob, std::byte{2}, c));
    expect_to_wait("a view on another stream");
  }
  ASSERT_OK(pool_.Pause());
  ASSERT_OK(pool_.Resume());
  EXPECT_EQ(ValueOf(Download(blob, a_)), 2);
}

TEST_P(MappingTest, APauseDoesNotWaitForAStreamThatNeverUsedThePool) {
  const Allocation block = Allocate(kGranule, a_);
  const Gate gate = Hold(b_);
  EXPECT_OK(pool_.Pause({.keep = false}));
  Free(block);
}

TEST_P(MappingTest, APausedPoolRefusesAllocationsAndViews) {
  PointerTable table(pool_);
  PrivatePool apart(pool_, a_.handle());
  const Blob blob = Filled(256_B, 1, a_, "weights");
  const Allocation temporary = Must(apart.Allocate(256_B));
  ASSERT_OK(apart.Free(temporary));
  const Allocation kept = Allocate(256_B, a_);
  ASSERT_OK(pool_.Pause());
  EXPECT_ERROR(pool_.Use(kept, b_), kFailedPrecondition, "paused");
  // A free block would do for each of these.
  EXPECT_ERROR(pool_.Allocate(256_B, a_), kFailedPrecondition, "paused");
  EXPECT_ERROR(pool_.AllocateSync(256_B), kFailedPrecondition, "paused");
  EXPECT_ERROR(apart.Allocate(256_B), kFailedPrecondition, "paused");
  EXPECT_ERROR(apart.AllocateAt(temporary.data(), 256_B), kFailedPrecondition, "paused");
  EXPECT_EQ(table.TryAllocate(256_B, &a_), nullptr);
  EXPECT_ERROR(blob.Read(a_), kFailedPrecondition, "\"weights\": its pool is paused");
  ASSERT_OK(pool_.Resume());
  Free(Allocate(256_B, a_));
  Free(kept);
}

TEST_P(MappingTest, WhatIsFreedDuringAPauseIsDroppedAndNotMappedAgain) {
  const Allocation large = Allocate(64 * kGranule, a_);
  const Allocation small = Allocate(kGranule, a_);
  Put(small, 7, a_);
  ASSERT_OK(pool_.Pause());
  Free(large);
  EXPECT_EQ(Must(pool_.Trim()), 0_B);
  EXPECT_EQ(pool_.saved(), kGranule);
  Limit(kGranule);
  ASSERT_OK(pool_.Resume());
  EXPECT_EQ(ValueOf(Peek(small, a_)), 7);
  Free(small);
}

TEST_P(MappingTest, PoolsTakeTurnsInOneBudget) {
  Limit(4 * kGranule);
  Pool other = Must(Pool::Create(sync_, budget_));
  const Allocation weights = Allocate(3 * kGranule, a_, {.label = "weights"});
  Put(weights, 9, a_);
  ASSERT_OK(pool_.Pause());
  const Allocation training = Must(other.Allocate(4 * kGranule, b_, {.label = "training"}));

  const absl::Status refused = pool_.Resume();
  EXPECT_ERROR(refused, kResourceExhausted, "cannot resume 192 KiB");
  EXPECT_ERROR(refused, kResourceExhausted, "256 KiB live");
  EXPECT_TRUE(pool_.paused());

  // The other pool's free memory is taken from it, once its work is complete.
  const Point work = StartHostWork();
  ASSERT_OK(other.Free(training, work));
  EXPECT_ERROR(pool_.Resume(absl::ZeroDuration()), kResourceExhausted, "without waiting");
  clock_.OnNextPause([&] { EXPECT_OK(sync_->Complete(work)); });
  ASSERT_OK(pool_.Resume());
  EXPECT_EQ(ValueOf(Peek(weights, a_)), 9);
  Free(weights);
  Finish(b_);
}

TEST_P(MappingTest, AResumeEvictsOnlyIfThatCanHelp) {
  const Allocation weights = Allocate(3 * kGranule, a_);
  ASSERT_OK(pool_.Pause());
  Pool other = Must(Pool::Create(sync_, budget_));
  std::optional cached = Must(other.AllocateSync(2 * kGranule));
  const Budget::EvictorId evictor = budget_.AddEvictor([&](Bytes) {
    EXPECT_ERROR(pool_.Resume(), kFailedPrecondition, "evictor");
    EXPECT_ERROR(other.Pause(), kFailedPrecondition, "evictor");
    EXPECT_OK(pool_.Trim());
    EXPECT_OK(other.Free(*std::exchange(cached, std::nullopt)));
    return 2 * kGranule;
  });
  Limit(2 * kGranule);
  EXPECT_ERROR(pool_.Resume(), kResourceExhausted, "the budget is 128 KiB");
  EXPECT_TRUE(cached);
  Limit(3 * kGranule);
  EXPECT_OK(pool_.Resume());
  EXPECT_FALSE(cached);
  budget_.RemoveEvictor(evictor);
  Free(weights);
}

TEST_P(MappingTest, TimeoutsHoldWhileAnotherThreadResumes) {
  Limit(kGranule);
  const Allocation weights = Allocate(kGranule, a_);
  Put(weights, 6, a_);
  ASSERT_OK(pool_.Pause());
  Pool other = Must(Pool::Create(sync_, budget_));
  const Allocation cached = Must(other.AllocateSync(kGranule));
  const Budget::EvictorId evictor = budget_.AddEvictor([&](Bytes) {
    std::thread([&] {
      EXPECT_ERROR(pool_.Pause(kPauseNoWait), kDeadlineExceeded, "another thread");
      EXPECT_ERROR(pool_.Resume(absl::Milliseconds(1)), kDeadlineExceeded, "another thread");
    }).join();
    EXPECT_OK(other.Free(cached));
    return kGranule;
  });
  EXPECT_OK(pool_.Resume());
  budget_.RemoveEvictor(evictor);
  EXPECT_EQ(ValueOf(Peek(weights, a_)), 6);
  Free(weights);
}

TEST_P(MappingTest, APauseWaitsForOneThatIsUnderWay) {
  const Allocation weights = Allocate(kGranule, a_);
  const Point work = StartHostWork();
  std::thread first([&] { EXPECT_OK(pool_.Pause({.uses = work})); });
  while (!pool_.paused()) std::this_thread::yield();
  std::thread second([&] {
    EXPECT_OK(pool_.Pause({.timeout = absl::InfiniteDuration()}));
    EXPECT_EQ(budget_.used(), 0_B);
  });
  EXPECT_ERROR(pool_.Pause({.timeout = absl::Milliseconds(1)}), kDeadlineExceeded,
               "another thread");
  EXPECT_OK(sync_->Complete(work));
  first.join();
  second.join();
  Free(weights);
}

TEST_P(MappingTest, ARequestWaitsForAPauseThatIsUnderWay) {
  Limit(kGranule);
  const Allocation weights = Allocate(kGranule, a_);
  Pool other = Must(Pool::Create(sync_, budget_));
  const Point work = StartHostWork();
  std::thread pauser([&] { EXPECT_OK(pool_.Pause({.uses = work})); });
  while (!pool_.paused()) std::this_thread::yield();
  clock_.OnNextPause([&] { EXPECT_OK(sync_->Complete(work)); });
  EXPECT_OK(other.Free(Must(other.AllocateSync(kGranule))));
  pauser.join();
  Free(weights);
}

TEST_P(MappingTest, AResumeOnAFullDeviceLosesNothing) {
  const Allocation weights = Allocate(kDeviceMemory / 2, a_);
  Put(weights, 4, a_);
  ASSERT_OK(pool_.Pause());
  // Another program takes the room, outside the budget.
  const Bytes taken = kDeviceMemory - kDeviceMemory / 4;
  std::byte* const foreign = Must(spy_->Allocate(0, taken));
  EXPECT_ERROR(pool_.Resume(), kResourceExhausted, "has no room");
  EXPECT_EQ(budget_.used(), 0_B);
  ASSERT_OK(spy_->Free(0, foreign, taken));
  ASSERT_OK(pool_.Resume());
  EXPECT_EQ(ValueOf(Peek(weights, a_)), 4);
  Free(weights);
}

TEST_P(MappingTest, AFailedDriverCallLosesNothing) {
  // Two runs of memory, with a hole between them.
  const Allocation first = Allocate(kGranule, a_);
  const Allocation gap = Allocate(kGranule, a_);
  const Allocation second = Allocate(kGranule, a_);
  Put(first, 1, a_);
  Put(second, 2, a_);
  Free(gap);
  Finish(a_);
  ASSERT_EQ(Must(pool_.Trim()), kGranule);
  const auto fail_second = [this](Call call) {
    spy_->OnNext(call, [this, call](absl::FunctionRef<absl::Status()> forward) {
      spy_->FailNext(call, absl::InternalError("injected"));
      return forward();
    });
  };

  fail_second(Call::kCopy);
  EXPECT_ERROR(pool_.Pause(), kInternal, "injected");
  EXPECT_FALSE(pool_.paused());
  EXPECT_EQ(pool_.saved(), 0_B);

  fail_second(Call::kUnmap);
  EXPECT_ERROR(pool_.Pause(), kInternal, "still has some of its memory");
  EXPECT_TRUE(pool_.paused());
  EXPECT_EQ(budget_.used(), kGranule);
  EXPECT_OK(pool_.CheckInvariants());

  for (const Call call : {Call::kMap, Call::kCopy}) {
    fail_second(call);
    EXPECT_ERROR(pool_.Resume(), kInternal, "injected");
    EXPECT_TRUE(pool_.paused());
    EXPECT_EQ(budget_.used(), 0_B);
  }
  ASSERT_OK(pool_.Resume());
  EXPECT_EQ(ValueOf(Peek(first, a_)), 1);
  EXPECT_EQ(ValueOf(Peek(second, a_)), 2);
  Free(first);
  Free(second);
}

TEST_P(MappingTest, MemoryThatAGraphHoldsIsKeptThoughItWasFreed) {
  const Allocation input = Allocate(kGranule, a_);
  Put(input, 6, a_);
  GraphCapture capture = Must(GraphCapture::Begin(sync_, {&a_, 1}));
  ASSERT_OK(pool_.Use(input, a_));
  Free(input);
  EXPECT_ERROR(pool_.Pause(), kFailedPrecondition, "being captured");
  ASSERT_OK(capture.End());

  PrivatePool apart(pool_, a_.handle());
  const Allocation workspace = Must(apart.Allocate(kGranule));
  Put(workspace, 8, a_);
  ASSERT_OK(apart.Free(workspace));
  Finish(a_);

  ASSERT_OK(capture.Use(b_));
  {
    const Gate launch = Hold(b_);
    EXPECT_ERROR(pool_.Pause(kPauseNoWait), kDeadlineExceeded, "\"b\"");
  }
  ASSERT_OK(pool_.Pause());
  EXPECT_EQ(budget_.used(), 0_B);
  ASSERT_OK(pool_.Resume());
  EXPECT_EQ(ValueOf(Peek(input, b_)), 6);
  EXPECT_EQ(ValueOf(Peek(workspace, b_)), 8);

  // Once the graphs are gone, their memory is not mapped again.
  ASSERT_OK(pool_.Pause());
  capture = {};
  apart.Release();
  Limit(0_B);
  ASSERT_OK(pool_.Resume());
}

TEST_P(MappingTest, APausedPoolCanBeDestroyed) {
  std::optional other = Must(Pool::Create(sync_, budget_));
  const Allocation weights = Must(other->Allocate(kGranule, a_));
  ASSERT_OK(other->Pause());
  ASSERT_OK(other->Free(weights));
  other.reset();
  EXPECT_EQ(spy_->calls(Call::kUnmap), 1);
  EXPECT_EQ(spy_->calls(Call::kUnreserve), 1);
}

TEST_P(MemoryTest, OnlyADeviceThatMapsCanPause) {
  if (GetParam().can_map) {
    EXPECT_OK(pool_.Pause());
  } else {
    EXPECT_ERROR(pool_.Pause(), kUnimplemented, "cannot map");
  }
  EXPECT_EQ(pool_.paused(), GetParam().can_map);
  EXPECT_OK(pool_.Resume());
  Free(Allocate(1_B, a_));
}

TEST(PauseTest, TheCheckerFollowsBlocksThroughAPause) {
  std::vector<std::string> races;
  const auto backend =
      Checker::Create(Must(SimBackend::Open({})),
                      {.on_race = [&](const Race& race) { races.push_back(race.message); }});
  const auto sync = SyncManager::Create(backend, {.polling = Polling::kManual});
  Pool pool = Must(Pool::Create(sync, Budget()));
  const Stream a = Must(sync->NewStream("a"));
  const Stream b = Must(sync->NewStream("b"));
  // The padding of the live block was last part of a block that was freed.
  ASSERT_OK(pool.Free(Must(pool.Allocate(1_KiB, a))));
  const Allocation live = Must(pool.Allocate(100_B, a, {.label = "weights"}));
  const Allocation freed = Must(pool.Allocate(100_B, a));
  ASSERT_OK(pool.Free(freed));
  ASSERT_OK(pool.Pause());
  ASSERT_EQ(races, std::vector<std::string>());

  DeclareRead(*backend, std::nullopt, live.data(), live.size());
  EXPECT_EQ(races.size(), 1);
  ASSERT_OK(pool.Resume());
  DeclareWrite(*backend, a.handle(), live.data(), live.size());
  EXPECT_EQ(races.size(), 1);
  DeclareRead(*backend, a.handle(), freed.data(), freed.size());
  EXPECT_EQ(races.size(), 2);
  DeclareRead(*backend, b.handle(), live.data(), live.size());
  ASSERT_EQ(races.size(), 3);
  EXPECT_NE(races.back().find("weights"), std::string::npos) << races.back();
  EXPECT_OK(pool.Free(live, sync->Mark(b)));
}

}  // namespace
}  // namespace tidegate::test
