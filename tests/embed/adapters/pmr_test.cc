#include "tidegate/adapters/pmr.h"

#include <cstdint>
#include <vector>

#include "tidegate/tests/embed/adapters/dlpack_pmr_fixture.h"

namespace tidegate::test {
namespace {

class PmrTest : public CheckedRuntimeTest {
 protected:
  PmrTest() : CheckedRuntimeTest("cuda:0") {}

  uint64_t Live() {
    tg_memory_stats stats = {sizeof(stats)};
    EXPECT_TG_OK(tg_arena_stats(runtime_, &stats));
    return stats.live;
  }
};

TEST_F(PmrTest, MemoryThatAVectorOutgrewLastsUntilItsCopyEndsOnAnyListedStream) {
  constexpr size_t kSize = 4096;
  const std::vector<tg_stream> streams = {a_, b_, NewStream(), NewStream(), NewStream()};
  PinnedResource pinned(runtime_, streams);
  for (tg_stream stream : streams) {
    void* on_device = nullptr;
    EXPECT_TG_OK(tg_pool_allocate(runtime_, kSize, stream, &on_device));
    std::pmr::vector<uint8_t> source(kSize, 7, &pinned);
    const void* const outgrown = source.data();
    Hold(stream);
    EXPECT_TG_OK(tg_copy(runtime_, stream, on_device, outgrown, kSize));
    source.resize(2 * kSize);

    std::pmr::vector<uint8_t> next(kSize, 9, &pinned);
    EXPECT_NE(next.data(), outgrown);
    EXPECT_TG_OK(tg_copy(runtime_, stream, next.data(), on_device, kSize));
    Finish(stream);
    EXPECT_TRUE(next == std::pmr::vector<uint8_t>(kSize, 7));
    EXPECT_TG_OK(tg_pool_free(runtime_, on_device, stream));
  }
  EXPECT_EQ(Live(), 0);
}

TEST_F(PmrTest, GivesDistinctAlignedMemoryEvenForNoBytes) {
  PinnedResource pinned(runtime_, {});
  for (const size_t alignment : {1, 64, 8192}) {
    void* const first = pinned.allocate(0, alignment);
    void* const second = pinned.allocate(0, alignment);
    EXPECT_NE(first, second);
    EXPECT_EQ(reinterpret_cast<uintptr_t>(second) % alignment, 0);
    EXPECT_GT(Live(), 0);
    for (void* const address : {first, second}) pinned.deallocate(address, 0, alignment);
  }
  EXPECT_EQ(Live(), 0);
  EXPECT_FALSE(pinned.is_equal(PinnedResource(runtime_, {a_})));
}

TEST_F(PmrTest, ReportsAFullBudgetANullRuntimeAndADoubleFree) {
  PinnedResource pinned(runtime_, {a_});
  EXPECT_THROW(std::pmr::vector<char>(2 * kBudget, &pinned), std::bad_alloc);
  PinnedResource broken(nullptr, {});
  EXPECT_THROW(std::pmr::vector<char>(1, &broken), std::runtime_error);

  void* const address = pinned.allocate(8);
  pinned.deallocate(address, 8);
  testing::internal::CaptureStderr();
  pinned.deallocate(address, 8);
  EXPECT_NE(testing::internal::GetCapturedStderr().find("already freed"), std::string::npos);
}

}  // namespace
}  // namespace tidegate::test
