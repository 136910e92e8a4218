// Large blocks take few physical allocations, and holes can still be given back.

#include <memory>
#include <random>
#include <vector>

#include "gtest/gtest.h"
#include "tidegate/memory/pool.h"
#include "tidegate/tests/fake_cuda/fake_cuda.h"
#include "tidegate/tests/support/gate.h"
#include "tidegate/tests/support/spy_backend.h"
#include "tidegate/tests/support/status_matchers.h"

namespace tidegate::test {
namespace {

// The stand-in refuses to unmap part of a physical allocation, as a real driver does.
class ExtentsTest : public testing::Test {
 protected:
  void TearDown() override {
    for (const Allocation& block : live_) EXPECT_OK(pool_.Free(block));
    Trim();
    EXPECT_EQ(budget_.used(), 0_B);
    EXPECT_EQ(FakeCuda().CurrentUsage().device_bytes, 0);
  }

  Allocation Allocate(Bytes size) {
    return live_.emplace_back(Must(pool_.Allocate(size, stream_)));
  }
  void Free(const Allocation& block) {
    std::erase_if(live_, [&](const Allocation& other) { return other.data() == block.data(); });
    EXPECT_OK(pool_.Free(block));
  }
  Bytes Trim() {
    EXPECT_OK(sync_->HostWait(stream_));
    const Bytes released = Must(pool_.Trim());
    EXPECT_OK(pool_.CheckInvariants());
    return released;
  }
  // Leaves every other 16 MiB of `size` live.
  void FragmentAfterOneLargeBlock(Bytes size) {
    Free(Allocate(size));
    while (pool_.stats().live < size) Allocate(16_MiB);
    const std::vector<Allocation> all = live_;
    for (size_t i = 0; i < all.size(); i += 2) Free(all[i]);
  }
  static int64_t PhysicalAllocations() { return FakeCuda().Calls("cuMemCreate"); }

  std::shared_ptr<SpyBackend> spy_ = std::make_shared<SpyBackend>(
      Must(OpenFakeCuda({.device_memory = (8_GiB).count(), .granularity = (2_MiB).count()})));
  std::shared_ptr<SyncManager> sync_ = SyncManager::Create(spy_, {.polling = Polling::kManual});
  Budget budget_;
  Pool pool_ = Must(Pool::Create(sync_, budget_));
  Stream stream_ = Must(sync_->NewStream("a"));
  std::vector<Allocation> live_;
};

TEST_F(ExtentsTest, AGibibyteOfLargeBlocksTakesAtMost64PhysicalAllocations) {
  for (const Bytes size : {16_MiB, 20_MiB, 33_MiB, Bytes(50'000'000), Bytes(130'000'000), 1_GiB}) {
    const int64_t before = PhysicalAllocations();
    while (pool_.stats().live + size <= 1_GiB) Allocate(size);
    EXPECT_LE(PhysicalAllocations() - before, 64) << size;
    EXPECT_LT(pool_.stats().reserved - pool_.stats().live, 2_MiB) << size;
    while (!live_.empty()) Free(Allocation(live_.back()));
    Trim();
  }
}

TEST_F(ExtentsTest, ALargeBlockGoesBackBesideItsLiveNeighbours) {
  Allocate(1_MiB);
  const Allocation large = Allocate(100_MiB);
  Allocate(1_MiB);
  Free(large);
  // It shares a granule with each neighbour.
  EXPECT_EQ(Trim(), 98_MiB);
}

TEST_F(ExtentsTest, AHoleOfOneGranuleBetweenLargeBlocksGoesBack) {
  Allocate(64_MiB);
  const Allocation small = Allocate(2_MiB);
  Allocate(64_MiB);
  Free(small);
  EXPECT_EQ(Trim(), 2_MiB);
}

TEST_F(ExtentsTest, ASmallBlockAtAFreedBlocksAddressKeepsOnlyItsGranule) {
  const Allocation large = Allocate(128_MiB);
  Free(large);
  EXPECT_EQ(Allocate(1_KiB).data(), large.data());
  Trim();
  EXPECT_EQ(pool_.stats().reserved, 2_MiB);
  EXPECT_EQ(pool_.stats().peak_reserved, 128_MiB);
}

TEST_F(ExtentsTest, AllHolesInAFullDeviceCanBeGivenBack) {
  FragmentAfterOneLargeBlock(8_GiB);
  Allocate(4_GiB);
}

TEST_F(ExtentsTest, ALaterBudgetIsKeptToTheGranule) {
  FragmentAfterOneLargeBlock(1_GiB);
  EXPECT_OK(budget_.SetLimit(512_MiB));
}

TEST_F(ExtentsTest, ALargeBlockThatComesAndGoesIsMappedAgainOnlyOnce) {
  Free(Allocate(128_MiB));
  Free(Allocate(128_MiB));
  const int64_t before = spy_->calls();
  Free(Allocate(128_MiB));
  EXPECT_EQ(spy_->calls(), before);
  EXPECT_EQ(pool_.stats().peak_reserved, 128_MiB);
}

TEST_F(ExtentsTest, ASpentExtentStaysMappedWhileItsWorkRuns) {
  const Allocation large = Allocate(64_MiB);
  Gate gate(*spy_, stream_.handle());
  Free(large);
  EXPECT_EQ(pool_.stats().pending, 0_B);
  const Allocation next = Must(pool_.Allocate(64_MiB, stream_, {.timeout = absl::ZeroDuration()}));
  live_.push_back(next);
  EXPECT_EQ(pool_.stats().reserved, 128_MiB);
  gate.Open();
  ASSERT_OK(sync_->HostWait(stream_));
  EXPECT_EQ(Allocate(1_MiB).data(), large.data());
  EXPECT_EQ(pool_.stats().reserved, 66_MiB);
}

TEST_F(ExtentsTest, ASpentExtentOutlastsWhatItsStreamWaitedForAfterTheFree) {
  const Stream reader = Must(sync_->NewStream("reader"));
  const Allocation large = Allocate(64_MiB);
  Gate gate(*spy_, reader.handle());
  Free(large);
  ASSERT_OK(sync_->HostWait(stream_));
  ASSERT_OK(sync_->Wait(stream_, sync_->Mark(reader)));
  live_.push_back(Must(pool_.Allocate(1_KiB, stream_, {.timeout = absl::ZeroDuration()})));
  EXPECT_EQ(spy_->calls(Call::kUnmap), 0);
}

TEST_F(ExtentsTest, AnotherStreamGetsTheAddressesOfACompleteSpentExtent) {
  const Allocation large = Allocate(64_MiB);
  Free(large);
  ASSERT_OK(sync_->HostWait(stream_));
  const Stream other = Must(sync_->NewStream("other"));
  EXPECT_EQ(live_.emplace_back(Must(pool_.Allocate(64_MiB, other))).data(), large.data());
}

TEST_F(ExtentsTest, ASpentExtentWithUndeclaredUsesStaysWithItsStream) {
  pool_.ExpectUndeclaredUses();
  const Allocation large = Allocate(64_MiB);
  Free(large);
  ASSERT_OK(sync_->HostWait(stream_));
  live_.push_back(Must(pool_.Allocate(64_MiB, Must(sync_->NewStream("other")))));
  live_.push_back(Must(pool_.AllocateSync(64_MiB)));
  EXPECT_EQ(spy_->calls(Call::kUnmap), 0);
  EXPECT_EQ(Allocate(64_MiB).data(), large.data());
}

TEST_F(ExtentsTest, AStreamGetsItsOwnSpentExtentBackWhileAnotherIsBusy) {
  const Stream busy = Must(sync_->NewStream("busy"));
  const Allocation large = Allocate(64_MiB);
  live_.push_back(Must(pool_.Allocate(1_KiB, busy)));
  const Gate gate(*spy_, busy.handle());
  Free(large);
  EXPECT_EQ(Allocate(64_MiB).data(), large.data());
}

TEST_F(ExtentsTest, AMappingThatFailsHalfWayLeavesNothingMapped) {
  // The first of the block's two extents is mapped, and the second is refused.
  spy_->OnNext(Call::kMap, [&](auto forward) {
    spy_->FailNext(Call::kMap, absl::InternalError("no"));
    return forward();
  });
  EXPECT_ERROR(pool_.Allocate(65_MiB, stream_), kInternal, "no");
  EXPECT_EQ(FakeCuda().CurrentUsage().device_bytes, 0);
  EXPECT_EQ(budget_.used(), 0_B);
  Allocate(65_MiB);
}

TEST_F(ExtentsTest, ResumingMapsInExtentsEvenWithinABudget) {
  ASSERT_OK(budget_.SetLimit(1_GiB));
  Allocate(1_GiB);
  ASSERT_OK(pool_.Pause({.keep = false}));
  const int64_t before = PhysicalAllocations();
  ASSERT_OK(pool_.Resume());
  EXPECT_EQ(PhysicalAllocations() - before, 32);
  Free(Allocation(live_[0]));
  Allocate(1_KiB);
  Trim();
  EXPECT_EQ(budget_.used(), 2_MiB);
}

TEST_F(ExtentsTest, RandomRequestsAndTrimsNeverCutAnExtent) {
  std::mt19937 random(testing::UnitTest::GetInstance()->random_seed());
  for (int round = 0; round < 300; ++round) {
    while (pool_.stats().live > 2_GiB) Free(Allocation(live_[random() % live_.size()]));
    Allocate(Bytes(1 + (random() % (uint32_t{1} << (20 + (random() % 10))))));
    if (round % 16 == 0) Trim();
  }
  EXPECT_GT(pool_.stats().shrunk, 0);
}

}  // namespace
}  // namespace tidegate::test
