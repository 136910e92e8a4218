// Memory that is kept for a graph: by an announced capture, or by a PrivatePool.

#include "tidegate/memory/private_pool.h"

#include <vector>

#include "tests/memory/fixture.h"
#include "tidegate/sync/graph_capture.h"

namespace tidegate::test {
namespace {

TEST_P(MemoryTest, AGraphHoldsThePeakOfItsTemporariesAndNotTheirSum) {
  GraphCapture capture = Must(GraphCapture::Begin(sync_, {&a_, 1}));
  Allocation last = Allocate(kGranule, a_);
  for (int i = 0; i < 50; ++i) Free(std::exchange(last, Allocate(kGranule, a_)));
  Free(last);
  ASSERT_OK(capture.End());
  EXPECT_EQ(Must(pool_.Trim()), 0_B);
  EXPECT_EQ(pool_.stats().peak_reserved, 2 * kGranule);

  Limit(2 * kGranule);
  EXPECT_ERROR(pool_.Allocate(1_B, a_), kResourceExhausted, "pending");
  capture = {};
  Free(Allocate(2 * kGranule, b_));
}

TEST_P(MemoryTest, AGraphReusesNeitherItsInputsNorWhatItsOtherStreamsUsed) {
  const Allocation input = Allocate(kGranule, a_);
  GraphCapture capture = Must(GraphCapture::Begin(sync_, std::vector{a_, b_}));
  ASSERT_OK(pool_.Use(input, a_));
  Free(input);
  const Allocation crossing = Allocate(kGranule, a_);
  ASSERT_OK(pool_.RecordStream(crossing, b_));
  Free(crossing);
  const Allocation branch = Allocate(kGranule, b_);
  Free(branch);
  Limit(3 * kGranule);
  EXPECT_ERROR(pool_.Allocate(kGranule, a_), kResourceExhausted, "pending");
  const Allocation again = Allocate(kGranule, b_);
  EXPECT_EQ(again.data(), branch.data());
  Free(again);
}

TEST_P(MemoryTest, GraphsThatShareHoldOnePeakUntilTheLastIsGone) {
  GraphCapture first = Must(GraphCapture::Begin(sync_, {&a_, 1}));
  const Allocation temporary = Allocate(kGranule, a_);
  Free(temporary);
  EXPECT_ERROR(first.BeginSharing({&b_, 1}), kFailedPrecondition, "one at a time");
  ASSERT_OK(first.End());

  GraphCapture second = Must(first.BeginSharing({&a_, 1}));
  first = {};
  EXPECT_TRUE(sync_->IsCapturing(a_));
  const Allocation shared = Allocate(kGranule, a_);
  EXPECT_EQ(shared.data(), temporary.data());
  Free(shared);
  ASSERT_OK(second.End());
  Finish(a_);
  EXPECT_EQ(Must(pool_.Trim()), 0_B);
  second = {};
  EXPECT_EQ(Must(pool_.Trim()), kGranule);
}

TEST_P(MemoryTest, APrivatePoolReusesAtOnceAndTouchesNoStream) {
  PrivatePool apart(pool_, a_.handle());
  const Gate gate = Hold(a_);
  const Allocation first = Must(apart.Allocate(kGranule));
  ASSERT_OK(apart.Free(first));
  const Allocation second = Must(apart.Allocate(kGranule));
  EXPECT_EQ(second.data(), first.data());
  ASSERT_OK(apart.Free(second));
  EXPECT_EQ(Must(pool_.Trim()), 0_B);
  EXPECT_EQ(spy_->calls(ForwardingBackend::Call::kRecordEvent), 0);

  Limit(kGranule);
  EXPECT_ERROR(pool_.Allocate(1_B, a_), kResourceExhausted, "pending");
  apart.Release();
  Free(Allocate(kGranule, b_));
}

TEST_P(MemoryTest, APrivatePoolTakesOnlyMemoryWhoseWorkIsComplete) {
  Limit(kGranule);
  Gate gate = Hold(a_);
  Free(Allocate(kGranule, a_));
  PrivatePool apart(pool_, a_.handle());
  EXPECT_ERROR(apart.Allocate(kGranule, kNoWait), kResourceExhausted, "without waiting");
  gate.Open();
  Finish(a_);
  EXPECT_OK(apart.Free(Must(apart.Allocate(kGranule, kNoWait))));
}

TEST_P(MemoryTest, APrivatePoolWaitsForItsOwnMemoryThatAnotherStreamUsed) {
  Limit(kGranule);
  PrivatePool apart(pool_, a_.handle());
  Gate gate = Hold(b_);
  const Allocation first = Must(apart.Allocate(kGranule));
  ASSERT_OK(pool_.RecordStream(first, b_));
  ASSERT_OK(apart.Free(first));
  EXPECT_ERROR(apart.Allocate(kGranule, kNoWait), kResourceExhausted, "without waiting");
  clock_.OnNextPause([&] { gate.Open(); });
  EXPECT_OK(apart.Free(Must(apart.Allocate(kGranule))));
}

TEST_P(MemoryTest, WhatOutlivesAReleaseIsHeldUntilTheNext) {
  PrivatePool apart(pool_, a_.handle());
  const Allocation survivor = Must(apart.Allocate(kGranule));
  apart.Release();
  sync_->Poll();
  ASSERT_OK(apart.Free(survivor));
  EXPECT_EQ(Must(pool_.Trim()), 0_B);
  apart.Release();
  EXPECT_EQ(Must(pool_.Trim()), kGranule);
}

TEST_P(MemoryTest, APrivatePoolGoesBackToAnEarlierState) {
  const Allocation ordinary = Allocate(kGranule, a_);
  PrivatePool apart(pool_, a_.handle());
  const Allocation first = Must(apart.Allocate(1_KiB));
  const Allocation middle = Must(apart.Allocate(1000_B));
  const Allocation last = Must(apart.Allocate(1_KiB));
  EXPECT_ERROR(apart.AllocateAt(middle.data(), 1000_B), kInvalidArgument, "not all free");
  for (const Allocation& allocation : {first, middle, last}) ASSERT_OK(apart.Free(allocation));
  Free(ordinary);
  EXPECT_ERROR(apart.AllocateAt(ordinary.data(), 1_KiB), kInvalidArgument, "not all free");
  EXPECT_ERROR(apart.AllocateAt(middle.data() + 1, 1_B), kInvalidArgument, "not all free");

  const Allocation again = Must(apart.AllocateAt(middle.data(), 1000_B));
  EXPECT_EQ(again.data(), middle.data());
  const std::vector<BlockInfo> blocks = apart.Blocks();
  ASSERT_EQ(blocks.size(), 3);
  EXPECT_EQ(blocks[0].state, BlockInfo::State::kFree);
  EXPECT_EQ(blocks[1].state, BlockInfo::State::kLive);
  EXPECT_EQ(blocks[1].address, middle.data());
  EXPECT_EQ(blocks[1].size, 1_KiB);
  ASSERT_OK(apart.Free(again));
}

// In these, the private lane gets the slot of a stream that has retired.

TEST_P(MemoryTest, AGraphDoesNotReuseAnInputFromARetiredStream) {
  const Allocation input = Allocate(kGranule, a_);
  Finish(a_);
  ASSERT_OK(sync_->Retire(a_));
  GraphCapture capture = Must(GraphCapture::Begin(sync_, {&b_, 1}));
  ASSERT_EQ(sync_->Mark(b_).stream(), a_.id());
  ASSERT_OK(pool_.Free(input, Fence(sync_->Mark(b_))));
  const Allocation temporary = Allocate(kGranule, b_);
  EXPECT_NE(temporary.data(), input.data());
  Free(temporary);
}

TEST_P(MemoryTest, APrivatePoolKeepsNoMoreOfARetiredStreamsMemoryThanItUsed) {
  if (pool_.Range().value().empty()) GTEST_SKIP() << "a segment is given back only as a whole";
  const Allocation live = Allocate(4 * kGranule, a_);
  Free(Allocate(4 * kGranule, a_));
  Finish(a_);
  ASSERT_OK(sync_->Retire(a_));
  PrivatePool apart(pool_, b_.handle());
  const Allocation small = Must(apart.Allocate(1_KiB));
  ASSERT_EQ(small.birth().stream(), a_.id());
  ASSERT_OK(apart.Free(small));
  Free(live);
  EXPECT_EQ(Must(pool_.Trim()), 7 * kGranule);
}

TEST_P(MemoryTest, FreeingARetiredStreamsBlockDoesNotLetGoOfPrivateMemory) {
  const Allocation old = Allocate(1_KiB, a_);
  Finish(a_);
  ASSERT_OK(sync_->Retire(a_));
  PrivatePool apart(pool_, b_.handle());
  const Allocation neighbour = Must(apart.Allocate(1_KiB));
  ASSERT_EQ(neighbour.birth().stream(), a_.id());
  ASSERT_OK(apart.Free(neighbour));
  Free(old);
  EXPECT_EQ(Must(pool_.Trim()), 0_B);
}

}  // namespace
}  // namespace tidegate::test
