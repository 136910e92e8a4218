// Fork and exit, and proof that the stand-in catches the misuse that other tests count on it for.

#include <sys/wait.h>
#include <unistd.h>

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <memory>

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

  void FreeUnderQueuedWork() {
    const StreamHandle stream = NewStream();
    std::byte* memory = NewMemory();
    const Gate gate(*backend_, stream);
    ASSERT_OK(backend_->Fill(stream, memory, std::byte{1}, kSize));
    ASSERT_OK(backend_->Free(0, memory, kSize));
  }

  void CallFromAHostFunction() {
    const StreamHandle stream = NewStream();
    ASSERT_OK(backend_->RunOnHost(stream, [this] { NewEvent(); }));
    Finish(stream);
  }
};

TEST_F(CudaDeathTest, AForkedChildGetsAnErrorAndLeavesTheDriverAlone) {
  const EventHandle event = NewEvent();
  const pid_t child = fork();
  if (child == 0) {
    const bool refused = absl::IsFailedPrecondition(backend_->QueryEvent(event).status());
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

TEST_F(CudaDeathTest, TheProcessorCannotReadDeviceMemory) {
  EXPECT_DEATH([[maybe_unused]] auto byte = *static_cast<volatile std::byte*>(NewMemory()), "");
}

TEST_F(CudaDeathTest, TheStandInCatchesMisuse) {
  const StreamHandle stream = NewStream();
  const StreamHandle destroyed = Must(backend_->CreateStream(0, "destroyed"));
  ASSERT_OK(backend_->DestroyStream(destroyed));
  EXPECT_DEATH(Finish(destroyed), "the stream was destroyed");
  EXPECT_DEATH(Read(stream, NewRange(2_MiB)), "not allocated, mapped or registered");
  EXPECT_DEATH(Read(stream, NewMemory() + 1), "not allocated, mapped or registered");
  EXPECT_DEATH(LaunchAffine(stream, NewMapped(1), 0, 0).IgnoreError(), "no access");
  EXPECT_DEATH(FreeUnderQueuedWork(), "queued work still uses the memory");
  EXPECT_DEATH(CallFromAHostFunction(), "a host function may not call CUDA");
}

}  // namespace
}  // namespace tidegate::test
