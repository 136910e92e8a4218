// How often, and from which thread, the library calls the stand-in driver.

#include <memory>
#include <thread>

#include "absl/functional/function_ref.h"
#include "gtest/gtest.h"
#include "tidegate/runtime/runtime.h"
#include "tidegate/tests/cuda/host_program.h"
#include "tidegate/tests/fake_cuda/fake_cuda.h"
#include "tidegate/tests/support/gate.h"
#include "tidegate/tests/support/instant_clock.h"

namespace tidegate::test {
namespace {

int64_t CallsOf(absl::FunctionRef<void()> action) {
  const int64_t before = FakeCuda().TotalCalls();
  action();
  return FakeCuda().TotalCalls() - before;
}

class DriverCallsTest : public testing::Test {
 protected:
  // Events are made when they are first needed, and then kept.
  void SetUp() override {
    for (int i = 0; i < 4; ++i) ASSERT_OK(sync_.Record(side_));
    ASSERT_OK(sync_.HostWait(side_));
  }

  std::unique_ptr<Runtime> runtime_ = Must(Runtime::Open(
      DeviceChoice{.backend = Must(OpenFakeCuda())}, {.sync = {.polling = Polling::kManual}}));
  const HostProgram cu_{FakeCudaPath()};
  SyncManager& sync_ = runtime_->sync();
  Pool& pool_ = runtime_->pool();
  const Stream default_ = Must(sync_.ImportStream({nullptr}, Import::kEager));
  const Stream side_ = Must(runtime_->NewStream("side"));
};

TEST_F(DriverCallsTest, ABlockOnTheDefaultStreamTakesNone) {
  const auto churn = [&] { ASSERT_OK(pool_.Free(Must(pool_.Allocate(1_MiB, default_)))); };
  churn();
  EXPECT_EQ(CallsOf(churn), 0);
}

TEST_F(DriverCallsTest, EachDeviceHasOneDefaultStreamWithTwoHandles) {
  const Stream other = Must(sync_.ImportStream({nullptr, 1}, Import::kLazy));
  EXPECT_NE(other, default_);
  EXPECT_EQ(Must(sync_.ImportStream({CU_STREAM_LEGACY}, Import::kLazy)), default_);
  EXPECT_EQ(Must(sync_.ImportStream({nullptr}, Import::kLazy)), default_);
  EXPECT_OK(sync_.Check(default_));
  EXPECT_OK(sync_.Check(other));
}

TEST_F(DriverCallsTest, AnEdgeTakesARecordAWaitAndOneLookAtTheContext) {
  EXPECT_EQ(CallsOf([&] { ASSERT_OK(sync_.Wait(side_, sync_.Mark(default_))); }), 3);
  // Any other stream may be capturing, which has to be asked.
  EXPECT_EQ(CallsOf([&] { ASSERT_OK(sync_.Wait(default_, sync_.Mark(side_))); }), 4);
}

TEST_F(DriverCallsTest, APollGuardsTheThreadOnceAndLeavesItAsItWas) {
  std::thread([&] {
    for (int i = 0; i < 3; ++i) ASSERT_OK(sync_.Record(side_));
    const int64_t pushes = FakeCuda().Calls("cuCtxPushCurrent");
    const int64_t switches = FakeCuda().Calls("cuThreadExchangeStreamCaptureMode");
    const int64_t queries = FakeCuda().Calls("cuEventQuery");
    ASSERT_TRUE(Must(sync_.Query(sync_.Mark(side_))));
    EXPECT_EQ(FakeCuda().Calls("cuEventQuery") - queries, 2);
    EXPECT_EQ(FakeCuda().Calls("cuCtxPushCurrent") - pushes, 1);
    EXPECT_EQ(FakeCuda().Calls("cuThreadExchangeStreamCaptureMode") - switches, 2);
    EXPECT_TRUE(FakeCuda().ThreadIsUntouched());
  }).join();
}

TEST_F(DriverCallsTest, TheCallerSealsTheDefaultStreamForACallbackAndThePollerDoesNot) {
  bool released = false;
  const int64_t records = FakeCuda().Calls("cuEventRecord");
  ASSERT_OK(sync_.ReleaseWhenComplete(sync_.Mark(default_), [&] { released = true; }));
  EXPECT_EQ(FakeCuda().Calls("cuEventRecord"), records + 1);
  sync_.Poll();
  EXPECT_TRUE(released);
  EXPECT_EQ(FakeCuda().Calls("cuEventRecord"), records + 1);
}

TEST_F(DriverCallsTest, TheDefaultStreamIsLeftAloneWhileABlockingStreamCaptures) {
  ASSERT_OK(pool_.Free(Must(pool_.Allocate(4_MiB, default_))));
  bool released = false;
  CUstream blocking = cu_.NewStream(CU_STREAM_DEFAULT);
  cu_.BeginCapture(blocking);
  // Each would like to know whether the default stream has finished.
  const Allocation beside = Must(pool_.Allocate(4_MiB, side_));
  ASSERT_OK(sync_.ReleaseWhenComplete(sync_.Mark(default_), [&] { released = true; }));
  sync_.Poll();
  EXPECT_FALSE(released);
  cu_.GraphExecDestroy(cu_.EndCapture(blocking));
  sync_.Poll();
  EXPECT_TRUE(released);
  ASSERT_OK(pool_.Free(beside));
  cu_.StreamDestroy(blocking);
}

TEST_F(DriverCallsTest, AWaitInACaptureThatWasNotAnnouncedIsAnErrorAndOrdersNothing) {
  const Gate gate(runtime_->backend(), default_.handle());
  const Point outside = Must(sync_.Record(default_));
  cu_.BeginCapture(side_.native());
  EXPECT_ERROR(sync_.Wait(side_, outside), kFailedPrecondition, "CAPTURE_ISOLATION");
  EXPECT_FALSE(sync_.IsOrdered(outside, side_));
  CUgraph graph = nullptr;
  EXPECT_EQ(cu_.StreamEndCapture.pointer(static_cast<CUstream>(side_.native()), &graph),
            CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
}

// As on a GPU, an event is not complete the moment that it has been recorded.
class SlowEvents final : public ForwardingBackend {
 public:
  using ForwardingBackend::ForwardingBackend;

  absl::Status RecordEvent(EventHandle event, StreamHandle stream) override {
    queries_to_refuse_ = 3;
    return ForwardingBackend::RecordEvent(event, stream);
  }
  absl::StatusOr<bool> QueryEvent(EventHandle event) override {
    if (queries_to_refuse_-- > 0) return false;
    return ForwardingBackend::QueryEvent(event);
  }

 private:
  int queries_to_refuse_ = 0;
};

TEST(DriverTrimTest, TrimmingGivesBackWhatAnIdleLazyStreamHasFreed) {
  InstantClock clock;
  const auto runtime =
      Must(Runtime::Open(DeviceChoice{std::make_shared<SlowEvents>(Must(OpenFakeCuda()))},
                         {.sync = {.polling = Polling::kManual, .clock = &clock}}));
  const Stream stream = Must(runtime->sync().ImportStream({nullptr}, Import::kLazy));
  ASSERT_OK(runtime->pool().Free(Must(runtime->pool().Allocate(2_MiB, stream))));
  EXPECT_EQ(Must(runtime->pool().Trim()), 2_MiB);
}

TEST(DriverStartTest, OpeningARuntimeStartsNoContext) {
  const int before = FakeCuda().CurrentUsage().contexts;
  const auto runtime =
      Must(Runtime::Open(DeviceChoice{.backend = Must(OpenFakeCuda()), .device = 1}));
  ASSERT_OK(runtime->pool().Trim());
  EXPECT_EQ(FakeCuda().Calls("cuDevicePrimaryCtxRetain"), 0);
  ASSERT_OK(runtime->pool().Free(Must(runtime->pool().AllocateSync(1_B))));
  EXPECT_EQ(FakeCuda().CurrentUsage().contexts, before + 1);
}

}  // namespace
}  // namespace tidegate::test
