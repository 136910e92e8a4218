// When freed memory may be used again. Each test holds a stream and asks what is ordered after it,
// so a mistake fails on every run, not only when the timing exposes it.

#include "tidegate/sync/graph_capture.h"
#include "tidegate/tests/memory/fixture.h"

namespace tidegate::test {
namespace {

TEST_P(MemoryTest, OwnStreamReusesABlockAtOnceWithNoDriverCall) {
  const Gate gate = Hold(a_);
  const Allocation first = Allocate(kGranule, a_);
  const int64_t calls = spy_->calls();
  Free(first);
  const Allocation second = Allocate(kGranule, a_);
  EXPECT_EQ(second.data(), first.data());
  EXPECT_EQ(spy_->calls(), calls);
  Free(second);
}

TEST_P(MemoryTest, HeldReaderKeepsTheOldBytesWhileThePoolCanGrow) {
  const Allocation old = Allocate(kGranule, a_);
  Put(old, 1, a_);
  Finish(a_);
  Gate gate = Hold(b_);
  ASSERT_OK(pool_.Use(old, b_));
  const HostBuffer seen = Peek(old, b_);
  const int64_t calls = spy_->calls();
  Free(old);
  EXPECT_EQ(spy_->calls(), calls);
  EXPECT_EQ(pool_.stats().pending, kGranule);

  const Allocation next = Allocate(kGranule, a_);
  Put(next, 2, a_);
  Finish(a_);
  gate.Open();
  EXPECT_EQ(ValueOf(seen), 1);
  EXPECT_EQ(pool_.stats().pending, 0_B);
  Free(next);
}

TEST_P(MemoryTest, WithNoRoomTheStreamWaitsForAHeldReader) {
  Limit(kGranule);
  const Allocation old = Allocate(kGranule, a_);
  Put(old, 1, a_);
  Finish(a_);
  Gate gate = Hold(b_);
  ASSERT_OK(pool_.Use(old, b_));
  const HostBuffer seen = Peek(old, b_);
  Free(old);

  const Allocation next = Allocate(kGranule, a_, kNoWait);
  EXPECT_EQ(next.data(), old.data());
  EXPECT_TRUE(sync_->IsOrdered(seen.ready(), a_));
  Put(next, 2, a_);
  gate.Open();
  EXPECT_EQ(ValueOf(seen), 1);
  Free(next);
}

// The mistake: reusing a block when any of its points is ordered.
TEST_P(MemoryTest, BlockIsReusedOnlyWhenEveryPointIsOrdered) {
  const Stream c = Must(sync_->NewStream("c"));
  const Gate gate_b = Hold(b_);
  const Gate gate_c = Hold(c);
  for (const bool ordered_before_free : {true, false}) {
    const Allocation old = Allocate(kGranule, a_);
    const Point on_b = Must(sync_->Record(b_));
    const Point on_c = Must(sync_->Record(c));
    if (ordered_before_free) {
      ASSERT_OK(sync_->Wait(a_, on_b));
    }
    ASSERT_OK(pool_.Free(old, {on_b, on_c}));
    ASSERT_OK(sync_->Wait(a_, on_b));
    EXPECT_EQ(pool_.stats().pending, kGranule);
    const Allocation other = Allocate(kGranule, a_);
    EXPECT_NE(other.data(), old.data());

    ASSERT_OK(sync_->Wait(a_, on_c));
    const Allocation again = Allocate(kGranule, a_);
    EXPECT_EQ(again.data(), old.data());
    Free(other);
    Free(again);
  }
}

// The mistake: using a block on another stream without waiting for its birth.
TEST_P(MemoryTest, OtherStreamWaitsForTheBlocksPreviousUsers) {
  const Allocation old = Allocate(kGranule, a_);
  Put(old, 1, a_);
  Gate gate = Hold(a_);
  const HostBuffer seen = Peek(old, a_);
  Free(old);

  const Allocation next = Allocate(kGranule, a_);
  ASSERT_EQ(next.data(), old.data());
  ASSERT_OK(pool_.Use(next, b_));
  EXPECT_TRUE(sync_->IsOrdered(seen.ready(), b_));
  Put(next, 2, b_);
  gate.Open();
  EXPECT_EQ(ValueOf(seen), 1);
  Free(next);
}

TEST_P(MemoryTest, BlobOnAnotherDeviceWaitsForTheBlocksPreviousUsers) {
  const Stream far = Must(sync_->NewStream("far", 1));
  const Gate gate = Hold(a_);
  const Point old_use = *Filled(kGranule, 1, a_).ready().begin();
  const Blob next(pool_, a_, kGranule);
  ASSERT_OK(next.Write(far));
  EXPECT_EQ(pool_.stats().reserved, kGranule);
  EXPECT_TRUE(sync_->IsOrdered(old_use, far));
}

TEST_P(MemoryTest, BirthCoversTheWaitThatMadeTheBlockAvailable) {
  Limit(kGranule);
  const Stream c = Must(sync_->NewStream("c"));
  const Gate gate = Hold(b_);
  Free(Allocate(kGranule, b_));
  const Point old_use = sync_->Mark(b_);
  // Closes the epoch that a birth taken too early would name.
  spy_->OnNext(Call::kRecordEvent, [&](auto forward) {
    EXPECT_OK(sync_->Record(a_));
    return forward();
  });
  const Allocation next = Allocate(kGranule, a_);
  ASSERT_OK(pool_.Use(next, c));
  EXPECT_TRUE(sync_->IsOrdered(old_use, c));
  Free(next);
}

// The mistake: dropping the birth from the fence.
TEST_P(MemoryTest, UnusedBlockStillCarriesItsPreviousUsers) {
  Limit(kGranule);
  const Allocation old = Allocate(kGranule, a_);
  Put(old, 1, a_);
  Finish(a_);  // So that a wrong unmap fails the assertion before it can crash the stream.
  Gate gate = Hold(a_);
  const HostBuffer seen = Peek(old, a_);
  Free(old);
  ASSERT_OK(pool_.Free(Allocate(kGranule, a_), Fence()));
  ASSERT_EQ(Must(pool_.Trim()), 0_B);

  const Allocation next = Allocate(kGranule, b_);
  EXPECT_TRUE(sync_->IsOrdered(seen.ready(), b_));
  Put(next, 2, b_);
  gate.Open();
  EXPECT_EQ(ValueOf(seen), 1);
  Free(next);
}

// The mistake: marking a use when its view opens.
TEST_P(MemoryTest, UseIsMarkedWhenItsViewEnds) {
  Blob blob = Filled(kGranule, 1, a_);
  ReadView view = Must(blob.Read(b_));
  Finish(b_);  // The epoch in which the view opened is now complete.
  Gate gate = Hold(b_);
  const HostBuffer seen = Peek(view.data(), view.size(), b_);
  view.Close();
  blob = Blob();

  const Blob next = Filled(kGranule, 2, a_);
  Finish(a_);
  gate.Open();
  EXPECT_EQ(ValueOf(seen), 1);
}

TEST_P(MemoryTest, BothHalvesOfASplitBlockKeepItsFence) {
  Limit(kGranule);
  const Stream c = Must(sync_->NewStream("c"));
  const Gate gate = Hold(a_);
  Free(Allocate(kGranule, a_));
  const Point old_use = sync_->Mark(a_);
  const Allocation front = Allocate(kGranule / 2, b_);
  const Allocation back = Allocate(kGranule / 2, c);
  EXPECT_TRUE(sync_->IsOrdered(old_use, b_));
  EXPECT_TRUE(sync_->IsOrdered(old_use, c));
  Free(front);
  Free(back);
}

TEST_P(MemoryTest, MergedBlockKeepsTheLaterFence) {
  Limit(kGranule);
  const Allocation left = Allocate(kGranule / 2, a_);
  const Allocation right = Allocate(kGranule / 2, a_);
  Free(left);
  Finish(a_);
  const Gate gate = Hold(a_);
  Free(right);
  const Point last_use = sync_->Mark(a_);
  Free(Allocate(kGranule, b_));
  EXPECT_TRUE(sync_->IsOrdered(last_use, b_));
}

TEST_P(MemoryTest, NeighboursFreedOnTwoStreamsServeTheirSum) {
  Limit(kGranule);
  const Stream c = Must(sync_->NewStream("c"));
  const Allocation left = Allocate(kGranule / 2, a_);
  const Allocation right = Allocate(kGranule / 2, b_);
  const Gate gate_a = Hold(a_);
  const Gate gate_b = Hold(b_);
  Free(left);
  Free(right);
  const Fence uses = {sync_->Mark(a_), sync_->Mark(b_)};
  Free(Allocate(kGranule, c, kNoWait));
  EXPECT_TRUE(sync_->IsOrdered(uses, c));
}

TEST_P(MemoryTest, PendingBlockDoesNotHoldUpItsNeighbour) {
  const Allocation small = Allocate(256_B, a_);
  const Allocation large = Allocate(kGranule - 256_B, a_);
  const Gate gate = Hold(b_);
  ASSERT_OK(pool_.Use(small, b_));
  Free(small);
  Free(large);
  const Allocation again = Allocate(large.size(), a_);
  EXPECT_EQ(again.data(), large.data());
  Finish(a_);
  Free(again);
}

TEST_P(MemoryTest, FinishedStreamsBlocksMergeBeforeThePoolGrows) {
  Free(Allocate(kGranule, a_));
  Finish(a_);
  const Allocation first = Allocate(kGranule / 4, a_);
  const Allocation second = Allocate(kGranule / 2, b_);
  const Allocation rest = Allocate(kGranule / 4, b_);
  Free(first);
  Free(second);
  Finish(a_);
  Finish(b_);
  const Allocation both = Allocate(kGranule / 4 * 3, a_);
  EXPECT_EQ(both.data(), first.data());
  Free(both);
  Free(rest);
}

TEST_P(MemoryTest, AfterASearchInVainLanesMergeOnceThePoolHasGrown) {
  Free(Allocate(kGranule, a_));
  Finish(a_);
  const Allocation first = Allocate(kGranule / 4, a_);
  const Allocation between = Allocate(kGranule / 4, b_);
  const Allocation third = Allocate(kGranule / 4, b_);
  const Allocation rest = Allocate(kGranule / 4, b_);
  Free(first);
  Free(third);
  const Allocation too_large = Allocate(kGranule / 2, a_);
  EXPECT_GT(pool_.stats().reserved, kGranule);
  const Allocation filler = Allocate(pool_.stats().reserved - kGranule - (kGranule / 2), a_);

  Free(between);
  Finish(a_);
  Finish(b_);
  const Allocation all = Allocate(kGranule / 4 * 3, a_);
  EXPECT_EQ(all.data(), first.data());
  for (const Allocation& block : {all, rest, too_large, filler}) Free(block);
}

TEST_P(MemoryTest, PendingBlocksShareTheirEvents) {
  Limit(kDeviceMemory);  // So that the first block gets no extents, which would be mapped again.
  // Each is over 1% of the pool, and the pool has room for all.
  constexpr int kBlocks = 80;
  Free(Allocate(kBlocks * kGranule, a_));
  const Gate gate = Hold(b_);
  uint64_t calls = 0;
  const auto so_far = [&] { return sync_->stats().events_recorded + sync_->stats().queries; };
  for (int i = 0; i < kBlocks; ++i) {
    calls -= so_far();
    const Allocation block = Allocate(kGranule, a_);
    calls += so_far();
    ASSERT_OK(pool_.Use(block, b_));
    Free(block);
  }
  EXPECT_GT(calls, 0);
  EXPECT_LE(calls, kBlocks / 2);
}

TEST_P(MemoryTest, RunningFarAheadOfASlowStreamStaysInTheBudget) {
  Limit(4 * kGranule);
  Gate gate = Hold(b_);
  std::vector<HostBuffer> seen;
  for (int round = 0; round < 1000; ++round) {
    const Blob blob = Filled(kGranule, round % 256, a_);
    const ReadView view = Must(blob.Read(b_));
    seen.push_back(Peek(view.data(), 64_B, b_));
  }
  EXPECT_EQ(pool_.stats().peak_reserved, 4 * kGranule);
  gate.Open();
  for (int round = 0; round < 1000; ++round) ASSERT_EQ(ValueOf(seen[round]), round % 256);
}

TEST_P(MemoryTest, HeirOfARetiredStreamDoesNotGetABlockInUse) {
  const Allocation old = Allocate(kGranule, a_);
  Finish(a_);
  const Gate gate = Hold(b_);
  ASSERT_OK(pool_.Use(old, b_));
  ASSERT_OK(sync_->Retire(a_));
  Finish(a_);
  sync_->Poll();
  const Stream heir = Must(sync_->NewStream("heir"));
  ASSERT_EQ(heir.id(), a_.id());
  Free(old);
  const Allocation next = Allocate(kGranule, heir);
  EXPECT_NE(next.data(), old.data());
  Free(next);
}

TEST_P(MemoryTest, UseWaitsOnlyForEarlierUsersThatAreUnfinished) {
  for (const bool reused : {false, true}) {
    const Allocation allocation = Allocate(kGranule, a_);
    Gate unrelated = Hold(a_);
    ASSERT_OK(pool_.Use(allocation, b_));
    EXPECT_EQ(spy_->calls(ForwardingBackend::Call::kWaitEvent), 0) << reused;
    unrelated.Open();
    Free(allocation);
    Finish(a_);
    Finish(b_);
  }
}

TEST_P(MemoryTest, UseDoesNotWaitForWorkAfterTheEventThatCoversTheEarlierUsers) {
  Gate earlier = Hold(a_);
  Free(Allocate(kGranule, a_));
  ASSERT_OK(sync_->Record(a_));
  const Allocation allocation = Allocate(kGranule, a_);
  const Gate unrelated = Hold(a_);
  ASSERT_OK(pool_.Use(allocation, b_));
  EXPECT_FALSE(sync_->IsOrdered(sync_->Mark(a_), b_));
  EXPECT_EQ(spy_->calls(ForwardingBackend::Call::kRecordEvent), 1);
  earlier.Open();
  Finish(b_);
  Free(allocation);
}

TEST_P(MemoryTest, RecordStreamAddsNoWaitAndHoldsTheBlock) {
  const Gate earlier = Hold(a_);
  const Gate reader = Hold(b_);
  Free(Allocate(kGranule, a_));
  const Allocation allocation = Allocate(kGranule, a_);
  ASSERT_OK(pool_.RecordStream(allocation, b_));
  EXPECT_EQ(spy_->calls(ForwardingBackend::Call::kWaitEvent), 0);
  Free(allocation);
  EXPECT_EQ(pool_.stats().pending, kGranule);
}

TEST_P(MemoryTest, MemoryThatACaptureUsedStaysUntilTheGraphIsReleased) {
  const Allocation older = Allocate(kGranule, a_);
  Blob weights = Filled(kGranule, 1, a_);
  GraphCapture capture = Must(GraphCapture::Begin(sync_, {&a_, 1}));
  ASSERT_OK(pool_.Use(older, a_));
  const Allocation newer = Allocate(kGranule, a_);
  {
    const ReadView outlasting = Must(std::exchange(weights, {}).Read());
    ASSERT_OK(capture.End());
  }
  Free(older);
  Free(newer);
  Finish(a_);
  Limit(3 * kGranule);
  EXPECT_EQ(Must(pool_.Trim()), 0_B);
  EXPECT_ERROR(pool_.Allocate(kGranule, a_), kResourceExhausted, "192 KiB pending");

  capture = {};
  Free(Allocate(3 * kGranule, a_));
}

}  // namespace
}  // namespace tidegate::test
