// What a framework's allocator needs of the C interface beyond allocating and freeing.

#include <vector>

#include "tests/embed/c_api_fixture.h"

namespace tidegate::test {
namespace {

class CPoolTest : public CApiTest {
 protected:
  static void Append(void* blocks, const tg_block* block) {
    static_cast<std::vector<tg_block>*>(blocks)->push_back(*block);
  }

  void* New(uint64_t size, tg_stream stream) {
    void* address = nullptr;
    EXPECT_TG_OK(tg_pool_allocate(runtime_, size, stream, &address));
    return address;
  }
  uint64_t WaitsIssued() {
    tg_sync_stats stats = {.struct_size = sizeof(stats)};
    EXPECT_TG_OK(tg_runtime_stats(runtime_, &stats));
    return stats.waits_issued;
  }
};

TEST_F(CPoolTest, UseDoesNotWaitForWorkThatWasQueuedAfterTheAllocation) {
  for (int round = 0; round < 4; ++round) {
    void* const block = New(kGranule, a_);
    Hold(a_);
    EXPECT_TG_OK(tg_pool_use(runtime_, block, b_));
    ASSERT_EQ(WaitsIssued(), 0);
    EXPECT_TG_OK(tg_synchronize(runtime_, b_, -1));
    EXPECT_TG_OK(tg_pool_free(runtime_, block, a_));
    LetGo();
    EXPECT_TG_OK(tg_synchronize(runtime_, a_, -1));
  }
}

TEST_F(CPoolTest, NeitherRecordingAStreamNorFreeingOnItAddsAWait) {
  Hold(a_);
  EXPECT_TG_OK(tg_pool_free(runtime_, New(kGranule, a_), a_));
  void* const block = New(kGranule, a_);
  EXPECT_TG_OK(tg_pool_record_stream(runtime_, block, -1, b_));
  EXPECT_TG_OK(tg_pool_free(runtime_, block, b_));
  EXPECT_EQ(WaitsIssued(), 0);
  EXPECT_EQ(PoolStats().pending, kGranule);
  EXPECT_TG_ERROR(tg_pool_record_stream(runtime_, block, -1, b_), TG_INVALID_ARGUMENT, "freed");
}

TEST_F(CPoolTest, FiguresAndBlocksFollowTheAlignmentAndThePoolsGranule) {
  Reopen({.device = "host",
          .budget = 1 << 20,
          .granule = 4096,
          .alignment = 512,
          .pool_granule = kGranule});
  void* const gone = New(1, a_);
  void* const kept = New(600, a_);
  EXPECT_TG_OK(tg_pool_free_sync(runtime_, gone));
  const tg_memory_stats stats = PoolStats();
  EXPECT_EQ(stats.live, 600);
  EXPECT_EQ(stats.allocated, 1024);
  EXPECT_EQ(stats.peak_allocated, 1536);
  EXPECT_EQ(stats.total_requested, 601);
  EXPECT_EQ(stats.live_blocks, 1);
  EXPECT_EQ(stats.peak_live_blocks, 2);
  EXPECT_EQ(stats.reserved, kGranule);
  EXPECT_EQ(stats.budget, 1 << 20);

  tg_allocation_info info = {.struct_size = sizeof(info)};
  EXPECT_TG_OK(tg_pool_find(runtime_, kept, &info));
  EXPECT_EQ(info.size, 600);
  EXPECT_EQ(info.number, 2);
  EXPECT_TG_ERROR(tg_pool_find(runtime_, gone, &info), TG_INVALID_ARGUMENT, "freed");
  void* start = nullptr;
  uint64_t size = 0;
  EXPECT_TG_OK(tg_pool_range(runtime_, -1, &start, &size));
  EXPECT_EQ(start, gone);

  std::vector<tg_block> blocks;
  EXPECT_TG_OK(tg_pool_blocks(runtime_, -1, Append, &blocks));
  ASSERT_EQ(blocks.size(), 3);
  EXPECT_EQ(blocks[0].state, TG_BLOCK_FREE);
  EXPECT_EQ(blocks[1].state, TG_BLOCK_LIVE);
  EXPECT_EQ(blocks[1].address, kept);
  EXPECT_EQ(blocks[1].stream, a_);
  EXPECT_EQ(blocks[2].size, kGranule - 1536);
  EXPECT_TG_OK(tg_pool_free_sync(runtime_, kept));
}

TEST_F(CPoolTest, ABadAlignmentOrGranuleIsNamed) {
  tg_runtime* runtime = nullptr;
  tg_runtime_options options = {.struct_size = sizeof(options), .device = "host", .alignment = 300};
  EXPECT_TG_ERROR(tg_runtime_open(&options, &runtime), TG_INVALID_ARGUMENT, "alignment");
  options.alignment = 0;
  options.pool_granule = 4096;
  EXPECT_TG_ERROR(tg_runtime_open(&options, &runtime), TG_INVALID_ARGUMENT, "granule");
}

TEST_F(CPoolTest, GraphsShareTheirTemporaries) {
  std::vector<tg_graph*> graphs(3);
  for (tg_graph*& graph : graphs) {
    EXPECT_TG_OK(graphs[0] == nullptr ? tg_graph_begin(runtime_, &a_, 1, &graph)
                                      : tg_graph_begin_sharing(graphs[0], &a_, 1, &graph));
    for (int i = 0; i < 10; ++i) EXPECT_TG_OK(tg_pool_free(runtime_, New(kGranule, a_), a_));
    EXPECT_TG_OK(tg_graph_end(graph));
  }
  EXPECT_EQ(PoolStats().peak_reserved, kGranule);
  for (tg_graph* graph : graphs) EXPECT_TG_OK(tg_graph_close(graph));
}

TEST_F(CPoolTest, APrivatePoolKeepsItsMemoryUntilItIsClosed) {
  tg_private_pool* pool = nullptr;
  void* address = nullptr;
  EXPECT_TG_OK(tg_private_pool_open(runtime_, a_, &pool));
  EXPECT_TG_OK(tg_private_pool_allocate(pool, kGranule, 0, &address));
  EXPECT_TG_ERROR(tg_private_pool_close(pool), TG_FAILED_PRECONDITION, "live");
  EXPECT_TG_ERROR(tg_runtime_close(runtime_), TG_FAILED_PRECONDITION, "private pools");
  EXPECT_TG_OK(tg_pool_free_sync(runtime_, address));
  EXPECT_TG_OK(tg_private_pool_allocate_at(pool, address, 1));
  std::vector<tg_block> blocks;
  EXPECT_TG_OK(tg_private_pool_blocks(pool, Append, &blocks));
  EXPECT_EQ(blocks.size(), 2);
  EXPECT_TG_OK(tg_pool_free_sync(runtime_, address));

  uint64_t released = 1;
  EXPECT_TG_OK(tg_pool_trim(runtime_, -1, &released));
  EXPECT_EQ(released, 0);
  EXPECT_TG_OK(tg_private_pool_close(pool));
  EXPECT_TG_OK(tg_pool_trim(runtime_, -1, &released));
  EXPECT_EQ(released, kGranule);
}

TEST_F(CApiTest, BlocksUpToTheSmallLimitStayTogether) {
  EXPECT_TG_OK(tg_pool_set_small_limit(runtime_, -1, 1024));
  EXPECT_EQ(tg_pool_set_small_limit(runtime_, -1, kGranule), TG_INVALID_ARGUMENT);
  std::vector<void*> small;
  std::vector<void*> larger;
  for (int i = 0; i < 16; ++i) {
    small.push_back(Allocate(1024, a_));
    for (int j = 0; j < 8; ++j) larger.push_back(Allocate(kGranule / 8, a_));
  }
  for (void* block : larger) EXPECT_TG_OK(tg_pool_free(runtime_, block, a_));
  EXPECT_TG_OK(tg_synchronize(runtime_, a_, -1));
  EXPECT_TG_OK(tg_pool_trim(runtime_, -1, nullptr));
  EXPECT_EQ(PoolStats().reserved, kGranule);
  for (void* block : small) EXPECT_TG_OK(tg_pool_free(runtime_, block, a_));
}

}  // namespace
}  // namespace tidegate::test
