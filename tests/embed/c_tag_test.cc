// Tags, which can be paused, through the C interface.

#include <algorithm>
#include <vector>

#include "tests/embed/c_api_fixture.h"

namespace tidegate::test {
namespace {

class CTagTest : public CApiTest {
 protected:
  void* Filled(const char* tag, uint64_t size, uint8_t value) {
    void* address = nullptr;
    EXPECT_TG_OK(tg_tag_create(runtime_, -1, tag));
    EXPECT_TG_OK(tg_tag_allocate(runtime_, tag, size, a_, &address));
    EXPECT_TG_OK(tg_fill(runtime_, a_, address, value, size));
    return address;
  }
  // The host backend's memory can be read in place.
  static bool Holds(const void* address, uint64_t size, uint8_t value) {
    const auto* const bytes = static_cast<const uint8_t*>(address);
    return std::all_of(bytes, bytes + size, [=](uint8_t byte) { return byte == value; });
  }
  tg_status Pause(const char* tag, int32_t contents = TG_CONTENTS_KEEP, double timeout = -1) {
    return tg_tag_pause(runtime_, -1, tag, contents, nullptr, 0, timeout);
  }
  tg_tag_info Describe(const char* tag) {
    tg_tag_info info = {.struct_size = sizeof(info)};
    EXPECT_TG_OK(tg_tag_describe(runtime_, -1, tag, &info));
    return info;
  }
  tg_memory_stats Stats(const char* tag) {
    tg_memory_stats stats = {.struct_size = sizeof(stats)};
    EXPECT_TG_OK(tg_tag_stats(runtime_, -1, tag, &stats));
    return stats;
  }
};

TEST_F(CTagTest, TagsShareTheBudgetAndArePausedApart) {
  void* const weights = Filled("weights", 16 * kGranule, 1);
  void* const cache = Filled("cache", 48 * kGranule, 2);
  void* other = nullptr;
  EXPECT_TG_ERROR(tg_pool_allocate(runtime_, 1, a_, &other), TG_OUT_OF_MEMORY, "\"cache\" 3 MiB");

  EXPECT_TG_OK(Pause("cache", TG_CONTENTS_DROP));
  EXPECT_EQ(Describe("cache").saved, 0);
  EXPECT_EQ(Describe("weights").paused, 0);
  EXPECT_TG_OK(Pause("weights"));
  EXPECT_EQ(Describe("weights").paused, 1);
  EXPECT_EQ(Describe("weights").saved, 16 * kGranule);
  EXPECT_EQ(Describe("weights").start, weights);
  EXPECT_EQ(Stats("weights").reserved, 0);
  EXPECT_EQ(Stats("weights").live, 16 * kGranule);
  EXPECT_TG_ERROR(tg_tag_allocate_sync(runtime_, "cache", 1, &other), TG_FAILED_PRECONDITION,
                  "tag \"cache\": the memory is paused");

  other = Allocate(64 * kGranule, b_);
  EXPECT_TG_ERROR(tg_tag_resume(runtime_, -1, "weights", -1), TG_OUT_OF_MEMORY, "cannot resume");
  EXPECT_TG_OK(tg_pool_free(runtime_, other, b_));
  for (const char* tag : {"weights", "cache"}) EXPECT_TG_OK(tg_tag_resume(runtime_, -1, tag, -1));
  EXPECT_TRUE(Holds(weights, 16 * kGranule, 1));
  for (void* address : {weights, cache}) EXPECT_TG_OK(tg_pool_free(runtime_, address, a_));
}

TEST_F(CTagTest, ThePoolsFunctionsTakeTaggedMemory) {
  void* const block = Filled("weights", 1000, 1);
  tg_allocation_info info = {.struct_size = sizeof(info)};
  EXPECT_TG_OK(tg_pool_find(runtime_, block, &info));
  EXPECT_EQ(info.size, 1000);
  EXPECT_EQ(PoolStats().live, 0);

  Hold(b_);
  const tg_point held = Mark(b_);
  EXPECT_TG_ERROR(tg_tag_pause(runtime_, -1, "weights", TG_CONTENTS_KEEP, &held, 1, 0), TG_TIMEOUT,
                  "cannot pause");
  EXPECT_TG_OK(tg_pool_use(runtime_, block, b_));
  EXPECT_TG_OK(tg_pool_record_stream(runtime_, block, -1, b_));
  EXPECT_TG_OK(tg_fill(runtime_, b_, block, 2, 1000));
  EXPECT_TG_OK(tg_synchronize(runtime_, a_, -1));
  EXPECT_EQ(Pause("weights", TG_CONTENTS_KEEP, 0), TG_TIMEOUT);
  LetGo();
  EXPECT_TG_OK(Pause("weights"));

  EXPECT_TG_OK(tg_pool_free_sync(runtime_, block));
  EXPECT_TG_OK(tg_tag_trim(runtime_, -1, "weights", nullptr));
  EXPECT_EQ(Describe("weights").saved, 0);
  EXPECT_EQ(Stats("weights").live, 0);
}

TEST_F(CTagTest, APrivatePoolOfATagIsPausedWithIt) {
  EXPECT_TG_OK(tg_tag_create(runtime_, -1, "graphs"));
  tg_private_pool* pool = nullptr;
  EXPECT_TG_OK(tg_tag_private_pool_open(runtime_, "graphs", a_, &pool));
  void* workspace = nullptr;
  EXPECT_TG_OK(tg_private_pool_allocate(pool, kGranule, 0, &workspace));
  std::fill_n(static_cast<uint8_t*>(workspace), kGranule, 3);
  EXPECT_TG_OK(tg_pool_free_sync(runtime_, workspace));
  std::vector<tg_block> blocks;
  const auto append = [](void* all, const tg_block* block) {
    static_cast<std::vector<tg_block>*>(all)->push_back(*block);
  };
  EXPECT_TG_OK(tg_tag_blocks(runtime_, -1, "graphs", append, &blocks));
  ASSERT_EQ(blocks.size(), 1);
  EXPECT_EQ(blocks[0].address, workspace);

  EXPECT_TG_OK(Pause("graphs"));
  EXPECT_EQ(Stats("graphs").reserved, 0);
  EXPECT_TG_OK(tg_tag_resume(runtime_, -1, "graphs", -1));
  EXPECT_TRUE(Holds(workspace, kGranule, 3));
  EXPECT_TG_OK(tg_private_pool_close(pool));
}

TEST_F(CTagTest, BadArgumentsAreNamed) {
  EXPECT_TG_ERROR(tg_tag_create(runtime_, -1, nullptr), TG_INVALID_ARGUMENT, "null");
  EXPECT_TG_ERROR(tg_tag_create(runtime_, -1, ""), TG_INVALID_ARGUMENT, "empty");
  EXPECT_TG_ERROR(tg_tag_create(runtime_, 9, "cache"), TG_INVALID_ARGUMENT, "no device 9");
  EXPECT_TG_OK(tg_tag_create(runtime_, -1, "cache"));
  EXPECT_TG_ERROR(Pause("cash"), TG_NOT_FOUND, "no tag \"cash\"");
  EXPECT_TG_ERROR(Pause(nullptr), TG_INVALID_ARGUMENT, "null");
  EXPECT_TG_ERROR(Pause("cache", 2), TG_INVALID_ARGUMENT, "contents");
  const tg_point never = ~tg_point{0};
  EXPECT_TG_ERROR(tg_tag_pause(runtime_, -1, "cache", TG_CONTENTS_KEEP, &never, 1, -1),
                  TG_INVALID_ARGUMENT, "issued");
  EXPECT_EQ(Describe("cache").paused, 0);
}

}  // namespace
}  // namespace tidegate::test
