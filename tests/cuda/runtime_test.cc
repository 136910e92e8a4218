// The whole library inside a program that calls CUDA itself. It runs over the stand-in, or over the
// driver that TIDEGATE_TEST_DRIVER names.

#include "tidegate/runtime/runtime.h"

#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <future>
#include <optional>
#include <thread>

#include "gtest/gtest.h"
#include "tidegate/sync/graph_capture.h"
#include "tidegate/tests/cuda/host_program.h"
#include "tidegate/tests/fake_cuda/fake_cuda.h"
#include "tidegate/tests/support/gate.h"

namespace tidegate::test {
namespace {

constexpr Bytes kSize = 4_KiB;

std::string Driver() {
  const char* name = std::getenv("TIDEGATE_TEST_DRIVER");  // NOLINT(concurrency-mt-unsafe)
  return name != nullptr ? name : FakeCudaPath();
}

std::unique_ptr<Runtime> OpenRuntime(const RuntimeOptions& options = {}) {
  return Must(Runtime::Open(DeviceChoice{.backend = Must(OpenCudaBackend({.library = Driver()}))},
                            options));
}

class CudaRuntimeTest : public testing::Test {
 protected:
  // A real driver may wait for the device when memory grows, so that is done before any gate.
  explicit CudaRuntimeTest(const RuntimeOptions& options = {}) : runtime_(OpenRuntime(options)) {
    EXPECT_TRUE(Holds(Filled(0, first_), 0, first_));
  }

  Blob Filled(int value, const Stream& stream) {
    Blob blob = Must(runtime_->NewBlob(kSize, stream));
    EXPECT_OK(Fill(blob, static_cast<std::byte>(value), stream));
    return blob;
  }

  bool Holds(const Blob& blob, int value, const Stream& stream) {
    const HostBuffer host = Must(runtime_->NewHostBuffer(kSize));
    EXPECT_OK(Copy(host, blob, stream));
    const ReadView view = Must(host.ReadOnHost());
    return std::ranges::count(view.bytes(), static_cast<std::byte>(value)) ==
           std::ssize(view.bytes());
  }

  GraphCapture Announce(const std::vector<Stream>& streams) {
    return Must(GraphCapture::Begin(runtime_->shared_sync(), streams));
  }

  void Replay(GraphCapture& capture, CUgraphExec graph) {
    ASSERT_OK(capture.Use(first_));
    cu_.Launch(graph, first_.native());
  }

  // Copies through a blob and a raw allocation that are dropped during the capture.
  void CheckGraphKeepsItsMemory(const Stream& side) {
    Pool& pool = runtime_->pool();
    Blob input = Filled(0, first_);
    Blob output = Filled(0, first_);
    ASSERT_OK(sync_.HostWait(first_));
    GraphCapture capture = Announce({first_, side});
    cu_.BeginCapture(first_.native());
    Blob scratch = Must(runtime_->NewBlob(kSize, first_));
    ASSERT_OK(Copy(scratch, input, first_));
    const Allocation raw = Must(pool.Allocate(kSize, first_));
    ASSERT_OK(pool.Use(raw, side));
    ASSERT_OK(backend_.Copy(side.handle(), raw.data(), Must(scratch.Read(side)).data(), kSize));
    ASSERT_OK(backend_.Copy(side.handle(), Must(output.Write(side)).data(), raw.data(), kSize));
    const std::array<const std::byte*, 2> kept{scratch.address(), raw.data()};
    scratch = Blob();
    ASSERT_OK(pool.Free(raw));
    ASSERT_OK(sync_.Wait(first_, sync_.Mark(side)));
    CUgraphExec graph = cu_.EndCapture(first_.native());
    ASSERT_OK(capture.End());

    for (int round = 1; round <= 5; ++round) {
      ASSERT_OK(pool.Trim());
      const std::array churn{Filled(9, first_), Filled(9, first_), Filled(9, side)};
      ASSERT_OK(Fill(input, static_cast<std::byte>(round), first_));
      Replay(capture, graph);
      EXPECT_TRUE(Holds(output, round, second_));
      for (const Blob& blob : churn) {
        EXPECT_EQ(std::ranges::count(kept, blob.address()), 0);
        EXPECT_TRUE(Holds(blob, 9, first_));
      }
    }

    input = output = Blob();
    const Fence captured = raw.birth();
    for (const Stream& stream : {first_, second_}) ASSERT_OK(sync_.HostWait(stream));
    {
      const Gate gate(backend_, first_.handle());
      Replay(capture, graph);
      capture = GraphCapture();
      ASSERT_OK(pool.Trim());
      const std::vector<BlockInfo> left = pool.Blocks();
      for (const std::byte* address : kept) {
        EXPECT_TRUE(std::ranges::any_of(left, [&](const BlockInfo& block) {
          return block.address <= address && address < block.address + block.size.count();
        }));
      }
      EXPECT_FALSE(Must(sync_.Query(captured)));
    }
    ASSERT_OK(sync_.HostWait(first_));
    EXPECT_TRUE(Must(sync_.Query(captured)));
    ASSERT_OK(pool.Trim());
    EXPECT_EQ(pool.stats().reserved, 0_B);
    cu_.GraphExecDestroy(graph);
  }

  const HostProgram cu_{Driver()};
  std::unique_ptr<Runtime> runtime_;
  SyncManager& sync_ = runtime_->sync();
  Backend& backend_ = runtime_->backend();
  const Stream first_ = Must(runtime_->NewStream("first"));
  const Stream second_ = Must(runtime_->NewStream("second"));
};

TEST_F(CudaRuntimeTest, AGraphOnOneStreamKeepsItsMemory) { CheckGraphKeepsItsMemory(first_); }
TEST_F(CudaRuntimeTest, AGraphOnTwoStreamsKeepsItsMemory) { CheckGraphKeepsItsMemory(second_); }

TEST_F(CudaRuntimeTest, AGraphThatWasCapturedBeforeAPauseReplaysAfterIt) {
  Pool pool = Must(runtime_->NewPool());
  if (Must(pool.Range()).empty()) GTEST_SKIP() << "the device has no virtual memory management";
  // The weights are dropped after the capture, so only the graph holds them.
  Blob weights(pool, first_, kSize);
  ASSERT_OK(Fill(weights, std::byte{7}, first_));
  const Blob output = Filled(0, first_);
  ASSERT_OK(sync_.HostWait(first_));
  GraphCapture capture = Announce({first_});
  cu_.BeginCapture(first_.native());
  Blob scratch(pool, first_, kSize);
  ASSERT_OK(Copy(scratch, weights, first_));
  ASSERT_OK(Copy(output, scratch, first_));
  CUgraphExec graph = cu_.EndCapture(first_.native());
  ASSERT_OK(capture.End());
  scratch = weights = Blob();

  for (int round = 0; round < 3; ++round) {
    Replay(capture, graph);
    ASSERT_OK(pool.Pause());
    EXPECT_EQ(pool.stats().reserved, 0_B);
    // Other memory may get the physical pages meanwhile.
    const Blob other = Must(runtime_->NewBlob(16_MiB, second_));
    ASSERT_OK(Fill(other, std::byte{9}, second_));
    ASSERT_OK(pool.Resume());
    ASSERT_OK(Fill(output, std::byte{0}, first_));
    Replay(capture, graph);
    EXPECT_TRUE(Holds(output, 7, first_));
  }
  cu_.GraphExecDestroy(graph);
}

class TracedCudaRuntimeTest : public CudaRuntimeTest {
 protected:
  TracedCudaRuntimeTest() : CudaRuntimeTest({.tracer = Tracer()}) {}
};

TEST_F(TracedCudaRuntimeTest, TheTracerStaysOutOfAGraph) { CheckGraphKeepsItsMemory(second_); }

TEST_F(CudaRuntimeTest, AGlobalCaptureSurvivesReleasesAndAllocationsOnOtherThreads) {
  std::promise<void> released;
  Gate gate(backend_, second_.handle());
  ASSERT_OK(sync_.ReleaseWhenComplete(sync_.Mark(second_), [&] { released.set_value(); }));
  GraphCapture capture = Announce({first_});
  cu_.BeginCapture(first_.native());
  const Blob blob = Filled(7, first_);
  std::thread([&] {
    EXPECT_FALSE(Must(sync_.Query(sync_.Mark(second_))));
    gate.Open();
    released.get_future().wait();
    EXPECT_OK(runtime_->pool().Free(Must(runtime_->pool().Allocate(16_MiB, second_))));
    EXPECT_OK(sync_.HostWait(second_));
    EXPECT_GT(Must(runtime_->pool().Trim()), 0_B);
  }).join();
  CUgraphExec graph = cu_.EndCapture(first_.native());
  ASSERT_OK(capture.End());
  Replay(capture, graph);
  EXPECT_TRUE(Holds(blob, 7, first_));
  cu_.GraphExecDestroy(graph);
}

TEST_F(CudaRuntimeTest, MisuseIsRefusedAndLeavesTheCaptureValid) {
  const Stream unjoined = Must(runtime_->NewStream("unjoined"));
  Gate gate(backend_, second_.handle());
  GraphCapture capture = Announce({first_, unjoined});
  cu_.BeginCapture(first_.native());
  const Blob blob = Filled(7, first_);
  EXPECT_ERROR(sync_.Wait(first_, sync_.Mark(second_)), kFailedPrecondition, "captur");
  EXPECT_ERROR(sync_.Wait(first_, sync_.Mark(unjoined)), kFailedPrecondition, "captur");
  EXPECT_ERROR(blob.Read(second_), kFailedPrecondition, "captur");
  EXPECT_ERROR(sync_.HostWait(first_), kFailedPrecondition, "captur");
  EXPECT_ERROR(sync_.Retire(first_), kFailedPrecondition, "captur");
  EXPECT_ERROR(capture.Use(second_), kFailedPrecondition, "End()");
  gate.Open();
  CUgraphExec graph = cu_.EndCapture(first_.native());
  ASSERT_OK(capture.End());
  Replay(capture, graph);
  EXPECT_TRUE(Holds(blob, 7, second_));
  cu_.GraphExecDestroy(graph);
}

TEST_F(CudaRuntimeTest, ForeignAndDefaultStreamsAreWaitedFor) {
  const std::array created{cu_.NewStream(), cu_.NewStream(CU_STREAM_DEFAULT)};
  int value = 0;
  for (CUstream native :
       {created[0], created[1], CUstream{}, CU_STREAM_LEGACY, CU_STREAM_PER_THREAD}) {
    for (const Import mode : {Import::kLazy, Import::kEager}) {
      const Stream stream = Must(sync_.ImportStream({native}, mode));
      Gate gate(backend_, stream.handle());
      const Blob blob = Filled(++value, stream);
      EXPECT_FALSE(Must(sync_.Query(Must(Must(blob.Read(first_)).CloseAndRecord()))));
      gate.Open();
      std::thread([&] { EXPECT_TRUE(Holds(blob, value, first_)); }).join();
      ASSERT_OK(sync_.Retire(stream));
    }
  }
  for (CUstream native : created) cu_.StreamDestroy(native);
}

TEST_F(CudaRuntimeTest, AReusedHandleInheritsNoOrdering) {
  const Gate gate(backend_, first_.handle());
  const Point held = Must(sync_.Record(first_));
  CUstream gone = cu_.NewStream();
  ASSERT_OK(sync_.Wait(Must(sync_.ImportStream({gone}, Import::kEager)), held));
  cu_.StreamDestroy(gone);
  CUstream native = cu_.NewStream();
  EXPECT_TRUE(native == gone || Driver() != FakeCudaPath());
  const Stream stream = Must(sync_.ImportStream({native}, Import::kEager));
  EXPECT_FALSE(sync_.IsOrdered(held, stream));
  ASSERT_OK(sync_.Wait(stream, held));
  EXPECT_FALSE(Must(sync_.Query(sync_.Mark(stream))));
  ASSERT_OK(sync_.Retire(stream));
  cu_.StreamDestroy(native);
}

TEST_F(CudaRuntimeTest, AStickyErrorWakesWaitersAndReleasesNothing) {
  if (Driver() != FakeCudaPath()) GTEST_SKIP() << "only the stand-in can be made to fail";
  const Gate gate(backend_, first_.handle());
  const Fence written = Filled(1, first_).ready();
  ASSERT_OK(sync_.ReleaseWhenComplete(written, [] { ADD_FAILURE() << "released in flight"; }));
  std::promise<absl::Status> told;
  ASSERT_OK(sync_.OnComplete(written, [&](const absl::Status& end) { told.set_value(end); }));
  std::thread waiter([&] { EXPECT_ERROR(sync_.HostWait(written), kAborted, "ILLEGAL_ADDRESS"); });
  FakeCuda().FailDevice(0, CUDA_ERROR_ILLEGAL_ADDRESS);
  waiter.join();
  EXPECT_ERROR(told.get_future().get(), kAborted, "ILLEGAL_ADDRESS");
  for (const Stream& stream : {first_, second_}) {
    EXPECT_ERROR(runtime_->pool().Allocate(kSize, stream), kAborted, "ILLEGAL_ADDRESS");
  }
}

TEST_F(CudaRuntimeTest, AForkedChildGetsErrorsAndTheParentGoesOn) {
  Gate gate(backend_, first_.handle());
  Blob blob = Filled(7, first_);
  ASSERT_OK(sync_.ReleaseWhenComplete(blob.ready(), [] {}));
  const pid_t child = fork();
  if (child == 0) {
    EXPECT_ERROR(sync_.HostWait(first_), kFailedPrecondition, "fork");
    EXPECT_ERROR(blob.Read(second_), kFailedPrecondition, "fork");
    EXPECT_ERROR(runtime_->pool().Allocate(kSize, first_), kFailedPrecondition, "fork");
    EXPECT_ERROR(OpenCudaBackend({.library = Driver()}), kUnavailable, "fork");
    blob = Blob();
    runtime_.reset();
    _exit(HasFailure() ? 1 : 0);
  }
  int status = -1;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
  gate.Open();
  EXPECT_TRUE(Holds(blob, 7, second_));
}

// The statics are older than the driver, so they die after it. The stand-in aborts on a call then.
[[noreturn]] void ExitWithReleasesPending() {
  static std::unique_ptr<Runtime> runtime;
  static Blob blob;
  runtime = OpenRuntime();
  const Stream stream = Must(runtime->NewStream("busy"));
  blob = Must(runtime->NewBlob(kSize, stream));
  Must(blob.Write());
  // A real driver's teardown may wait for the stream, so there it is not held.
  std::optional<Gate> gate;
  if (Driver() == FakeCudaPath()) gate.emplace(runtime->backend(), stream.handle());
  bool ok = true;
  for (int i = 0; i < 100; ++i) {
    ok = ok && Fill(blob, std::byte{1}, stream).ok() &&
         runtime->sync().ReleaseWhenComplete(blob.ready(), [] {}).ok();
  }
  std::exit(ok ? 0 : 1);  // NOLINT(concurrency-mt-unsafe)
}

TEST(CudaRuntimeDeathTest, ExitWithReleasesPendingIsClean) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  // A real driver is slow to start.
  const int runs = Driver() == FakeCudaPath() ? 100 : 5;
  for (int run = 0; run < runs; ++run) {
    ASSERT_EXIT(ExitWithReleasesPending(), testing::ExitedWithCode(0), "");
  }
}

bool HasWakerThread() {
  for (const auto& thread : std::filesystem::directory_iterator("/proc/self/task")) {
    std::string name;
    std::ifstream(thread.path() / "comm") >> name;
    if (name == "tidegate-waker") return true;
  }
  return false;
}

// Exits while a thread of the library's sleeps in the driver. The work outlasts the library's wait
// for that thread. It is no gate, because a real driver's teardown may wait for it to end.
[[noreturn]] void ExitBehindLongWork() {
  const std::unique_ptr<Runtime> runtime = OpenRuntime();  // exit() leaves it open.
  const Stream stream = Must(runtime->NewStream("busy"));
  SyncManager& sync = runtime->sync();
  const auto work = [] { std::this_thread::sleep_for(std::chrono::seconds(3)); };
  // The release must never run. If no thread comes to wait for it, it does, and the test fails.
  const bool ok = runtime->backend().RunOnHost(stream.handle(), work).ok() &&
                  sync.ReleaseWhenComplete(sync.Mark(stream), [] { _exit(2); }).ok();
  while (ok && !HasWakerThread()) std::this_thread::yield();
  // This gives the thread time to enter the driver.
  const bool waits = absl::IsDeadlineExceeded(sync.HostWait(stream, absl::Milliseconds(20)));
  std::exit(ok && waits ? 0 : 1);  // NOLINT(concurrency-mt-unsafe)
}

TEST(CudaRuntimeDeathTest, ExitWhileAReleaseWaitsBehindLongWorkIsClean) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(ExitBehindLongWork(), testing::ExitedWithCode(0), "");
}

}  // namespace
}  // namespace tidegate::test
