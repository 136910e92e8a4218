// In a pool that expects undeclared uses, a reader that the pool was never told of keeps its bytes.

#include "tidegate/tests/memory/fixture.h"

namespace tidegate::test {
namespace {

// Stream a frees a block that stream b is still to read.
class HandoverTest : public MemoryTest {
 protected:
  HandoverTest() {
    pool_.ExpectUndeclaredUses();
    Limit(2 * kGranule);
    readers_own_ = Allocate(kGranule, b_);
    old_ = Allocate(kGranule, a_);
    Put(old_, 1, a_);
    Finish(a_);
  }
  void TearDown() override {
    Free(readers_own_);
    MemoryTest::TearDown();
  }

  HostBuffer ReadAndFree() {
    HostBuffer seen = Peek(old_, b_);
    Free(old_);
    Finish(a_);
    return seen;
  }

  Stream third_ = Must(sync_->NewStream("third"));
  Allocation readers_own_;
  Allocation old_;
};

INSTANTIATE_TEST_SUITE_P(On, HandoverTest,
                         testing::Values(Device{}, Device{.can_map = false}, Device{.cuda = true}),
                         testing::PrintToStringParamName());

TEST_P(HandoverTest, OnlyItsOwnStreamReusesABlockWhileThePoolCanGrow) {
  Limit(kDeviceMemory);
  Gate gate = Hold(b_);
  const HostBuffer seen = ReadAndFree();
  const Allocation on_third = Allocate(kGranule, third_);
  const Allocation on_host = Must(pool_.AllocateSync(kGranule));
  Put(on_third, 2, third_);
  Finish(third_);
  EXPECT_NE(on_host.data(), old_.data());
  gate.Open();
  EXPECT_EQ(ValueOf(seen), 1);
  const Allocation again = Allocate(kGranule, a_);
  EXPECT_EQ(again.data(), old_.data());
  for (const Allocation& each : {on_third, on_host, again}) Free(each);
}

TEST_P(HandoverTest, WithNoRoomAnotherStreamTakesTheBlockAfterAllStreams) {
  Gate gate = Hold(b_);
  const HostBuffer seen = ReadAndFree();
  const Point read = sync_->Mark(b_);
  const Allocation next = Allocate(kGranule, third_, kNoWait);
  EXPECT_EQ(next.data(), old_.data());
  EXPECT_TRUE(sync_->IsOrdered(read, third_));
  Put(next, 2, third_);
  gate.Open();
  EXPECT_EQ(ValueOf(seen), 1);
  Free(next);
}

TEST_P(HandoverTest, WhatTheTakerLeavesOfABlockFollowsAllStreamsToo) {
  const Stream fourth = Must(sync_->NewStream("fourth"));
  const Gate gate = Hold(b_);
  const HostBuffer seen = ReadAndFree();
  const Point read = sync_->Mark(b_);
  const Allocation first = Allocate(512_B, third_, kNoWait);
  const Allocation second = Allocate(512_B, fourth, kNoWait);
  EXPECT_TRUE(sync_->IsOrdered(read, fourth));
  Free(first);
  Free(second);
}

TEST_P(HandoverTest, AStreamThatAllocatedInAnotherPoolOfTheBudgetCounts) {
  Limit(3 * kGranule);
  Pool other = Must(Pool::Create(sync_, budget_));
  other.ExpectUndeclaredUses();
  const Allocation block = Must(other.Allocate(kGranule, a_));
  Gate gate = Hold(b_);
  ASSERT_OK(other.Free(block));
  Finish(a_);
  EXPECT_EQ(Must(other.Trim()), 0_B);
  gate.Open();
  for (const Stream& stream : {a_, b_}) Finish(stream);
  EXPECT_EQ(Must(other.Trim()), kGranule);
  Free(old_);
}

TEST_P(HandoverTest, NeitherTheHostNorATrimTakesTheBlockBeforeAllStreamsAreDone) {
  Gate gate = Hold(b_);
  const HostBuffer seen = ReadAndFree();
  EXPECT_ERROR(pool_.AllocateSync(kGranule, kNoWait), kResourceExhausted, "without waiting");
  EXPECT_EQ(Must(pool_.Trim()), 0_B);
  gate.Open();
  EXPECT_EQ(ValueOf(seen), 1);
  for (const Stream& stream : {a_, b_}) Finish(stream);
  EXPECT_EQ(Must(pool_.Trim()), kGranule);
}

TEST_P(HandoverTest, LaterWorkDoesNotPutAHandoverOff) {
  Gate gate = Hold(b_);
  const HostBuffer seen = ReadAndFree();
  EXPECT_EQ(Must(pool_.Trim()), 0_B);
  gate.Open();
  for (const Stream& stream : {a_, b_}) Finish(stream);
  const Gate later = Hold(b_);
  Free(Must(pool_.AllocateSync(kGranule, kNoWait)));
}

}  // namespace
}  // namespace tidegate::test
