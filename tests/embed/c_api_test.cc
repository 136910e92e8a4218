// The C interface, as a framework would call it.

#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cmath>
#include <cstring>
#include <deque>
#include <new>
#include <random>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "gtest/gtest.h"
#include "tests/embed/c_api_fixture.h"
#include "tidegate/tests/offload/files.h"
#include "tidegate/tidegate.h"

namespace tidegate::test {
namespace {

void Count(void* counter) { ++*static_cast<int*>(counter); }

TEST_F(CApiTest, ReleasesWaitForOrderOrCompletion) {
  Hold(a_);
  const tg_point point = Mark(a_);
  int ordered = 0;
  int complete = 0;
  EXPECT_TG_OK(tg_release_when_ordered(runtime_, &point, 1, b_, Count, &ordered));
  EXPECT_TG_OK(tg_release_when_complete(runtime_, &point, 1, Count, &complete));
  EXPECT_TG_OK(tg_poll(runtime_));
  EXPECT_EQ(ordered, 0);
  EXPECT_TG_OK(tg_wait(runtime_, b_, point));
  EXPECT_TG_OK(tg_poll(runtime_));
  EXPECT_EQ(ordered, 1);
  EXPECT_EQ(complete, 0);
  EXPECT_TG_ERROR(tg_synchronize(runtime_, b_, 0), TG_TIMEOUT, "stream \"a\" is stuck");
  LetGo();
  EXPECT_TG_OK(tg_host_wait(runtime_, point, -1));
  EXPECT_TG_OK(tg_poll(runtime_));
  EXPECT_EQ(complete, 1);
  tg_sync_stats stats = {sizeof(stats)};
  EXPECT_TG_OK(tg_runtime_stats(runtime_, &stats));
  EXPECT_EQ(stats.waits_issued, 1);
}

TEST_F(CApiTest, FreeCoversEveryStreamThatWasNamed) {
  Hold(b_);
  void* const used = Allocate(256, a_);
  void* const freed_elsewhere = Allocate(256, a_);
  void* const for_any = [this] {
    void* address = nullptr;
    EXPECT_TG_OK(tg_pool_allocate_sync(runtime_, 256, &address));
    return address;
  }();
  EXPECT_TG_OK(tg_pool_use(runtime_, used, b_));
  EXPECT_TG_OK(tg_pool_free(runtime_, used, a_));
  EXPECT_TG_OK(tg_pool_free(runtime_, freed_elsewhere, b_));
  EXPECT_TG_OK(tg_pool_free(runtime_, for_any, b_));
  EXPECT_EQ(PoolStats().pending, 3 * 256);
  EXPECT_EQ(PoolStats().live, 0);
}

TEST_F(CApiTest, SyncAllocationNeverGetsMemoryThatIsStillInUse) {
  Hold(a_);
  void* const busy = Allocate(kGranule, a_);
  EXPECT_TG_OK(tg_pool_free(runtime_, busy, a_));
  void* idle = nullptr;
  for (int round = 0; round < 2; ++round) {
    EXPECT_TG_OK(tg_pool_allocate_sync(runtime_, kGranule, &idle));
    EXPECT_NE(idle, busy);
    EXPECT_TG_OK(tg_pool_free_sync(runtime_, idle));
  }
}

TEST_F(CApiTest, ArenaMemoryIsReusedOnlyAfterItsStreams) {
  Hold(a_);
  void* address = nullptr;
  EXPECT_TG_OK(tg_arena_allocate(runtime_, 100, 4096, &address));
  EXPECT_EQ(reinterpret_cast<uintptr_t>(address) % 4096, 0);
  EXPECT_TG_OK(tg_arena_use(runtime_, address, a_));
  const tg_point forged = 12345;
  EXPECT_TG_ERROR(tg_arena_free(runtime_, address, &forged, 1), TG_INVALID_ARGUMENT,
                  "never issued");
  EXPECT_TG_ERROR(tg_pool_free(runtime_, address, a_), TG_INVALID_ARGUMENT, "runtime's pool");
  EXPECT_TG_OK(tg_arena_free(runtime_, address, nullptr, 0));
  uint64_t released = 1;
  EXPECT_TG_OK(tg_arena_trim(runtime_, &released));
  EXPECT_EQ(released, 0);
  LetGo();
  EXPECT_TG_OK(tg_synchronize(runtime_, a_, -1));
  EXPECT_TG_OK(tg_arena_trim(runtime_, &released));
  EXPECT_GT(released, 0);
}

TEST_F(CApiTest, ThreadsNeverLoseTrackOfAPointer) {
  const auto churn = [this](tg_stream stream, uint32_t seed) {
    std::minstd_rand random(seed);
    std::vector<void*> live(1500);
    for (int step = 0; step < 20'000; ++step) {
      void*& slot = live[random() % live.size()];
      ASSERT_EQ(tg_pool_free(runtime_, slot, stream), TG_OK) << tg_last_error();
      slot = Allocate(random() % 700, stream);
    }
    for (void* address : live) EXPECT_TG_OK(tg_pool_free(runtime_, address, stream));
  };
  std::thread other(churn, a_, 1);
  churn(b_, 2);
  other.join();
  EXPECT_EQ(PoolStats().live, 0);
}

TEST_F(CApiTest, ReleasesThatTheCloseRunsCanCallBackIn) {
  std::pair<tg_runtime*, void*> held = {runtime_, Allocate(256, a_)};
  const tg_point point = Mark(a_);
  const auto release = [](void* user) {
    auto& [runtime, address] = *static_cast<std::pair<tg_runtime*, void*>*>(user);
    EXPECT_TG_OK(tg_pool_free_sync(runtime, std::exchange(address, nullptr)));
  };
  EXPECT_TG_OK(tg_release_when_complete(runtime_, &point, 1, release, &held));
  Reopen({.device = "host"});
  EXPECT_EQ(held.second, nullptr);
}

TEST(CPlanTest, PlansWithNoRuntime) {
  const uint64_t sizes[] = {kGranule, 3 * kGranule};
  const tg_storage storages[] = {0, 1, 2};
  tg_plan_unit units[] = {{&storages[0], 1}, {nullptr, 0, &storages[1], 1}};
  tg_plan_request request = {sizeof(request), sizes, 2, units, 2};
  request.granule = kGranule;
  tg_plan plan = {sizeof(plan)};
  uint8_t resident[3] = {9, 9, 9};
  EXPECT_TG_OK(tg_make_plan(&request, &plan, resident, 3));
  EXPECT_EQ(plan.resident_bytes, 4 * kGranule);
  EXPECT_TRUE(resident[0] == 1 && resident[1] == 1 && resident[2] == 0);
  request.budget = 1;
  EXPECT_TG_OK(tg_make_plan(&request, &plan, nullptr, 0));
  EXPECT_EQ(plan.smallest_budget, 3 * kGranule);

  EXPECT_TG_ERROR(tg_make_plan(nullptr, &plan, nullptr, 0), TG_INVALID_ARGUMENT, "null");
  units[0].reads = &storages[2];
  EXPECT_TG_ERROR(tg_make_plan(&request, &plan, nullptr, 0), TG_INVALID_ARGUMENT, "no storage 2");
  request.granule = 3;
  EXPECT_TG_ERROR(tg_make_plan(&request, &plan, nullptr, 0), TG_INVALID_ARGUMENT, "power of two");
}

TEST_F(CApiTest, ChildOfAForkGetsErrorsAndCanClose) {
  tg_adamw* adamw = nullptr;
  EXPECT_TG_OK(tg_adamw_open(2, &adamw));
  const pid_t child = fork();
  if (child == 0) {
    alarm(60);
    double sum = 0;
    void* address = nullptr;
    const bool refused = tg_adamw_sum_squares(adamw, nullptr, 0, &sum) == TG_FAILED_PRECONDITION &&
                         tg_pool_allocate(runtime_, 1, a_, &address) == TG_FAILED_PRECONDITION &&
                         tg_runtime_close(runtime_) == TG_FAILED_PRECONDITION;
    _exit(refused && tg_adamw_close(adamw) == TG_OK ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
  EXPECT_TG_OK(tg_adamw_close(adamw));
}

TEST_F(CApiTest, CheckerReportsAMissingWait) {
  Reopen({.device = "host", .check = 1});
  void* const logits = Allocate(256, a_);
  Hold(a_);
  EXPECT_TG_OK(tg_declare(runtime_, a_, TG_WRITE, logits, 256, "logits"));
  EXPECT_TG_OK(tg_declare(runtime_, b_, TG_READ, logits, 256, nullptr));
  EXPECT_NE(std::exchange(messages_, "").find("logits"), std::string::npos);
  EXPECT_TG_OK(tg_pool_free(runtime_, logits, b_));
}

TEST_F(CApiTest, GraphKeepsItsMemoryUntilItIsClosed) {
  tg_graph* graph = nullptr;
  EXPECT_TG_OK(tg_graph_begin(runtime_, &a_, 1, &graph));
  void* const captured = Allocate(256, a_);
  EXPECT_TG_OK(tg_graph_end(graph));
  EXPECT_TG_OK(tg_graph_use(graph, b_));
  EXPECT_TG_OK(tg_pool_free(runtime_, captured, a_));
  EXPECT_TG_OK(tg_synchronize(runtime_, b_, -1));
  EXPECT_TG_ERROR(tg_pool_set_budget(runtime_, -1, 1), TG_OUT_OF_MEMORY, "pending");
  EXPECT_TG_OK(tg_graph_close(graph));
  EXPECT_TG_OK(tg_pool_set_budget(runtime_, -1, 1));
  EXPECT_EQ(PoolStats().reserved, 0);
}

TEST_F(CApiTest, OffloadsWeightsFromAFileAndFromMemory) {
  const ScratchFolder folder;
  const std::string in_file = RandomBytes(kGranule, 1);
  const std::string path = folder.Write("weights", "head" + in_file);
  std::string in_memory = RandomBytes(kGranule, 2);
  EXPECT_TG_OK(tg_pool_set_budget(runtime_, -1, kGranule));
  tg_offloader* offloader = nullptr;
  EXPECT_TG_OK(tg_offloader_open(runtime_, nullptr, &offloader));
  const std::array<tg_storage_info, 2> infos = {
      {{sizeof(tg_storage_info), "file", kGranule, path.c_str(), 4},
       {sizeof(tg_storage_info), "memory", kGranule, nullptr, 0, in_memory.data(), 1}}};
  std::array<tg_unit, 2> units{};
  for (size_t i = 0; i < 2; ++i) {
    tg_storage storage = 9;
    EXPECT_TG_OK(tg_offloader_add_storage(offloader, &infos[i], &storage));
    EXPECT_TG_OK(
        tg_offloader_add_unit(offloader, infos[i].name, &storage, 1, nullptr, 0, &units[i]));
  }
  EXPECT_TG_OK(tg_offloader_set_order(offloader, units.data(), nullptr, 2));
  tg_plan plan = {sizeof(plan)};
  EXPECT_TG_OK(tg_offloader_plan(offloader, &plan, nullptr, 0));
  EXPECT_EQ(plan.moved_per_pass, 2 * kGranule);

  tg_lease* lease = nullptr;
  void* address = nullptr;
  EXPECT_TG_OK(tg_lease_open_on_host(offloader, units[0], TG_READ, &lease));
  EXPECT_TG_OK(tg_lease_address(lease, 0, &address));
  EXPECT_EQ(std::memcmp(address, in_file.data(), kGranule), 0);
  EXPECT_TG_OK(tg_lease_close(lease));
  EXPECT_TG_ERROR(tg_lease_close(lease), TG_INVALID_ARGUMENT, "lease was closed");
  EXPECT_TG_OK(tg_lease_open(offloader, units[1], a_, TG_WRITE, &lease));
  EXPECT_TG_OK(tg_lease_address(lease, 1, &address));
  EXPECT_TG_OK(tg_fill(runtime_, a_, address, 'x', kGranule));

  EXPECT_TG_ERROR(tg_runtime_close(runtime_), TG_FAILED_PRECONDITION, "open offloaders");
  EXPECT_TG_ERROR(tg_offloader_close(offloader), TG_FAILED_PRECONDITION, "open leases");
  EXPECT_TG_OK(tg_lease_close(lease));
  const auto close = [](void* open) {
    EXPECT_TG_ERROR(tg_offloader_close(static_cast<tg_offloader*>(open)), TG_FAILED_PRECONDITION,
                    "callback");
  };
  EXPECT_TG_OK(tg_release_when_complete(runtime_, nullptr, 0, close, offloader));
  EXPECT_TG_OK(tg_poll(runtime_));
  EXPECT_TG_OK(tg_offloader_close(offloader));
  EXPECT_TRUE(in_memory == std::string(kGranule, 'x'));
}

TEST_F(CApiTest, OptimizerClipsAndUpdatesOnTheHostAndOnAStream) {
  tg_adamw* adamw = nullptr;
  EXPECT_TG_OK(tg_adamw_open(1, &adamw));
  const std::array<float, 2> gradient = {3, -4};
  double squares = 0;
  EXPECT_TG_OK(tg_adamw_sum_squares(adamw, gradient.data(), 2, &squares));
  EXPECT_EQ(squares, 25);
  for (const bool on_stream : {false, true}) {
    std::array<float, 6> state = {1, 1};
    tg_adamw_update update = {sizeof(update),
                              2,
                              state.data(),
                              gradient.data(),
                              &state[2],
                              &state[4],
                              nullptr,
                              0.1,
                              0.5,
                              0.5,
                              1e-8,
                              0,
                              1,
                              NAN,
                              1};
    EXPECT_TG_ERROR(tg_adamw_step(adamw, &update), TG_OUT_OF_RANGE, "Nothing was updated");
    update.gradient_norm = 5;
    EXPECT_TG_OK(on_stream ? tg_adamw_step_on_stream(adamw, runtime_, a_, &update)
                           : tg_adamw_step(adamw, &update));
    EXPECT_TG_OK(tg_synchronize(runtime_, a_, -1));
    EXPECT_NEAR(state[1], 1.1, 1e-6);
    EXPECT_NEAR(state[3], -0.4, 1e-6);
  }
  EXPECT_TG_OK(tg_adamw_close(adamw));
  EXPECT_EQ(tg_learning_rate_factor(0, 100, 4, 0, 0.1), 0.25);
  EXPECT_EQ(tg_recurrent_depth(3, 6, 2, 8), 4);
}

// A framework's own streams, which are counters: of what was submitted, and of what has finished.
struct Framework {
  struct Queue {
    uint64_t submitted = 0;
    uint64_t finished = 0;
  };
  struct Event {
    const Queue* queue = nullptr;
    uint64_t position = 0;
  };

  tg_backend Table() {
    return {.struct_size = sizeof(tg_backend),
            .context = this,
            .create_event = [](void* self, int32_t, void** event) -> tg_status {
              *event = &static_cast<Framework*>(self)->events.emplace_back();
              return TG_OK;
            },
            .destroy_event = [](void*, int32_t, void*) -> tg_status { return TG_OK; },
            .record_event =
                [](void* self, int32_t, void* event, tg_stream stream) {
                  const auto* queue = static_cast<Queue*>(stream);
                  *static_cast<Event*>(event) = {queue, queue->submitted};
                  ++static_cast<Framework*>(self)->records;
                  return static_cast<Framework*>(self)->record_status;
                },
            .query_event = [](void*, int32_t, void* event, int32_t* complete) -> tg_status {
              *complete = static_cast<Event*>(event)->queue->finished >=
                                  static_cast<Event*>(event)->position
                              ? 1
                              : 0;
              return TG_OK;
            },
            .wait_event = [](void*, int32_t, tg_stream, void*) -> tg_status { return TG_OK; },
            .last_error = [](void*) { return "the framework says no"; },
            .close = [](void* self) { static_cast<Framework*>(self)->closed = true; }};
  }

  std::deque<Event> events;
  int records = 0;
  tg_status record_status = TG_OK;
  bool closed = false;
};

TEST_F(CApiTest, FiveFunctionsGiveAFrameworkTheOrderingService) {
  Framework framework;
  const tg_backend table = framework.Table();
  Reopen({.backend = &table});
  Framework::Queue lazy = {.submitted = 1};
  Framework::Queue eager;
  EXPECT_TG_OK(tg_stream_import(runtime_, -1, &lazy, TG_IMPORT_LAZY));
  const tg_point point = Mark(&lazy);
  EXPECT_EQ(framework.records, 0);
  Mark(&eager);
  EXPECT_EQ(framework.records, 1);

  int released = 0;
  EXPECT_TG_OK(tg_release_when_complete(runtime_, &point, 1, Count, &released));
  EXPECT_TG_OK(tg_poll(runtime_));
  EXPECT_EQ(released, 0);
  lazy.finished = 1;
  EXPECT_TG_OK(tg_poll(runtime_));
  EXPECT_EQ(released, 1);

  void* address = &lazy;
  EXPECT_TG_ERROR(tg_pool_allocate(runtime_, 1, &lazy, &address), TG_UNSUPPORTED, "no allocate");
  EXPECT_EQ(address, nullptr);
  framework.record_status = TG_UNAVAILABLE;
  EXPECT_TG_ERROR(tg_stream_retire(runtime_, &lazy), TG_UNAVAILABLE, "the framework says no");
  framework.record_status = TG_OK;
  EXPECT_TG_OK(tg_stream_retire(runtime_, &lazy));
  EXPECT_TG_ERROR(tg_stream_retire(runtime_, &lazy), TG_NOT_FOUND, "retired");
  Reopen({.device = "host"});
  EXPECT_TRUE(framework.closed);
}

TEST_F(CApiTest, PoolRunsOverAFrameworksOwnMemory) {
  Framework framework;
  tg_backend table = framework.Table();
  table.allocate = [](void*, int32_t, uint64_t size, void** address) -> tg_status {
    *address = operator new(size, std::align_val_t{256});
    return TG_OK;
  };
  const tg_runtime_options options = {.struct_size = sizeof(options), .backend = &table};
  tg_runtime* refused = nullptr;
  EXPECT_TG_ERROR(tg_runtime_open(&options, &refused), TG_INVALID_ARGUMENT, "opposite");
  EXPECT_FALSE(framework.closed);
  table.deallocate = [](void*, int32_t, void* address, uint64_t) -> tg_status {
    operator delete(address, std::align_val_t{256});
    return TG_OK;
  };
  Reopen({.foreign_streams = TG_IMPORT_LAZY, .backend = &table});
  Framework::Queue queue;
  void* const first = Allocate(1000, &queue);
  EXPECT_TG_OK(tg_pool_free(runtime_, first, &queue));
  EXPECT_EQ(Allocate(1000, &queue), first);
  EXPECT_EQ(framework.records, 0);

  // A new stream with the same handle is covered by the free, as any other would be.
  EXPECT_TG_OK(tg_stream_import(runtime_, -1, &queue, TG_IMPORT_LAZY));
  EXPECT_TG_ERROR(tg_stream_import(runtime_, -1, &queue, TG_IMPORT_EAGER), TG_FAILED_PRECONDITION,
                  "known as lazy");
  EXPECT_TG_OK(tg_stream_retire(runtime_, &queue));
  Framework::Queue other;
  Mark(&other);  // It takes the retired stream's slot.
  queue.submitted = 1;
  EXPECT_TG_OK(tg_pool_free(runtime_, first, &queue));
  EXPECT_EQ(PoolStats().pending, 1024);
  queue.finished = 1;
  Reopen({.device = "host"});
}

TEST_F(CApiTest, BadHandlesAndPointersGetAStatus) {
  void* const address = Allocate(1000, a_);
  int on_the_stack = 0;
  EXPECT_TG_ERROR(tg_poll(nullptr), TG_INVALID_ARGUMENT, "runtime is null");
  EXPECT_TG_ERROR(tg_poll(reinterpret_cast<tg_runtime*>(&on_the_stack)), TG_INVALID_ARGUMENT,
                  "never was one");
  EXPECT_TG_ERROR(tg_offloader_close(reinterpret_cast<tg_offloader*>(runtime_)),
                  TG_INVALID_ARGUMENT, "never was one");
  EXPECT_TG_ERROR(tg_pool_allocate(runtime_, 1, a_, nullptr), TG_INVALID_ARGUMENT, "is null");
  EXPECT_TG_ERROR(tg_pool_free(runtime_, &on_the_stack, a_), TG_INVALID_ARGUMENT, "not the start");
  EXPECT_TG_ERROR(tg_pool_free(runtime_, static_cast<char*>(address) + 256, a_),
                  TG_INVALID_ARGUMENT, "not the start");
  EXPECT_NE(tg_pool_free(runtime_, address, &on_the_stack), TG_OK);
  EXPECT_TG_OK(tg_pool_free(runtime_, address, a_));
  EXPECT_TG_ERROR(tg_pool_free(runtime_, address, a_), TG_INVALID_ARGUMENT, "already freed");
  EXPECT_TG_OK(tg_pool_free(runtime_, Allocate(0, a_), a_));
  void* none = nullptr;
  EXPECT_TG_ERROR(tg_pool_allocate(runtime_, UINT64_MAX, a_, &none), TG_OUT_OF_MEMORY,
                  "cannot allocate");
  EXPECT_TG_ERROR(tg_pool_trim(runtime_, 7, nullptr), TG_INVALID_ARGUMENT, "no device 7");
  EXPECT_TG_ERROR(tg_release_when_complete(runtime_, nullptr, 1, Count, nullptr),
                  TG_INVALID_ARGUMENT, "is null");
  EXPECT_TG_ERROR(tg_release_when_complete(runtime_, nullptr, 0, nullptr, nullptr),
                  TG_INVALID_ARGUMENT, "is null");
  EXPECT_TG_ERROR(tg_host_wait(runtime_, 0, NAN), TG_INVALID_ARGUMENT, "not a number");
  EXPECT_TG_ERROR(tg_stream_import(runtime_, -1, a_, 2), TG_INVALID_ARGUMENT, "does not know");

  tg_runtime* const closed = runtime_;
  Reopen({.device = "host"});
  EXPECT_TG_ERROR(tg_runtime_close(closed), TG_INVALID_ARGUMENT, "was closed");
}

TEST_F(CApiTest, ShorterStructsWorkAndLongerOnesAreRefused) {
  // All that follows the budget is not the caller's to read or write.
  tg_runtime_options older;
  std::memset(&older, 0xFF, sizeof(older));
  older.struct_size = offsetof(tg_runtime_options, host_budget);
  older.device = "host";
  older.budget = 0;
  tg_runtime* runtime = nullptr;
  EXPECT_TG_OK(tg_runtime_open(&older, &runtime));
  tg_memory_stats stats = {offsetof(tg_memory_stats, pending), 7, 7};
  EXPECT_TG_OK(tg_pool_stats(runtime, -1, &stats));
  EXPECT_EQ(stats.live, 0);
  EXPECT_EQ(stats.pending, 7);
  EXPECT_TG_OK(tg_runtime_close(runtime));

  older.struct_size = sizeof(older) + 8;
  EXPECT_TG_ERROR(tg_runtime_open(&older, &runtime), TG_UNSUPPORTED, "newer header");
  EXPECT_EQ(runtime, nullptr);
  older.struct_size = 0;
  EXPECT_TG_ERROR(tg_runtime_open(&older, &runtime), TG_INVALID_ARGUMENT,
                  "sizeof(tg_runtime_options)");
}

TEST_F(CApiTest, ExceptionsStopAtTheBoundary) {
  Framework framework;
  tg_backend table = framework.Table();
  table.identify_stream = [](void*, int32_t, tg_stream, uint64_t*) -> tg_status {
    throw std::bad_alloc();
  };
  Reopen({.backend = &table});
  EXPECT_TG_ERROR(tg_stream_import(runtime_, -1, &framework, TG_IMPORT_LAZY), TG_OUT_OF_MEMORY,
                  "out of memory");
  Reopen({.device = "host"});
}

}  // namespace
}  // namespace tidegate::test
