// Proof that the stand-in holds a program to the driver's rules, which other tests count on.

#include <cuda.h>

#include <cstddef>
#include <cstdlib>
#include <optional>
#include <thread>

#include "gtest/gtest.h"
#include "tidegate/tests/cuda/host_program.h"
#include "tidegate/tests/device/conformance.h"
#include "tidegate/tests/fake_cuda/fake_cuda.h"
#include "tidegate/tests/support/gate.h"
#include "tidegate/tests/support/status_matchers.h"

namespace tidegate::test {
namespace {

constexpr auto kGlobal = CU_STREAM_CAPTURE_MODE_GLOBAL;
constexpr auto kThreadLocal = CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
constexpr auto kRelaxed = CU_STREAM_CAPTURE_MODE_RELAXED;

class StandInDeathTest : public BackendFixture {
 protected:
  StandInDeathTest() {
    // The child starts afresh, since CUDA does not survive a plain fork.
    GTEST_FLAG_SET(death_test_style, "threadsafe");
    backend_ = Must(OpenFakeCuda());
    cu_.emplace(FakeCudaPath());
    first_ = static_cast<CUstream>(NewStream().native);
    second_ = static_cast<CUstream>(NewStream().native);
    event_ = static_cast<CUevent>(NewEvent().native);
  }

  void Link(CUstream from, CUstream to) {
    cu_->EventRecord(event_, from);
    cu_->StreamWaitEvent(to, event_, 0);
  }

  // Whether an event recorded on the stream now is held up.
  bool IsHeld(CUstream stream) {
    cu_->EventRecord(event_, stream);
    return cu_->EventQuery.pointer(event_) == CUDA_ERROR_NOT_READY;
  }

  // The stream's capture takes no more work, and ends without a graph.
  void ExpectInvalidated(CUstream stream) {
    EXPECT_EQ(cu_->EventRecord.pointer(event_, stream), CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
    CUgraph graph = nullptr;
    EXPECT_EQ(cu_->StreamEndCapture.pointer(stream, &graph), CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
    EXPECT_EQ(graph, nullptr);
  }

  static void AllocateInMode(CUstreamCaptureMode mode) {
    const HostProgram cu(FakeCudaPath());
    CUdeviceptr address = 0;
    cu.ThreadExchangeStreamCaptureMode(&mode);
    cu.MemAlloc(&address, 1);
    cu.MemFree(address);
    cu.ThreadExchangeStreamCaptureMode(&mode);
  }

  static void AllocateOnAnotherThread(CUstreamCaptureMode mode) {
    std::thread(AllocateInMode, mode).join();
  }

  static void EndOnAnotherThread(CUstream stream) {
    std::thread([=] {
      const HostProgram cu(FakeCudaPath());
      cu.GraphExecDestroy(cu.EndCapture(stream));
    }).join();
  }

  void FreeUnderQueuedWork() {
    std::byte* memory = NewMemory();
    const Gate gate(*backend_, {first_});
    ASSERT_OK(backend_->Fill({first_}, memory, std::byte{1}, kSize));
    ASSERT_OK(backend_->Free(0, memory, kSize));
  }

  void CallFromAHostFunction() {
    ASSERT_OK(backend_->RunOnHost({first_}, [this] { NewEvent(); }));
    Finish({first_});
  }

  std::optional<HostProgram> cu_;
  CUstream first_ = nullptr;
  CUstream second_ = nullptr;
  CUevent event_ = nullptr;
};

TEST_F(StandInDeathTest, TheProcessorCannotReadDeviceMemory) {
  EXPECT_DEATH([[maybe_unused]] auto byte = *static_cast<volatile std::byte*>(NewMemory()), "");
}

TEST_F(StandInDeathTest, MisuseOfStreamsAndMemoryIsCaught) {
  const StreamHandle stream = NewStream();
  const StreamHandle destroyed = Must(backend_->CreateStream(0, "destroyed"));
  ASSERT_OK(backend_->DestroyStream(destroyed));
  EXPECT_DEATH(Finish(destroyed), "the stream was destroyed");
  EXPECT_DEATH(Link(static_cast<CUstream>(NewStream(1).native), first_), "current context");
  EXPECT_DEATH(std::thread(cu_->EventQuery, event_).join(), "no context is current");
  EXPECT_DEATH(Read(stream, NewRange(2_MiB)), "not allocated, mapped or registered");
  EXPECT_DEATH(Read(stream, NewMemory() + 1), "not allocated, mapped or registered");
  EXPECT_DEATH(LaunchAffine(stream, NewMapped(1), 0, 0).IgnoreError(), "no access");
  EXPECT_DEATH(FreeUnderQueuedWork(), "queued work still uses the memory");
  EXPECT_DEATH(CallFromAHostFunction(), "a host function may not call CUDA");
}

TEST_F(StandInDeathTest, ACallAfterAForkIsCaught) {
  GTEST_FLAG_SET(death_test_style, "fast");
  EXPECT_DEATH(cu_->EventQuery(event_), "does not survive fork");
}

TEST(StandInExitDeathTest, ACallFromAnOlderStaticsDestructorIsCaught) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto run = [] {
    static std::optional<HostProgram> cu;
    cu.emplace(FakeCudaPath());
    std::exit(0);  // NOLINT(concurrency-mt-unsafe)
  };
  EXPECT_DEATH(run(), "the driver is gone");
}

TEST_F(StandInDeathTest, TheLegacyStreamAndBlockingStreamsWaitForEachOther) {
  for (CUstream blocking : {cu_->NewStream(CU_STREAM_DEFAULT), CU_STREAM_PER_THREAD}) {
    for (const bool hold_legacy : {true, false}) {
      CUstream other = hold_legacy ? blocking : CU_STREAM_LEGACY;
      Gate gate(*backend_, {hold_legacy ? nullptr : blocking});
      EXPECT_TRUE(IsHeld(other));
      EXPECT_FALSE(IsHeld(first_)) << "the backend's own streams are non-blocking";
      gate.Open();
      cu_->StreamSynchronize(other);
    }
  }
}

TEST_F(StandInDeathTest, AGraphRunsOnlyWhenLaunchedAndOrdersOnlyWhatIsLinked) {
  for (const bool linked : {true, false}) {
    std::byte* memory = NewMemory();
    ASSERT_OK(LaunchAffine({first_}, memory, 0, 1));
    cu_->BeginCapture(first_);
    Link(first_, second_);
    ASSERT_OK(LaunchAffine({first_}, memory, 10, 0));
    if (linked) Link(first_, second_);
    ASSERT_OK(LaunchAffine({second_}, memory, 1, 2));
    Link(second_, first_);
    CUgraphExec graph = cu_->EndCapture(first_);
    EXPECT_EQ(Read({first_}, memory), All(1));

    // Launches of one graph run in order, whatever their streams.
    Gate gate(*backend_, {first_});
    cu_->Launch(graph, first_);
    cu_->Launch(graph, second_);
    cu_->GraphExecDestroy(graph);
    EXPECT_TRUE(IsHeld(second_));
    gate.Open();
    EXPECT_EQ(Read({second_}, memory), All(linked ? 122 : 320));
  }
}

TEST_F(StandInDeathTest, AGraphDoesNotKeepItsMemory) {
  std::byte* memory = Must(backend_->Allocate(0, kSize));
  cu_->BeginCapture(first_);
  ASSERT_OK(backend_->Fill({first_}, memory, std::byte{1}, kSize));
  CUgraphExec graph = cu_->EndCapture(first_);
  ASSERT_OK(backend_->Free(0, memory, kSize));
  EXPECT_DEATH(cu_->Launch(graph, first_), "given back since its capture");
  cu_->GraphExecDestroy(graph);
  EXPECT_DEATH(cu_->Launch(graph, first_), "the graph was destroyed");
}

TEST_F(StandInDeathTest, WhatWouldInvalidateACaptureIsCaught) {
  unsigned long long id = 0;  // NOLINT(google-runtime-int): the driver's type.
  EXPECT_DEATH(cu_->BeginCapture(nullptr), "legacy stream cannot be captured");
  EXPECT_DEATH(cu_->EndCapture(first_), "is not capturing");
  cu_->BeginCapture(first_, kRelaxed);
  EXPECT_DEATH(cu_->BeginCapture(first_), "already capturing");
  EXPECT_DEATH(cu_->StreamGetId(first_, &id), "is capturing");
  EXPECT_DEATH(cu_->StreamSynchronize(first_), "is capturing");
  EXPECT_DEATH(cu_->StreamDestroy(first_), "is capturing");
  EXPECT_DEATH(IsHeld(first_), "may not be queried");
  EXPECT_DEATH(Link(first_, nullptr), "legacy stream cannot be captured");
  EXPECT_DEATH((cu_->BeginCapture(second_), Link(first_, second_)), "cannot be merged");

  Link(first_, second_);
  EXPECT_DEATH(cu_->EndCapture(first_), "not joined back");
  EXPECT_DEATH(cu_->EndCapture(second_), "the stream where it began");
  Link(second_, first_);
  cu_->GraphExecDestroy(cu_->EndCapture(first_));
  EXPECT_DEATH(cu_->EventQuery(event_), "may not be queried");
  EXPECT_DEATH(cu_->StreamWaitEvent(second_, event_, 0), "capture that has ended");
  EXPECT_FALSE(IsHeld(second_));
}

TEST_F(StandInDeathTest, ABlockingStreamsCaptureRulesOutTheLegacyStream) {
  cu_->BeginCapture(CU_STREAM_PER_THREAD);
  EXPECT_DEATH(cu_->StreamWaitEvent(nullptr, event_, 0), "while a blocking stream captures");
  EXPECT_EQ(cu_->EventRecord.pointer(event_, nullptr), CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
  ExpectInvalidated(CU_STREAM_PER_THREAD);
  cu_->EventRecord(event_, nullptr);
}

TEST_F(StandInDeathTest, AWaitOnUncapturedWorkInvalidatesTheCapture) {
  cu_->EventRecord(event_, second_);
  cu_->BeginCapture(first_);
  EXPECT_EQ(cu_->StreamWaitEvent.pointer(first_, event_, 0), CUDA_ERROR_STREAM_CAPTURE_ISOLATION);
  ExpectInvalidated(first_);
  cu_->StreamWaitEvent(first_, event_, 0);
}

TEST_F(StandInDeathTest, TheModesOfTheCaptureAndTheThreadDecideWhoMayAllocate) {
  constexpr const char* kBroken = "breaks a graph capture";
  cu_->BeginCapture(first_, kGlobal);
  EXPECT_DEATH(AllocateInMode(kThreadLocal), kBroken);
  EXPECT_DEATH(AllocateOnAnotherThread(kGlobal), kBroken);
  EXPECT_DEATH(EndOnAnotherThread(first_), "only a relaxed capture");
  AllocateInMode(kRelaxed);
  AllocateOnAnotherThread(kThreadLocal);
  cu_->GraphExecDestroy(cu_->EndCapture(first_));

  cu_->BeginCapture(first_, kThreadLocal);
  EXPECT_DEATH(AllocateInMode(kGlobal), kBroken);
  AllocateOnAnotherThread(kGlobal);
  cu_->GraphExecDestroy(cu_->EndCapture(first_));

  cu_->BeginCapture(first_, kRelaxed);
  AllocateInMode(kGlobal);
  EndOnAnotherThread(first_);
}

}  // namespace
}  // namespace tidegate::test
