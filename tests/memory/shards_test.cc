// Each stream has a lock and counters of its own, and the pool still behaves as one.

#include <algorithm>
#include <random>
#include <thread>
#include <vector>

#include "tidegate/memory/pointer_table.h"
#include "tidegate/tests/memory/fixture.h"

namespace tidegate::test {
namespace {

TEST_P(MemoryTest, PeaksAreOfAllStreamsTogether) {
  // More streams than there are shards, so that some share one.
  std::vector<Stream> streams;
  while (streams.size() < 70) streams.push_back(Must(sync_->NewStream("one of many")));
  std::mt19937 random(testing::UnitTest::GetInstance()->random_seed());
  std::vector<Allocation> blocks;
  Bytes live;
  Bytes peak;
  size_t peak_blocks = 0;
  for (int round = 1; round <= 3000; ++round) {
    if (!blocks.empty() && random() % 2 == 0) {
      std::swap(blocks[random() % blocks.size()], blocks.back());
      live -= blocks.back().size();
      ASSERT_OK(pool_.Free(blocks.back()));
      blocks.pop_back();
    } else {
      const Stream& stream = streams[random() % (random() % 4 == 0 ? streams.size() : 2)];
      live +=
          blocks.emplace_back(Must(pool_.Allocate(Bytes(1 + (random() % 5000)), stream))).size();
    }
    peak = std::max(peak, live);
    peak_blocks = std::max(peak_blocks, blocks.size());
    if (round % 100 != 0) continue;
    const MemoryStats stats = pool_.stats();
    ASSERT_EQ(stats.live, live);
    ASSERT_EQ(stats.peak_live, peak);
    ASSERT_EQ(stats.peak_live_blocks, peak_blocks);
    ASSERT_OK(pool_.CheckInvariants());
    if (round % 300 != 0) continue;
    pool_.ResetPeaks();
    peak = live;
    peak_blocks = blocks.size();
  }
  for (const Allocation& block : blocks) ASSERT_OK(pool_.Free(block));
}

TEST_P(MemoryTest, NumbersTellWhetherAnAllocationCameBeforeTheStatistics) {
  const std::vector before = {Allocate(1_KiB, a_), Allocate(1_KiB, a_), Allocate(1_KiB, b_)};
  ASSERT_EQ(pool_.stats().allocations, 3);
  const std::vector after = {Allocate(1_KiB, b_), Allocate(1_KiB, Must(sync_->NewStream("c")))};
  EXPECT_EQ(pool_.stats().allocations, 5);
  for (const Allocation& block : before) {
    EXPECT_LE(block.number(), 3);
    Free(block);
  }
  for (const Allocation& block : after) {
    EXPECT_GT(block.number(), 3);
    Free(block);
  }
}

TEST_P(MemoryTest, AStaleHandleIsRefusedAfterAnotherStreamTookItsMemory) {
  const Allocation stale = Allocate(kGranule, a_);
  Free(stale);
  Finish(a_);
  const Allocation heir = Allocate(kGranule, b_);
  ASSERT_EQ(heir.data(), stale.data());
  EXPECT_ERROR(pool_.Free(stale), kInvalidArgument, "already freed");
  Free(heir);
}

TEST_P(MemoryTest, AnIdleStreamsPendingBlockIsPolledBeforeThePoolGrows) {
  const Allocation shared = Allocate(8 * kGranule, a_);
  ASSERT_OK(pool_.RecordStream(shared, b_));
  Free(shared);
  const uint64_t before = sync_->stats().events_recorded;
  const Allocation first = Allocate(8 * kGranule, b_);
  EXPECT_GT(sync_->stats().events_recorded, before);
  Free(first);
}

TEST_P(MemoryTest, TableHoldsBackABlockThatAnotherStreamWasRecordedOn) {
  PointerTable table(pool_);
  Free(Allocate(kGranule, a_));
  const std::byte* const address = table.TryAllocate(kGranule, &a_);
  ASSERT_NE(address, nullptr);
  Gate reader = Hold(b_);
  ASSERT_TRUE(table.TryRecordStream(address, b_));
  ASSERT_TRUE(table.TryFree(address, nullptr));
  EXPECT_FALSE(table.Find(address));
  EXPECT_EQ(pool_.stats().pending, kGranule);
  const Allocation other = Allocate(kGranule, a_);
  EXPECT_NE(other.data(), address);
  reader.Open();
  Finish(b_);
  const Allocation again = Allocate(kGranule, a_);
  EXPECT_EQ(again.data(), address);
  Free(other);
  Free(again);
}

TEST_P(MemoryTest, ThreadsWithAStreamEachShareATightBudgetAndATable) {
  constexpr int kThreads = 4;
  constexpr int kRounds = 2000;
  // A thread has up to four blocks, each of which can keep two granules.
  constexpr Bytes kLimit = kThreads * 8 * kGranule;
  Limit(kLimit);
  PointerTable table(pool_);
  const auto work = [&](int seed) {
    const Stream stream = Must(sync_->NewStream("own"));
    std::mt19937 random(seed);
    std::vector<Allocation> blocks(4);
    const auto free = [&](const Allocation& block) {
      if (block.data() == nullptr) return;
      if (random() % 16 == 0) {
        EXPECT_EQ(ValueOf(Peek(block, stream)), seed);
      }
      if (random() % 8 == 0) {
        EXPECT_OK(pool_.RecordStream(block, b_));
      }
      if (table.TryFree(block.data(), random() % 2 == 0 ? &stream : nullptr)) return;
      EXPECT_OK(pool_.Free(table.Remove(block.data()).value_or(Allocation())));
    };
    for (int round = 0; round < kRounds; ++round) {
      Allocation& block = blocks[random() % blocks.size()];
      free(block);
      const Bytes size(1 + (random() % kGranule.count()));
      if (const std::byte* const address = table.TryAllocate(size, &stream)) {
        block = table.Find(address).value_or(Allocation());
      } else {
        table.Add(block = Must(pool_.Allocate(size, stream)));
      }
      Put(block, seed, stream);
      if (round % 256 == 0) {
        EXPECT_OK(pool_.Trim());
        EXPECT_OK(pool_.CheckInvariants());
      }
    }
    for (const Allocation& block : blocks) free(block);
  };
  std::vector<std::jthread> threads;
  for (int seed = 1; seed <= kThreads; ++seed) threads.emplace_back(work, seed);
  threads.clear();
  EXPECT_EQ(pool_.stats().allocations, kThreads * kRounds);
  EXPECT_LE(pool_.stats().peak_live_blocks, kThreads * 4);
  EXPECT_LE(budget_.peak(), kLimit);
}

}  // namespace
}  // namespace tidegate::test
