#include <latch>
#include <thread>
#include <utility>

#include "tidegate/tests/memory/fixture.h"

namespace tidegate::test {
namespace {

TEST_P(MemoryTest, HopelessRequestFailsAtOnceAndSaysWhoHoldsTheBudget) {
  Limit(4 * kGranule);
  const Blob cache = Filled(kGranule, 0, a_, "cache");
  const Blob weights = Filled(2 * kGranule, 0, a_, "weights");
  const Point work = LeavePending(kGranule);
  EXPECT_ERROR(pool_.Allocate(2 * kGranule, a_, {.label = "logits"}), kResourceExhausted,
               "cannot allocate 128 KiB for \"logits\"");
  EXPECT_ERROR(pool_.Allocate(2 * kGranule, a_), kResourceExhausted,
               "the budget is 256 KiB, with 192 KiB live, 64 KiB pending and 0 B free. "
               "The largest holders: \"weights\" 128 KiB, \"cache\" 64 KiB.");
  EXPECT_OK(sync_->Complete(work));
}

TEST_P(MemoryTest, BudgetBelowAGranuleSaysSo) {
  Limit(kGranule / 2);
  EXPECT_ERROR(pool_.Allocate(1_KiB, a_), kResourceExhausted, "64 KiB at a time");
}

TEST_P(MemoryTest, RequestWaitsForPendingFreesUntilItsDeadline) {
  Limit(kGranule);
  const Point work = LeavePending(kGranule);
  EXPECT_ERROR(pool_.Allocate(kGranule, a_, kNoWait), kResourceExhausted, "without waiting");
  clock_.OnNextPause([&] { clock_.Advance(absl::Seconds(5)); });
  EXPECT_ERROR(pool_.Allocate(kGranule, a_, {.timeout = absl::Seconds(5)}), kDeadlineExceeded,
               "after waiting 5s");
  clock_.OnNextPause([&] { EXPECT_OK(sync_->Complete(work)); });
  Free(Allocate(kGranule, a_));
  EXPECT_TRUE(sync_->IsComplete(work));
}

TEST_P(MemoryTest, SmallRequestDoesNotOvertakeAWaiter) {
  Limit(3 * kGranule);
  const Point work = LeavePending(2 * kGranule);
  Free(Allocate(kGranule, a_));
  std::latch queued(1);
  std::jthread second;
  clock_.OnNextPause([&] {
    clock_.OnNextPause([&] { queued.count_down(); });
    second = std::jthread(
        [&] { EXPECT_ERROR(pool_.Allocate(kGranule, a_), kResourceExhausted, "\"first\""); });
    queued.wait();
    EXPECT_OK(sync_->Complete(work));
  });
  const Allocation first = Allocate(3 * kGranule, a_, {.label = "first"});
  second.join();
  Free(first);
}

TEST_P(MemoryTest, RaisingTheLimitLetsAWaiterThrough) {
  Limit(kGranule);
  const Point work = LeavePending(kGranule);
  clock_.OnNextPause([&] { Limit(2 * kGranule); });
  Free(Allocate(kGranule, a_));
  EXPECT_EQ(budget_.used(), 2 * kGranule);
  EXPECT_OK(sync_->Complete(work));
}

TEST_P(MemoryTest, LoweringTheLimitWaitsAndEvictsOrLeavesTheOldOne) {
  Limit(4 * kGranule);
  Blob kept = Filled(kGranule, 0, a_, "kept");
  const Point work = LeavePending(2 * kGranule);
  clock_.OnNextPause([&] { clock_.Advance(absl::Seconds(1)); });
  EXPECT_ERROR(budget_.SetLimit(kGranule, absl::Seconds(1)), kDeadlineExceeded, "cannot lower");
  EXPECT_ERROR(budget_.SetLimit(0_B), kResourceExhausted, "\"kept\"");
  EXPECT_EQ(budget_.limit(), 4 * kGranule);

  clock_.OnNextPause([&] { EXPECT_OK(sync_->Complete(work)); });
  Limit(kGranule);
  EXPECT_EQ(budget_.used(), kGranule);

  budget_.AddEvictor([&](Bytes) { return std::exchange(kept, {}).size(); });
  Limit(0_B);
  EXPECT_EQ(budget_.used(), 0_B);
}

TEST_P(MemoryTest, EvictorsAreAskedInOrderAndOnlyForWhatIsMissing) {
  Limit(3 * kGranule);
  std::vector<Blob> blobs(3);
  std::vector<std::pair<size_t, Bytes>> asked;
  budget_.RemoveEvictor(budget_.AddEvictor([](Bytes) {
    ADD_FAILURE() << "a removed evictor ran";
    return 0_B;
  }));
  for (size_t i = 0; i < blobs.size(); ++i) {
    blobs[i] = Filled(kGranule, 0, a_);
    budget_.AddEvictor([&, i](Bytes wanted) {
      asked.emplace_back(i, wanted);
      return std::exchange(blobs[i], {}).size();
    });
  }
  Free(Allocate(2 * kGranule, b_));
  EXPECT_EQ(asked, (decltype(asked){{0, 2 * kGranule}, {1, kGranule}}));
}

TEST_P(MemoryTest, NothingIsEvictedWhileWaitingWillDo) {
  Limit(kGranule);
  const Point work = LeavePending(kGranule);
  int asked = 0;
  budget_.AddEvictor([&](Bytes) {
    ++asked;
    return 0_B;
  });
  clock_.OnNextPause([&] { EXPECT_OK(sync_->Complete(work)); });
  Free(Allocate(kGranule, a_));
  EXPECT_EQ(asked, 0);
}

TEST_P(MemoryTest, EvictorThatFreesNothingCannotLoopForEver) {
  Limit(kGranule);
  const Blob kept = Filled(kGranule, 0, a_);
  budget_.AddEvictor([](Bytes wanted) { return wanted; });
  EXPECT_ERROR(pool_.Allocate(kGranule, a_), kResourceExhausted, "64 KiB live");
}

TEST_P(MemoryTest, EvictorIsRefusedWhatWouldBlockItAndMayRemoveItself) {
  Limit(2 * kGranule);
  const Blob kept = Filled(kGranule, 0, a_);
  const Point work = LeavePending(kGranule);
  const Blob wanted(pool_, a_, 2 * kGranule, "wanted");
  int asked = 0;
  Budget::EvictorId id{};
  id = budget_.AddEvictor([&](Bytes) {
    ++asked;
    EXPECT_ERROR(pool_.Allocate(kGranule, a_), kFailedPrecondition, "evictor");
    EXPECT_ERROR(wanted.Read(), kFailedPrecondition, "\"wanted\" is being allocated");
    budget_.RemoveEvictor(id);
    return 1_B;
  });
  EXPECT_ERROR(wanted.Write(), kResourceExhausted, "\"wanted\"");
  EXPECT_EQ(asked, 1);
  EXPECT_OK(sync_->Complete(work));
}

TEST_P(MemoryTest, PoolAndArenaCanShareABudget) {
  Limit(kGranule);
  const PinnedArena arena(sync_, budget_);
  Gate gate = Hold(a_);
  Free(Allocate(kGranule, a_));
  clock_.OnNextPause([&] { gate.Open(); });
  EXPECT_OK(HostBuffer::Allocate(arena, kGranule));
  EXPECT_EQ(pool_.stats().reserved, 0_B);
  Free(Allocate(kGranule, a_));
  EXPECT_EQ(budget_.peak(), kGranule);
}

TEST_P(MemoryTest, RequestWaitsForTheMemoryOfADroppedPool) {
  Limit(kGranule);
  Gate gate = Hold(b_);
  ASSERT_OK(Blob(Must(Pool::Create(sync_, budget_)), b_, kGranule).Write());
  EXPECT_ERROR(pool_.Allocate(kGranule, a_, kNoWait), kResourceExhausted, "64 KiB pending");
  clock_.OnNextPause([&] { gate.Open(); });
  const absl::StatusOr<Allocation> allocation = pool_.Allocate(kGranule, a_);
  ASSERT_OK(allocation);
  Free(*allocation);
}

}  // namespace
}  // namespace tidegate::test
