// The scheduler's decisions, with no runtime.

#include <array>
#include <numeric>
#include <set>
#include <thread>
#include <vector>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tidegate/offload/internal/plan/shares.h"
#include "tidegate/offload/internal/scheduler/activity.h"
#include "tidegate/offload/internal/scheduler/eviction_queue.h"
#include "tidegate/offload/internal/scheduler/lease_queue.h"
#include "tidegate/offload/internal/scheduler/order_learner.h"
#include "tidegate/offload/internal/scheduler/prefetcher.h"

namespace tidegate::test {
namespace {

using internal::AccessOrder;
using internal::Activity;
using internal::Demand;
using internal::DivideBudget;
using internal::EvictionQueue;
using internal::Fetched;
using internal::LeaseQueue;
using internal::OrderLearner;
using internal::PassOrder;
using internal::Prefetcher;
using internal::Share;
using ::testing::ElementsAre;
using ::testing::IsEmpty;
using Rank = EvictionQueue::Rank;

PassOrder Units(const std::vector<uint32_t>& ids) {
  PassOrder pass;
  for (const uint32_t id : ids) pass.emplace_back(UnitId{id});
  return pass;
}

class EvictionQueueTest : public testing::Test {
 protected:
  std::vector<ptrdiff_t> Drain(Rank highest, const EvictionQueue::Owner* owner = nullptr) {
    std::vector<ptrdiff_t> victims;
    while (EvictionQueue::Entry* victim = queue_.Next(highest, owner)) {
      victims.push_back(victim - entries_.data());
      EvictionQueue::Remove(*victim);
    }
    return victims;
  }

  EvictionQueue queue_;
  std::array<EvictionQueue::Owner, 2> owners_ = {EvictionQueue::Owner(queue_),
                                                 EvictionQueue::Owner(queue_)};
  std::array<EvictionQueue::Entry, 6> entries_;
};

TEST_F(EvictionQueueTest, AllModelsShareOneOrder) {
  const std::array ranks = {Rank::kResident, Rank::kPrefetched, Rank::kIdle};
  for (size_t i = 0; i < 6; ++i) queue_.Push(owners_[i % 2], entries_[i], ranks[i / 2]);
  EXPECT_THAT(Drain(Rank::kIdle), ElementsAre(4, 5));
  EXPECT_THAT(Drain(Rank::kResident), ElementsAre(3, 2, 1, 0));
}

TEST_F(EvictionQueueTest, AModelCanTakeOnlyItsOwnAndAnEntryCanJumpTheQueue) {
  for (size_t i = 0; i < 6; ++i) queue_.Push(owners_[i % 2], entries_[i], Rank::kIdle);
  queue_.Push(owners_[1], entries_[1], Rank::kIdle);
  queue_.PushUrgent(owners_[0], entries_[4], Rank::kIdle);
  EXPECT_EQ(queue_.Next(Rank::kIdle), &entries_[4]);
  EXPECT_THAT(Drain(Rank::kIdle, &owners_[1]), ElementsAre(3, 5, 1));
  EXPECT_THAT(Drain(Rank::kIdle), ElementsAre(4, 0, 2));
}

// Has room for a number of protected units, and logs what is fetched.
class PrefetcherTest : public testing::Test, public Prefetcher::Target {
 public:
  void Protect(UnitId unit, internal::Priority /*why*/) override { protected_.insert(unit); }
  void Unprotect(UnitId unit, internal::Priority /*why*/) override {
    protected_.erase(protected_.find(unit));
  }
  Fetched Prefetch(UnitId unit) override {
    if (protected_.size() > room_) return Fetched::kNo;
    fetched_.push_back(static_cast<int>(unit));
    return result_;
  }

 protected:
  // What is fetched after a lease on the unit.
  std::vector<int> Lease(uint32_t unit) {
    prefetcher_.Visit(UnitId{unit});
    prefetcher_.RunAhead();
    return std::exchange(fetched_, {});
  }

  size_t room_ = 2;
  Fetched result_ = Fetched::kForNow;
  std::multiset<UnitId> protected_;
  std::vector<int> fetched_;
  Prefetcher prefetcher_{*this};
};

TEST_F(PrefetcherTest, FetchesEachStepOnceAsFarAsThereIsRoomAndIntoTheNextPass) {
  prefetcher_.SetOrder(AccessOrder({Units({0, 1, 2, 3})}), true);
  EXPECT_THAT(Lease(0), ElementsAre(1, 2));
  EXPECT_THAT(Lease(1), ElementsAre(3));
  EXPECT_THAT(Lease(1), IsEmpty());
  EXPECT_THAT(Lease(9), IsEmpty());
  EXPECT_THAT(Lease(2), ElementsAre(0));
  prefetcher_.Clear();
  EXPECT_THAT(protected_, IsEmpty());
}

TEST_F(PrefetcherTest, AWrongGuessClosesTheWindowAndRightOnesReopenIt) {
  room_ = 100;
  prefetcher_.SetOrder(AccessOrder({Units({0, 1, 2, 3, 4, 5, 6, 7, 8, 9})}), false);
  EXPECT_THAT(Lease(2), IsEmpty());
  EXPECT_THAT(Lease(3), ElementsAre(4));
  EXPECT_THAT(Lease(4), ElementsAre(5, 6));
  EXPECT_THAT(Lease(5), ElementsAre(7, 8, 9));
}

TEST_F(PrefetcherTest, RestsWhileEverythingIsResident) {
  room_ = 100;
  result_ = Fetched::kForGood;
  prefetcher_.SetOrder(AccessOrder({Units({0, 1, 2})}), true);
  EXPECT_THAT(Lease(0), ElementsAre(1, 2, 0));
  for (const uint32_t unit : {1, 2, 0, 1}) EXPECT_THAT(Lease(unit), IsEmpty());
  prefetcher_.Rewind();
  EXPECT_THAT(Lease(2), ElementsAre(0, 1, 2));
}

TEST_F(PrefetcherTest, HintsGoFirstAndAreForgottenAfterAPass) {
  std::vector<uint32_t> ids(20);
  std::iota(ids.begin(), ids.end(), 0);
  prefetcher_.SetOrder(AccessOrder({Units(ids)}), true);
  prefetcher_.Hint(UnitId{77});
  EXPECT_THAT(Lease(0), ElementsAre(77, 1));
  for (uint32_t unit = 1; unit < 20; ++unit) Lease(unit);
  EXPECT_TRUE(protected_.contains(UnitId{77}));
  Lease(0);
  EXPECT_FALSE(protected_.contains(UnitId{77}));
}

TEST(AccessOrderTest, AnOrderOfSeveralPassesEndsThemOneAtATime) {
  AccessOrder order({Units({0, 1}), Units({2, 3, 4})});
  order.Visit(UnitId{0});
  EXPECT_EQ(order.pass_length(), 2);
  order.SkipToNextPass();
  EXPECT_EQ(order.Visit(UnitId{2}), AccessOrder::Match::kExpected);
  EXPECT_EQ(order.pass_length(), 3);
  EXPECT_EQ(order.repetition(), 0);
  EXPECT_EQ(order.Visit(UnitId{1}), AccessOrder::Match::kJumped);
  EXPECT_EQ(order.repetition(), 1);
  EXPECT_TRUE(order.between_passes());
}

// Runs passes of one unit each, and returns how often the order changed.
int Teach(OrderLearner& learner, const std::vector<uint32_t>& passes) {
  int changes = 0;
  for (const uint32_t unit : passes) {
    learner.NoteClose(learner.NoteOpen(UnitId{unit}));
    changes += learner.EndPass() ? 1 : 0;
  }
  return changes;
}

TEST(OrderLearnerTest, LearnsACycleOfPassesAndKeepsItThroughItsInnerLoop) {
  OrderLearner learner;
  Teach(learner, {0, 1, 1, 1, 2, 0, 1, 1, 1, 2});
  EXPECT_THAT(learner.order(),
              ElementsAre(Units({0}), Units({1}), Units({1}), Units({1}), Units({2})));
  EXPECT_EQ(Teach(learner, {0, 1, 1, 1, 2, 0, 1, 1, 1, 2}), 0);
  Teach(learner, {3, 3});
  EXPECT_THAT(learner.order(), ElementsAre(Units({3})));
}

TEST(OrderLearnerTest, PassesThatNeverRepeatChangeNothingAfterTheFirst) {
  OrderLearner learner;
  EXPECT_EQ(Teach(learner, {0, 1, 2, 3, 1, 4, 0, 5, 2}), 1);
}

TEST(OrderLearnerTest, ALeaseAroundOthersLastsForTheirSteps) {
  OrderLearner learner;
  const uint64_t outer = learner.NoteOpen(UnitId{0});
  learner.NoteClose(learner.NoteOpen(UnitId{1}));
  learner.NoteClose(outer);
  Teach(learner, {2});
  EXPECT_THAT(learner.order(), ElementsAre(PassOrder{{UnitId{0}, 2}, UnitId{1}, UnitId{2}}));
}

class LeaseQueueTest : public testing::Test {
 protected:
  LeaseQueueTest() {
    // The threads are all alive at once, so their ids differ.
    std::array<std::jthread, 3> threads;
    for (std::jthread& thread : threads) thread = std::jthread([] {});
    a_ = threads[0].get_id();
    b_ = threads[1].get_id();
    c_ = threads[2].get_id();
  }

  static void Fail(LeaseQueue::Ticket& ticket) {
    ticket.BeginTry();
    ticket.NoteFailure();
    ticket.EndTry();
  }

  std::thread::id a_;
  std::thread::id b_;
  std::thread::id c_;
  LeaseQueue queue_;
};

TEST_F(LeaseQueueTest, FirstComeIsFirstServedButALeaseHolderNeverQueues) {
  queue_.NoteOpen(c_);
  LeaseQueue::Ticket first(queue_, a_);
  EXPECT_TRUE(queue_.MayPass(b_));
  Fail(first);
  EXPECT_FALSE(queue_.MayPass(b_));
  EXPECT_TRUE(queue_.MayPass(c_));
  const LeaseQueue::Ticket second(queue_, b_);
  const LeaseQueue::Ticket nested(queue_, c_);
  EXPECT_FALSE(second.MayTry());
  EXPECT_TRUE(nested.MayTry());
  first.BeginTry();
  EXPECT_FALSE(nested.MayTry());
  first.EndTry();
}

TEST_F(LeaseQueueTest, TheLastHolderToGetStuckMayNotWait) {
  queue_.NoteOpen(a_);
  queue_.NoteOpen(b_);
  LeaseQueue::Ticket first(queue_, a_);
  Fail(first);
  EXPECT_TRUE(first.CanWait());
  LeaseQueue::Ticket second(queue_, b_);
  Fail(second);
  EXPECT_FALSE(second.CanWait());
  queue_.NoteClose(b_);
  EXPECT_FALSE(first.stuck());
}

std::vector<uint64_t> SharesInMiB(Bytes capacity, const std::vector<Demand>& demands) {
  std::vector<uint64_t> sizes;
  for (const Share& share : DivideBudget(capacity, demands, 1_MiB))
    sizes.push_back(share.bytes / 1_MiB);
  return sizes;
}

TEST(SharesTest, EquallyBusyModelsShareByNeedAndABusierOneGoesFirst) {
  Demand small = {.overlap = 2_MiB, .resident = 6_MiB, .period = 2};
  const Demand large = {.overlap = 2_MiB, .resident = 14_MiB, .period = 3};
  EXPECT_THAT(SharesInMiB(12_MiB, {small, large}), ElementsAre(4, 8));
  EXPECT_THAT(SharesInMiB(23_MiB, {small, large}), ElementsAre(9, 17));
  small.period = 1;
  EXPECT_THAT(SharesInMiB(12_MiB, {small, large}), ElementsAre(6, 6));
  EXPECT_THAT(SharesInMiB(12_MiB, {{.held = 1_MiB, .dormant = true}, large}), ElementsAre(1, 11));
}

TEST(SharesTest, StreamingAreasThatDoNotFitSideBySideAreTakenInTurn) {
  const std::vector<Demand> demands(2, {.overlap = 2_MiB, .resident = 6_MiB});
  EXPECT_THAT(DivideBudget(3_MiB, demands, 1_MiB),
              ElementsAre(Share{2_MiB, true}, Share{2_MiB, true}));
}

TEST(ActivityTest, AModelShouldSleepOnlyAfterLongerThanItUsuallyStaysAway) {
  Activity activity;
  activity.NoteLease(0, 2);
  EXPECT_FALSE(activity.ShouldSleep(10));
  activity.EndPass(1, true);
  EXPECT_TRUE(activity.ShouldSleep(4));
  activity.NoteLease(6, 2);
  activity.EndPass(7, true);
  EXPECT_EQ(activity.period(), 6);
  EXPECT_FALSE(activity.ShouldSleep(12));
  EXPECT_TRUE(activity.ShouldSleep(13));
}

}  // namespace
}  // namespace tidegate::test
