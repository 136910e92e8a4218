// A runtime with two streams and manual polling, through the C interface.

#ifndef TIDEGATE_TESTS_EMBED_C_API_FIXTURE_H_
#define TIDEGATE_TESTS_EMBED_C_API_FIXTURE_H_

#include <atomic>
#include <cstring>
#include <string>

#include "gtest/gtest.h"
#include "tidegate/tidegate.h"

#define EXPECT_TG_OK(call) EXPECT_EQ(call, TG_OK) << tg_last_error()
#define EXPECT_TG_ERROR(call, status, text)                                    \
  do {                                                                         \
    EXPECT_EQ(call, status);                                                   \
    EXPECT_NE(std::strstr(tg_last_error(), text), nullptr) << tg_last_error(); \
  } while (false)

namespace tidegate::test {

inline constexpr uint64_t kGranule = 64 << 10;

class CApiTest : public testing::Test {
 protected:
  CApiTest() { Open({.device = "host", .budget = 64 * kGranule, .granule = kGranule}); }
  ~CApiTest() override { Close(); }

  void Open(tg_runtime_options options) {
    options.struct_size = sizeof(options);
    options.polling = TG_POLLING_MANUAL;
    options.on_race = options.on_warning = [](void* all, const char* message) {
      static_cast<std::string*>(all)->append(message);
    };
    options.user = &messages_;
    ASSERT_EQ(tg_runtime_open(&options, &runtime_), TG_OK) << tg_last_error();
    if (options.backend != nullptr) return;
    EXPECT_TG_OK(tg_stream_create(runtime_, -1, "a", &a_));
    EXPECT_TG_OK(tg_stream_create(runtime_, 0, nullptr, &b_));
  }
  void Close() {
    LetGo();
    EXPECT_TG_OK(tg_runtime_close(runtime_));
    EXPECT_EQ(messages_, "");
  }
  void Reopen(const tg_runtime_options& options) {
    Close();
    Open(options);
  }

  void Hold(tg_stream stream) {
    held_ = true;
    EXPECT_TG_OK(tg_run_on_stream(
        runtime_, stream, [](void* held) { static_cast<std::atomic<bool>*>(held)->wait(true); },
        &held_));
  }
  void LetGo() {
    held_ = false;
    held_.notify_all();
  }

  void* Allocate(uint64_t size, tg_stream stream) {
    void* address = nullptr;
    EXPECT_TG_OK(tg_pool_allocate(runtime_, size, stream, &address));
    return address;
  }
  tg_point Mark(tg_stream stream) {
    tg_point point = 0;
    EXPECT_TG_OK(tg_mark(runtime_, stream, &point));
    return point;
  }
  tg_memory_stats PoolStats() {
    tg_memory_stats stats = {sizeof(stats)};
    EXPECT_TG_OK(tg_pool_stats(runtime_, -1, &stats));
    return stats;
  }

  std::string messages_;
  std::atomic<bool> held_ = false;
  tg_runtime* runtime_ = nullptr;
  tg_stream a_ = nullptr;
  tg_stream b_ = nullptr;
};

}  // namespace tidegate::test

#endif  // TIDEGATE_TESTS_EMBED_C_API_FIXTURE_H_
