#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <string>
#include <vector>

#include "gtest/gtest.h"
#include "tidegate/device/host/host_backend.h"
#include "tidegate/device/host/internal/cgroup.h"
#include "tidegate/tests/support/status_matchers.h"

namespace tidegate {
namespace {

using test::Must;

constexpr Bytes kPage = 4_KiB;

Bytes Resident(std::byte* address, Bytes size) {
  std::vector<unsigned char> pages(size / kPage);
  EXPECT_EQ(mincore(address, size.count(), pages.data()), 0);
  return kPage * std::count_if(pages.begin(), pages.end(), [](int page) { return page % 2 == 1; });
}

// The kernel's flags for the mapping around `address`, such as " rd wr hg ".
std::string MappingFlags(const std::byte* address) {
  std::ifstream smaps("/proc/self/smaps");
  bool inside = false;
  for (std::string line; std::getline(smaps, line);) {
    if (const size_t dash = line.find('-'); dash < line.find(' ')) {
      const auto place = reinterpret_cast<uintptr_t>(address);
      inside = std::stoull(line, nullptr, 16) <= place &&
               place < std::stoull(line.substr(dash + 1), nullptr, 16);
    }
    if (inside && line.starts_with("VmFlags:")) return line;
  }
  return "";
}

TEST(HostMemoryTest, BadOptionsAreRefused) {
  for (const Bytes granule : {0_B, 2_KiB, 12_KiB, 2_GiB}) {
    EXPECT_ERROR(OpenHostBackend({.granule = granule}), kInvalidArgument, "power of two");
  }
  for (const int devices : {-1, 0, 1025}) {
    EXPECT_ERROR(OpenHostBackend({.devices = devices}), kInvalidArgument, "1 to 1024");
  }
}

TEST(HostMemoryTest, ReservationIsAlignedToTheGranuleAndNotCounted) {
  for (const Bytes granule : {4_KiB, 64_KiB, 2_MiB, 64_MiB}) {
    const auto backend = Must(OpenHostBackend({.granule = granule, .memory = 0_B}));
    std::byte* const range = Must(backend->Reserve(0, 3 * granule));
    EXPECT_EQ(reinterpret_cast<uintptr_t>(range) % granule.count(), 0);
    EXPECT_OK(backend->Unreserve(0, range, 3 * granule));
  }
}

TEST(HostMemoryTest, UnmappingGivesPagesBackAndLeavesNeighboursAlone) {
  const auto backend = Must(OpenHostBackend());
  std::byte* const range = Must(backend->Reserve(0, 6_MiB));
  std::byte* const middle = range + (2_MiB).count();
  ASSERT_OK(backend->Map(0, range, 6_MiB));
  std::memset(range, 1, (6_MiB).count());
  ASSERT_EQ(Resident(range, 6_MiB), 6_MiB);

  ASSERT_OK(backend->Unmap(0, middle, 2_MiB));
  EXPECT_EQ(Resident(range, 6_MiB), 4_MiB);
  EXPECT_EQ(MappingFlags(middle).find(" rd "), std::string::npos);
  EXPECT_EQ(middle[-1], std::byte{1});
  EXPECT_EQ(middle[(2_MiB).count()], std::byte{1});
}

TEST(HostMemoryTest, EveryMappingAsksForHugePages) {
  if (!std::filesystem::exists("/sys/kernel/mm/transparent_hugepage")) {
    GTEST_SKIP() << "this kernel has no transparent huge pages";
  }
  const auto backend = Must(OpenHostBackend());
  std::byte* const range = Must(backend->Reserve(0, 2_MiB));
  for (int round = 0; round < 2; ++round) {
    ASSERT_OK(backend->Map(0, range, 2_MiB));
    EXPECT_NE(MappingFlags(range).find(" hg"), std::string::npos);
    ASSERT_OK(backend->Unmap(0, range, 2_MiB));
  }
}

TEST(HostMemoryTest, MappedAndPlainMemoryShareEachDevicesLimit) {
  const auto backend = Must(OpenHostBackend({.devices = 2, .memory = 4_MiB}));
  std::byte* const range = Must(backend->Reserve(0, 4_MiB));
  std::byte* const plain = Must(backend->Allocate(0, 1_MiB));
  EXPECT_ERROR(backend->Map(0, range, 4_MiB), kResourceExhausted, "1 MiB of its 4 MiB");
  ASSERT_OK(backend->Free(0, plain, 1_MiB));
  ASSERT_OK(backend->Map(0, range, 4_MiB));
  EXPECT_ERROR(backend->Allocate(0, 1_B), kResourceExhausted, "no room");
  EXPECT_OK(backend->Allocate(1, 4_MiB));
  ASSERT_OK(backend->Unmap(0, range, 4_MiB));
  EXPECT_OK(backend->Allocate(0, 4_MiB));
}

TEST(HostMemoryTest, AbsurdSizesAreRefused) {
  const auto backend = Must(OpenHostBackend());
  EXPECT_ERROR(backend->Allocate(0, Bytes(UINT64_MAX)), kResourceExhausted, "no room");
  for (const Bytes size : {Bytes(UINT64_MAX), Bytes::Unlimited()}) {
    EXPECT_ERROR(backend->Reserve(0, RoundDown(size, 2_MiB)), kResourceExhausted, "cannot reserve");
  }
}

TEST(HostMemoryTest, WrongRangesAreRefusedAndChangeNothing) {
  const auto backend = Must(OpenHostBackend({.granule = kPage}));
  std::byte* const range = Must(backend->Reserve(0, 2 * kPage));
  ASSERT_OK(backend->Map(0, range, kPage));
  *range = std::byte{9};
  EXPECT_ERROR(backend->Map(0, range, 2 * kPage), kInvalidArgument, "already mapped");
  EXPECT_ERROR(backend->Map(0, range + kPage.count(), 2 * kPage), kInvalidArgument, "not inside");
  EXPECT_ERROR(backend->Map(0, range + 1, kPage), kInvalidArgument, "whole units");
  EXPECT_ERROR(backend->Unmap(0, range, 2 * kPage), kInvalidArgument, "not all mapped");
  EXPECT_ERROR(backend->Unreserve(0, range, 2 * kPage), kInvalidArgument, "unmapped first");
  EXPECT_ERROR(backend->Free(0, range, kPage), kInvalidArgument, "not one that");
  EXPECT_EQ(*range, std::byte{9});
}

TEST(HostMemoryTest, WithoutMappingOnlyPlainMemoryWorks) {
  const auto backend = Must(OpenHostBackend({.can_map = false}));
  EXPECT_FALSE(Must(backend->DescribeDevice(0)).can_map);
  EXPECT_ERROR(backend->Reserve(0, 2_MiB), kFailedPrecondition, "Allocate()");
  EXPECT_OK(backend->Allocate(0, 2_MiB));
}

TEST(HostMemoryTest, PinLocksPagesUntilUnpin) {
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
  GTEST_SKIP() << "the sanitizers turn mlock into nothing";
#endif
  const auto backend = Must(OpenHostBackend());
  std::byte* const page = Must(backend->Allocate(0, kPage));
  ASSERT_OK(backend->Pin(page, kPage));
  EXPECT_NE(MappingFlags(page).find(" lo "), std::string::npos);
  ASSERT_OK(backend->Unpin(page, kPage));
  EXPECT_EQ(MappingFlags(page).find(" lo "), std::string::npos);
}

class CgroupTest : public testing::Test {
 protected:
  ~CgroupTest() override { std::filesystem::remove_all(root_); }

  void Write(const std::string& file, const std::string& text) {
    const std::filesystem::path path = root_ + file;
    std::filesystem::create_directories(path.parent_path());
    std::ofstream(path) << text;
  }

  const std::string root_ = testing::TempDir() + "/cgroup_test_root";
};

TEST_F(CgroupTest, NoFilesMeanNoLimit) {
  EXPECT_EQ(internal::CgroupMemoryLimit(root_), Bytes::Unlimited());
}

TEST_F(CgroupTest, LowestLimitOnTheWayUpCounts) {
  Write("/proc/self/cgroup", "0::/a/b:c/d\n");
  Write("/sys/fs/cgroup/a/b:c/d/memory.max", "max\n");
  Write("/sys/fs/cgroup/a/b:c/memory.max", "1048576\n");
  Write("/sys/fs/cgroup/a/memory.max", "2097152\n");
  EXPECT_EQ(internal::CgroupMemoryLimit(root_), 1_MiB);
}

TEST_F(CgroupTest, VersionOneContainerFindsItsLimitAtTheMountPoint) {
  Write("/proc/self/cgroup", "5:cpu:/other\n4:memory:/docker/hidden\n0::/\n");
  Write("/sys/fs/cgroup/memory/memory.limit_in_bytes", "3145728\n");
  EXPECT_EQ(internal::CgroupMemoryLimit(root_), 3_MiB);
}

}  // namespace
}  // namespace tidegate
