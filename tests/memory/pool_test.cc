#include <random>
#include <thread>
#include <utility>

#include "tidegate/tests/memory/fixture.h"

namespace tidegate::test {
namespace {

TEST_P(MemoryTest, PoolKeepsItsFigures) {
  const Allocation small = Allocate(1_B, a_);
  const Allocation large = Allocate(2 * kGranule - 300_B, a_);
  EXPECT_EQ(reinterpret_cast<uintptr_t>(large.data()) % 256, 0);
  EXPECT_EQ(pool_.stats().live, small.size() + large.size());
  const Bytes reserved = (GetParam().can_map ? 2 : 3) * kGranule;
  EXPECT_EQ(pool_.stats().reserved, reserved);
  EXPECT_EQ(budget_.used(), reserved);

  Free(large);
  Finish(a_);
  EXPECT_EQ(Must(pool_.Trim()), reserved - kGranule);
  EXPECT_EQ(pool_.stats().peak_live, small.size() + large.size());
  EXPECT_EQ(pool_.stats().peak_reserved, reserved);
  EXPECT_EQ(pool_.stats().allocations, 2);
  EXPECT_EQ(budget_.peak(), reserved);

  pool_.ResetPeaks();
  EXPECT_EQ(pool_.stats().peak_live, 1_B);
  EXPECT_EQ(pool_.stats().peak_reserved, kGranule);
  Free(small);
}

TEST_P(MemoryTest, EmptyAllocationNeedsNoMemory) {
  Limit(0_B);
  const Allocation none = Allocate(0_B, a_);
  EXPECT_EQ(none.data(), nullptr);
  EXPECT_OK(pool_.Use(none, b_));
  Free(none);
}

TEST_P(MemoryTest, PoolRefusesBadCallsAndLosesNothing) {
  EXPECT_FALSE(Pool::Create(sync_, budget_, 2).ok());
  EXPECT_FALSE(pool_.Allocate(1_B, Stream()).ok());
  EXPECT_ERROR(pool_.Allocate(1_B, Must(sync_->NewStream("far", 1))), kInvalidArgument, "device 1");
  EXPECT_ERROR(pool_.Allocate(Bytes(UINT64_MAX), a_), kResourceExhausted, "largest request");
  EXPECT_ERROR(pool_.Allocate(2 * kDeviceMemory, a_), kResourceExhausted, "no more than 64 MiB");

  const Allocation stale = Allocate(kGranule, a_);
  EXPECT_ERROR(Must(Pool::Create(sync_, budget_)).Free(stale), kInvalidArgument, "another pool");
  EXPECT_FALSE(pool_.Free(stale, Point(b_.id(), Epoch{1000})).ok());
  Free(stale);
  const Allocation heir = Allocate(kGranule, a_);
  EXPECT_ERROR(pool_.Free(stale), kInvalidArgument, "already freed");
  EXPECT_ERROR(pool_.Use(stale, b_), kInvalidArgument, "already freed");
  Free(heir);
}

TEST_P(MemoryTest, TrimKeepsAGranuleUntilAllOfItIsFreeAndComplete) {
  const Allocation left = Allocate(kGranule / 2, a_);
  const Allocation right = Allocate(kGranule / 2, a_);
  Free(left);
  Finish(a_);
  EXPECT_EQ(Must(pool_.Trim()), 0_B);
  Gate gate = Hold(a_);
  Free(right);
  EXPECT_EQ(Must(pool_.Trim()), 0_B);
  gate.Open();
  Finish(a_);
  spy_->OnNext(GetParam().can_map ? Call::kUnmap : Call::kFree, [&](auto forward) {
    EXPECT_EQ(budget_.used(), kGranule);
    return forward();
  });
  EXPECT_EQ(Must(pool_.Trim()), kGranule);
}

TEST_P(MemoryTest, BlobDefragmentsWithoutMovingLiveData) {
  Limit(6 * kGranule);
  std::vector<Blob> blobs(6);
  for (int i = 0; i < 6; ++i) blobs[i] = Filled(kGranule, i, a_);
  const std::byte* const address = blobs[3].address();
  for (const int i : {0, 2, 4}) blobs[i] = Blob();
  const Blob large = Filled(3 * kGranule, 9, a_);
  EXPECT_EQ(blobs[3].address(), address);
  for (const int i : {1, 3, 5}) EXPECT_EQ(ValueOf(Download(blobs[i], a_)), i);
  EXPECT_EQ(ValueOf(Download(large, a_)), 9);
  EXPECT_EQ(budget_.peak(), 6 * kGranule);
}

TEST_P(MappingTest, GrowthExtendsTheFreeBlockAtTheEnd) {
  const Allocation first = Allocate(kGranule, a_);
  Free(first);
  const Allocation larger = Allocate(3 * kGranule, a_);
  EXPECT_EQ(larger.data(), first.data());
  EXPECT_EQ(pool_.stats().reserved, 3 * kGranule);
  Free(larger);
}

TEST_P(MappingTest, PoolWithNoAddressRangeUsesPlainMemory) {
  spy_->FailNext(Call::kReserve, absl::ResourceExhaustedError("no addresses"));
  const Blob blob(Must(Pool::Create(sync_, budget_)), a_, kGranule);
  EXPECT_OK(blob.Write());
  EXPECT_EQ(spy_->calls(Call::kAllocate), 1);
}

TEST_P(MemoryTest, FailedDriverCallsLoseNothing) {
  const bool maps = GetParam().can_map;
  spy_->FailNext(maps ? Call::kMap : Call::kAllocate, absl::InternalError("no luck"));
  EXPECT_ERROR(pool_.Allocate(kGranule, a_), kInternal, "no luck");
  EXPECT_EQ(budget_.used(), 0_B);

  Limit(kGranule);
  Gate gate = Hold(a_);
  Free(Allocate(kGranule, a_));
  spy_->FailNext(Call::kWaitEvent, absl::InternalError("no luck"));
  EXPECT_ERROR(pool_.Allocate(kGranule, b_), kInternal, "no luck");
  EXPECT_EQ(Must(pool_.Trim()), 0_B);
  gate.Open();
  Finish(a_);

  spy_->FailNext(maps ? Call::kUnmap : Call::kFree, absl::InternalError("no luck"));
  EXPECT_ERROR(pool_.Trim(), kInternal, "no luck");
  EXPECT_EQ(budget_.used(), kGranule);
}

TEST_P(MemoryTest, FullDeviceIsTriedAgainAfterAnotherPoolGivesWay) {
  Pool other = Must(Pool::Create(sync_, budget_));
  const Allocation most = Must(other.Allocate(kDeviceMemory - kGranule, b_));
  EXPECT_ERROR(pool_.Allocate(2 * kGranule, a_), kResourceExhausted, "can hold no more than");
  ASSERT_OK(other.Free(most));
  Finish(b_);
  const absl::StatusOr<Allocation> allocation = pool_.Allocate(2 * kGranule, a_);
  ASSERT_OK(allocation);
  Free(*allocation);
}

TEST_P(MemoryTest, DroppedPoolKeepsItsMemoryUntilTheWorkIsComplete) {
  Gate gate = Hold(a_);
  ASSERT_OK(Fill(Blob(Must(Pool::Create(sync_, budget_)), a_, kGranule), std::byte{1}, a_));
  sync_->Poll();
  EXPECT_EQ(budget_.used(), kGranule);
  gate.Open();
  Finish(a_);
  sync_->Poll();
  EXPECT_EQ(budget_.used(), 0_B);
}

TEST_P(MemoryTest, RandomWorkOnThreeThreadsNeverCorruptsABlob) {
  Limit(24 * kGranule);
  const std::vector<Stream> streams = {a_, b_, Must(sync_->NewStream("c"))};
  const auto work = [&](unsigned seed) {
    std::mt19937 random(seed);
    const auto any_stream = [&] { return streams[random() % streams.size()]; };
    std::vector<std::pair<Blob, int>> blobs(3);
    std::vector<std::pair<HostBuffer, int>> seen;
    for (int round = 0; round < 200; ++round) {
      auto& [blob, value] = blobs[random() % blobs.size()];
      if (!blob.empty()) seen.emplace_back(Download(blob, any_stream()), value);
      blob = Blob();
      value = static_cast<int>(random() % 256);
      blob = Filled(Bytes(1 + (random() % kGranule.count())), value, any_stream());
      if (round % 16 == 0) {
        EXPECT_OK(pool_.Trim());
      }
      EXPECT_OK(pool_.CheckInvariants());
    }
    for (const auto& [buffer, value] : seen) EXPECT_EQ(ValueOf(buffer), value);
  };
  const std::jthread first(work, 1);
  const std::jthread second(work, 2);
  work(3);
}

TEST_P(MemoryTest, RandomRequestsUnderATightBudgetEndWithAnAnswer) {
  Limit(12 * kGranule);
  std::mt19937 random(GetParam().cuda ? 1 : 2);
  std::vector<Allocation> held(8);
  int refused = 0;
  for (int round = 0; round < 1500; ++round) {
    Allocation& slot = held[random() % held.size()];
    Free(std::exchange(slot, {}));
    const Bytes size(1 + (random() % (4 * kGranule.count())));
    const absl::StatusOr<Allocation> next = pool_.Allocate(size, random() % 2 == 0 ? a_ : b_);
    if (next.ok()) {
      slot = *next;
      ASSERT_OK(pool_.Use(slot, random() % 2 == 0 ? a_ : b_));
    } else {
      EXPECT_ERROR(next, kResourceExhausted, "the budget is");
      ++refused;
    }
  }
  EXPECT_GT(refused, 0);
  EXPECT_LT(refused, 750);
  EXPECT_EQ(budget_.peak(), 12 * kGranule);
  for (const Allocation& allocation : held) Free(allocation);
}

TEST_P(MemoryTest, AnUnsetStreamIsRefusedEvenWhereTheHostHasFreeMemory) {
  Free(Must(pool_.AllocateSync(1_KiB)));
  EXPECT_FALSE(pool_.Allocate(1_KiB, Stream()).ok());
}

TEST_P(MappingTest, SmallBlocksThatAreKeptApartPinOneGranule) {
  pool_ = Must(Pool::Create(sync_, budget_, 0, {.separate_small_blocks = true}));
  std::vector<Allocation> small;
  std::vector<Allocation> large;
  for (int i = 0; i < 20; ++i) {
    small.push_back(Allocate(4_B, a_));
    large.push_back(Allocate(kGranule + 1_KiB, a_));
  }
  for (const Allocation& allocation : large) Free(allocation);
  Finish(a_);
  ASSERT_OK(pool_.Trim());
  EXPECT_EQ(pool_.stats().reserved, kGranule);

  // With no room to grow, a large block gets what the small ones have left.
  Limit(kGranule);
  Free(Allocate(kGranule - 10_KiB, a_));
  for (const Allocation& allocation : small) Free(allocation);
}

}  // namespace
}  // namespace tidegate::test
