// An offloader's own homes: their limits, and their reuse.

#include "tidegate/offload/internal/host/home_allocator.h"

#include <cstdint>
#include <vector>

#include "gtest/gtest.h"
#include "tests/offload/host/helpers.h"
#include "tidegate/device/host/host_backend.h"
#include "tidegate/offload/internal/host/host_store.h"
#include "tidegate/tests/offload/files.h"

namespace tidegate::test {
namespace {

using internal::Home;
using internal::HomeAllocator;
using internal::HostStore;

class HomeAllocatorTest : public testing::Test {
 protected:
  std::shared_ptr<HomeAllocator> Create(const OffloadOptions& options) {
    return Must(HomeAllocator::Create(*runtime_, options));
  }
  static OffloadStats StatsOf(const HomeAllocator& allocator) {
    OffloadStats stats;
    allocator.AddTo(stats);
    return stats;
  }

  ScratchFolder folder_;
  const std::unique_ptr<Runtime> runtime_ = OpenGpu();
};

TEST_F(HomeAllocatorTest, FreedRoomInTheSpillFileIsMergedAndUsedAgain) {
  const auto allocator =
      Create({.pinned_limit = 0_B, .spill_limit = 3 * kPage, .spill_dir = folder_.path()});
  std::vector<Home> homes(3);
  for (Home& home : homes) home = Must(allocator->NewHome(100_B));
  EXPECT_ERROR(allocator->NewHome(1_B), kResourceExhausted, "no tier has room");
  homes[0] = homes[1] = {};
  EXPECT_EQ(StatsOf(*allocator).spilled, kPage);
  const Home merged = Must(allocator->NewHome(2 * kPage));
  EXPECT_EQ(merged.spill, homes[2].spill);
  EXPECT_EQ(merged.offset, 0);
}

TEST_F(HomeAllocatorTest, HomesShareSlabsThatGoBackAfterTheAllocator) {
  auto allocator = Create({});
  const std::ptrdiff_t mappings = CountMappings();
  std::vector<Home> homes(2000);
  for (Home& home : homes) {
    home = Must(allocator->NewHome(100_B));
    ASSERT_TRUE(home.pinned && reinterpret_cast<uintptr_t>(home.memory) % kPage.count() == 0);
  }
  EXPECT_LT(CountMappings(), mappings + 60);
  EXPECT_EQ(StatsOf(*allocator).pinned, 2000 * kPage);
  homes.resize(1);
  EXPECT_EQ(StatsOf(*allocator).pinned, kPage);
  EXPECT_LE(runtime_->arena().stats().reserved, 2_MiB);
  allocator = nullptr;
  homes.clear();
  EXPECT_EQ(runtime_->arena().stats().reserved, 0_B);
}

TEST_F(HomeAllocatorTest, DefaultOffloadersShareOneLimit) {
  const auto first = Create({});
  const auto second = Create({});
  const auto with_own_folder = Create({.spill_dir = folder_.path()});
  const auto with_own_limit = Create({.pinned_limit = 8_MiB});
  const auto store =
      Must(runtime_->Shared<HostStore>([] { return absl::NotFoundError("none is shared"); }));
  EXPECT_EQ(store->memory()->limit(), HostMemoryLimit() / 2);
  const auto others = store->memory()->ForceCharge(store->memory()->limit() - 1_MiB);

  const Home last = Must(first->NewHome(1_MiB));
  EXPECT_NE(last.memory, nullptr);
  EXPECT_FALSE(with_own_folder->NewHomeInMemory(kPage).has_value());
  EXPECT_TRUE(with_own_limit->NewHomeInMemory(kPage).has_value());
  const Home spilled = Must(first->NewHome(kPage));
  EXPECT_NE(spilled.spill, nullptr);
  EXPECT_EQ(Must(second->NewHome(kPage)).spill, spilled.spill);
}

TEST_F(HomeAllocatorTest, AnOffloaderSharesTheLimitAndFileOfMappedHomes) {
  MappedHomes homes({3 * kPage, folder_.path()});
  const auto allocator = Create({.homes = homes});
  const auto in_memory = Must(homes.New(2 * kPage));
  const Home own = Must(allocator->NewHome(kPage));
  EXPECT_NE(own.memory, nullptr);
  const auto on_disk = Must(homes.New(kPage));
  EXPECT_EQ(homes.in_memory(), 2 * kPage);
  EXPECT_EQ(homes.spilled(), kPage);
  const Home spilled = Must(allocator->NewHome(kPage));
  EXPECT_NE(spilled.spill, nullptr);
  EXPECT_EQ(spilled.spill, Must(allocator->HomeOf(on_disk)).spill);
}

TEST_F(HomeAllocatorTest, AMappedHomeStaysPinnedWhileAnyOfItsHomesLives) {
  MappedHomes homes({kPage, folder_.path()});
  const auto allocator = Create({});
  const auto mapped = Must(homes.New(kPage));
  for (int round = 0; round < 2; ++round) {
    const Home first = Must(allocator->HomeOf(mapped));
    EXPECT_TRUE(first.pinned && Must(allocator->HomeOf(mapped)).pinned);
  }
}

TEST(HostLimitTest, ASetWithinAnotherCountsAgainstBoth) {
  const ScratchFolder folder;
  const MappedHomes outer({kPage});
  MappedHomes first({kPage, folder.path()}, outer);
  MappedHomes second({kPage, folder.path()}, outer);
  const std::vector homes = {Must(first.New(kPage)), Must(second.New(kPage))};
  EXPECT_EQ(first.in_memory(), kPage);
  EXPECT_EQ(second.spilled(), kPage);
}

TEST(HostLimitTest, NoLimitExceedsTheHosts) {
  const Bytes limit = HostStore::Create({Bytes::Unlimited()})->memory()->limit();
  EXPECT_GT(limit, 0_B);
  EXPECT_LT(limit, HostMemoryLimit());
}

}  // namespace
}  // namespace tidegate::test
