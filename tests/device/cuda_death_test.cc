// Fork and exit, as the CUDA backend sees them.

#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cstdint>
#include <cstdlib>
#include <memory>
#include <thread>

#include "gtest/gtest.h"
#include "tidegate/tests/device/conformance.h"
#include "tidegate/tests/fake_cuda/fake_cuda.h"
#include "tidegate/tests/support/gate.h"
#include "tidegate/tests/support/status_matchers.h"

namespace tidegate::test {
namespace {

class CudaDeathTest : public BackendFixture {
 protected:
  void SetUp() override {
    // The child starts afresh, since CUDA does not survive a plain fork.
    GTEST_FLAG_SET(death_test_style, "threadsafe");
    backend_ = Must(OpenFakeCuda());
  }
};

TEST_F(CudaDeathTest, AForkedChildGetsAnErrorAndLeavesTheDriverAlone) {
  const EventHandle event = NewEvent();
  ASSERT_TRUE(backend_->WakeOnCompletion(event, [] {}));
  const pid_t child = fork();
  if (child == 0) {
    const bool refused = absl::IsFailedPrecondition(backend_->QueryEvent(event).status()) &&
                         !backend_->WakeOnCompletion(event, [] {});
    backend_.reset();
    _exit(refused && FakeCuda().Calls("cuDevicePrimaryCtxRelease") == 0 ? 0 : 1);
  }
  int status = -1;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
  EXPECT_OK(backend_->QueryEvent(event));
}

TEST(CudaExitDeathTest, AStaticDestructorMakesNoDriverCall) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto run = [] {
    static std::shared_ptr<Backend> backend;
    std::atexit([] {
      const int64_t calls = FakeCuda().TotalCalls();
      const bool refused = absl::IsAborted(backend->CreateEvent(0).status());
      backend.reset();
      _exit(refused && FakeCuda().TotalCalls() == calls ? 0 : 1);
    });
    backend = Must(OpenFakeCuda());
    Must(backend->CreateEvent(0));
    std::exit(2);  // NOLINT(concurrency-mt-unsafe)
  };
  EXPECT_EXIT(run(), testing::ExitedWithCode(0), "");
}

TEST(CudaExitDeathTest, AWaitThatEndsAfterExitMakesNoDriverCall) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto run = [] {
    static std::unique_ptr<Gate> gate;
    static std::atomic<bool> woken = false;
    std::atexit([] {
      const int64_t calls = FakeCuda().TotalCalls();
      gate->Open();
      while (!woken) std::this_thread::yield();
      _exit(FakeCuda().TotalCalls() == calls ? 0 : 1);
    });
    const std::shared_ptr<Backend> backend = Must(OpenFakeCuda());
    const StreamHandle stream = Must(backend->CreateStream(0, "stuck"));
    const EventHandle event = Must(backend->CreateEvent(0));
    gate = std::make_unique<Gate>(*backend, stream);
    ASSERT_OK(backend->RecordEvent(event, stream));
    ASSERT_TRUE(backend->WakeOnCompletion(event, [] { woken = true; }));
    ASSERT_OK(backend->DestroyEvent(event));
    while (FakeCuda().CurrentUsage().sleeping_threads == 0) std::this_thread::yield();
    std::exit(2);  // NOLINT(concurrency-mt-unsafe)
  };
  EXPECT_EXIT(run(), testing::ExitedWithCode(0), "");
}

}  // namespace
}  // namespace tidegate::test
