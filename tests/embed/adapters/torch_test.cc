#include "tidegate/adapters/torch.h"

#include <cstdlib>
#include <functional>
#include <stdexcept>
#include <string>
#include <type_traits>

#include "gtest/gtest.h"
#include "tidegate/tests/embed/adapters/torch_cccl_fixture.h"

namespace tidegate::test {
namespace {

// What CUDAPluggableAllocator casts the functions' addresses to.
static_assert(std::is_same_v<decltype(tg_torch_alloc), void*(size_t, int, CUstream)>);
static_assert(std::is_same_v<decltype(tg_torch_free), void(void*, size_t, int, CUstream)>);
static_assert(std::is_same_v<decltype(tg_torch_record_stream), void(void*, CUstream)>);
static_assert(std::is_same_v<decltype(tg_torch_empty_cache), void()>);
static_assert(std::is_same_v<decltype(tg_torch_set_memory_fraction), void(double, int)>);

testing::AssertionResult Raises(const std::string& part, const std::function<void()>& call) {
  try {
    call();
  } catch (const std::runtime_error& error) {
    if (std::string(error.what()).find(part) != std::string::npos) {
      return testing::AssertionSuccess();
    }
    return testing::AssertionFailure() << error.what();
  }
  return testing::AssertionFailure() << "nothing was thrown";
}

class TorchTest : public CudaAdapterTest {
 protected:
  TorchTest() { EXPECT_EQ(tg_torch_attach(runtime_), TG_OK) << tg_last_error(); }

  // Frees a tensor that a held stream has yet to read, and fills the next one.
  bool SlowReaderSeesItsData(CUstream owner, bool record_stream) {
    void* const copy = tg_torch_alloc(kSize, 0, side_);
    void* const source = tg_torch_alloc(kSize, 0, owner);
    Fill(owner, source, 1);
    Gate(side_);
    EXPECT_EQ(tg_copy(runtime_, side_, copy, source, kSize), TG_OK);
    if (record_stream) tg_torch_record_stream(source, side_);
    tg_torch_free(source, kSize, 0, owner);
    void* const next = tg_torch_alloc(kSize, 0, owner);
    Fill(owner, next, 2);
    OpenGate();
    const bool intact = Holds(side_, copy, 1);
    tg_torch_free(next, kSize, 0, owner);
    tg_torch_free(copy, kSize, 0, side_);
    return intact;
  }
};

TEST_F(TorchTest, RecordStreamKeepsMemoryForASlowReader) {
  EXPECT_TRUE(SlowReaderSeesItsData(main_, true));
}

TEST_F(TorchTest, RecordStreamKeepsTheDefaultStreamsMemoryToo) {
  EXPECT_TRUE(SlowReaderSeesItsData(nullptr, true));
}

TEST_F(TorchTest, WithoutRecordStreamTheReaderSeesTheNextTensor) {
  EXPECT_FALSE(SlowReaderSeesItsData(main_, false));
}

TEST_F(TorchTest, EachDeviceHasItsOwnPoolAndDefaultStream) {
  tg_runtime* const second = Open("cuda:1");
  ASSERT_EQ(tg_torch_attach(second), TG_OK);
  tg_stream other = nullptr;
  ASSERT_EQ(tg_stream_create(second, -1, "other", &other), TG_OK);
  void* const tensor = tg_torch_alloc(kSize, 1, nullptr);
  EXPECT_EQ(Stats(runtime_).live, 0);
  EXPECT_EQ(Stats(second).live, kSize);
  EXPECT_TRUE(Raises("cuda:1", [&] { tg_torch_record_stream(tensor, side_); }));

  const auto wait = [](void* open) { static_cast<std::atomic<bool>*>(open)->wait(false); };
  ASSERT_EQ(tg_run_on_stream(second, other, wait, &open_), TG_OK);
  tg_torch_record_stream(tensor, static_cast<CUstream>(other));
  tg_torch_free(tensor, kSize, 1, nullptr);
  EXPECT_EQ(Stats(second).pending, kSize);
}

TEST_F(TorchTest, AFullBudgetIsThrownInPyTorchsWords) {
  EXPECT_TRUE(Raises("CUDA out of memory.", [&] { tg_torch_alloc(kBudget + 1, 0, main_); }));
  tg_torch_set_memory_fraction(0, 0);
  EXPECT_TRUE(Raises("CUDA out of memory.", [&] { tg_torch_alloc(1, 0, main_); }));
  tg_torch_set_memory_fraction(0.5, 0);
  tg_torch_free(tg_torch_alloc(2 * kBudget, 0, main_), 2 * kBudget, 0, main_);
  EXPECT_TRUE(Raises("from 0 to 1", [] { tg_torch_set_memory_fraction(-1, 0); }));
}

TEST_F(TorchTest, EmptyingTheCacheGivesMemoryBack) {
  tg_torch_free(tg_torch_alloc(kSize, 0, main_), kSize, 0, main_);
  ASSERT_EQ(tg_synchronize(runtime_, main_, -1), TG_OK);
  EXPECT_GT(Stats(runtime_).reserved, 0);
  tg_torch_empty_cache();
  EXPECT_EQ(Stats(runtime_).reserved, 0);
}

TEST_F(TorchTest, ACaptureIsRefused) {
  EXPECT_TRUE(Raises("cannot capture a CUDA graph", tg_torch_refuse_capture));
  // One that bypasses the hook is noticed on an eager stream, and stays valid.
  ASSERT_EQ(tg_torch_attach(Open("cuda:0", TG_IMPORT_EAGER)), TG_OK);
  tg_torch_free(tg_torch_alloc(kSize, 0, main_), kSize, 0, main_);
  cu_.BeginCapture(main_);
  EXPECT_TRUE(Raises("capturing", [&] { tg_torch_alloc(kSize, 0, main_); }));
  cu_.GraphExecDestroy(cu_.EndCapture(main_));
}

TEST_F(TorchTest, BadInputIsNamedAndLosesNothing) {
  void* const tensor = tg_torch_alloc(kSize, 0, main_);
  EXPECT_EQ(tg_torch_alloc(0, 0, main_), nullptr);
  EXPECT_EQ(tg_torch_attach(nullptr), TG_INVALID_ARGUMENT);
  EXPECT_EQ(tg_torch_attach(runtime_), TG_OK);
  EXPECT_EQ(tg_torch_attach(Open("cuda:0")), TG_FAILED_PRECONDITION);
  for (const int device : {-1, 7, 1000}) {
    EXPECT_TRUE(Raises("tg_torch_attach", [&] { tg_torch_alloc(1, device, main_); }));
  }
  int elsewhere = 0;
  tg_torch_record_stream(&elsewhere, side_);
  tg_torch_record_stream(nullptr, side_);
  testing::internal::CaptureStderr();
  tg_torch_free(&elsewhere, 4, 0, main_);
  EXPECT_NE(testing::internal::GetCapturedStderr().find("not the start of"), std::string::npos);
  EXPECT_EQ(Stats(runtime_).live, kSize);
  tg_torch_free(tensor, kSize, 0, main_);
  EXPECT_EQ(Stats(runtime_).live, 0);
}

TEST(TorchDeathTest, ATensorMayBeFreedDuringExit) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto program = [] {
    static void* tensor = nullptr;
    // Registered first, so it runs after the library's own handlers.
    std::atexit([] { tg_torch_free(tensor, 1, 0, nullptr); });
    const tg_runtime_options options = {.struct_size = sizeof(options), .device = "cuda:0"};
    tg_runtime* runtime = nullptr;
    tg_runtime_open(&options, &runtime);
    tg_torch_attach(runtime);
    tensor = tg_torch_alloc(1, 0, nullptr);
    std::exit(0);  // NOLINT(concurrency-mt-unsafe)
  };
  EXPECT_EXIT(program(), testing::ExitedWithCode(0), "^$");
}

}  // namespace
}  // namespace tidegate::test
