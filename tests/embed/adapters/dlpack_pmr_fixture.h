// A runtime of the C interface with two streams, whose checker fails the test on any race.

#ifndef TIDEGATE_TESTS_EMBED_ADAPTERS_DLPACK_PMR_FIXTURE_H_
#define TIDEGATE_TESTS_EMBED_ADAPTERS_DLPACK_PMR_FIXTURE_H_

#include <atomic>
#include <cstring>
#include <string>
#include <utility>

#include "gtest/gtest.h"
#include "tidegate/tidegate.h"

#define EXPECT_TG_OK(call) EXPECT_EQ(call, TG_OK) << tg_last_error()

namespace tidegate::test {

class CheckedRuntimeTest : public testing::Test {
 protected:
  static constexpr uint64_t kBudget = 8 << 20;

  // The test's environment puts the stand-in first on the search path.
  explicit CheckedRuntimeTest(const char* device) {
    const tg_message_callback fail = [](void*, const char* message) { ADD_FAILURE() << message; };
    const tg_runtime_options options = {.struct_size = sizeof(options),
                                        .device = device,
                                        .budget = kBudget,
                                        .host_budget = kBudget,
                                        .polling = TG_POLLING_MANUAL,
                                        .check = 1,
                                        .on_race = fail,
                                        .on_warning = fail};
    EXPECT_TG_OK(tg_runtime_open(&options, &runtime_));
    a_ = NewStream();
    b_ = NewStream();
  }
  ~CheckedRuntimeTest() override { Close(); }

  void Close() {
    LetGo();
    if (runtime_ == nullptr) return;
    EXPECT_TG_OK(tg_runtime_close(std::exchange(runtime_, nullptr)));
  }

  tg_stream NewStream(int32_t device = -1) {
    tg_stream stream = nullptr;
    EXPECT_TG_OK(tg_stream_create(runtime_, device, nullptr, &stream));
    return stream;
  }

  // The stream's later work waits for LetGo().
  void Hold(tg_stream stream) {
    held_ = true;
    const auto wait = [](void* held) { static_cast<std::atomic<bool>*>(held)->wait(true); };
    EXPECT_TG_OK(tg_run_on_stream(runtime_, stream, wait, &held_));
  }
  void LetGo() {
    held_ = false;
    held_.notify_all();
  }
  void Finish(tg_stream stream) {
    LetGo();
    EXPECT_TG_OK(tg_synchronize(runtime_, stream, -1));
    EXPECT_TG_OK(tg_poll(runtime_));
  }

  static testing::AssertionResult Fails(tg_status got, tg_status wanted, const char* text) {
    if (got == wanted && std::strstr(tg_last_error(), text) != nullptr)
      return testing::AssertionSuccess();
    return testing::AssertionFailure() << "status " << got << ": " << tg_last_error();
  }

  std::atomic<bool> held_ = false;
  tg_runtime* runtime_ = nullptr;
  tg_stream a_ = nullptr;
  tg_stream b_ = nullptr;
};

}  // namespace tidegate::test

#endif  // TIDEGATE_TESTS_EMBED_ADAPTERS_DLPACK_PMR_FIXTURE_H_
