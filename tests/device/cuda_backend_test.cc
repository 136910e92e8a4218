// What the CUDA backend owes to the driver's own rules, shown over the stand-in.

#include "tidegate/device/cuda/cuda_backend.h"

#include <cuda.h>

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <thread>
#include <utility>

#include "gtest/gtest.h"
#include "tidegate/tests/cuda/host_program.h"
#include "tidegate/tests/device/conformance.h"
#include "tidegate/tests/fake_cuda/fake_cuda.h"
#include "tidegate/tests/support/gate.h"
#include "tidegate/tests/support/status_matchers.h"

namespace tidegate::test {
namespace {

class CudaTest : public BackendFixture {
 protected:
  void Open(const fake_cuda::Options& driver = {}) { backend_ = Must(OpenFakeCuda(driver)); }

  void TearDown() override {
    BackendFixture::TearDown();
    backend_.reset();
    EXPECT_TRUE(FakeCuda().ThreadIsUntouched());
    EXPECT_EQ(FakeCuda().CurrentUsage(), fake_cuda::Usage{});
  }
};

TEST_F(CudaTest, WithoutAUsableDriverItIsUnavailableAndSaysWhy) {
  EXPECT_ERROR(OpenCudaBackend({.library = "libabsent.so"}), kUnavailable, "libabsent.so");
  EXPECT_ERROR(OpenCudaBackend({.library = "libm.so.6"}), kUnavailable, "CUDA 12.0 or later");
  EXPECT_ERROR(OpenFakeCuda({.stub = true}), kUnavailable, "stub");
  EXPECT_ERROR(OpenFakeCuda({.devices = 0}), kUnavailable, "CUDA_ERROR_NO_DEVICE");
  EXPECT_ERROR(OpenFakeCuda({.missing_function = "cuStreamGetId"}), kUnavailable, "cuStreamGetId");
}

TEST_F(CudaTest, TheGranuleIsAPowerOfTwoAndAMultipleOfTheDrivers) {
  EXPECT_ERROR(OpenFakeCuda({}, {.granule = 1_MiB}), kInvalidArgument, "at least 2 MiB");
  EXPECT_ERROR(OpenFakeCuda({}, {.granule = 6_MiB}), kInvalidArgument, "power of two");
  EXPECT_ERROR(OpenFakeCuda({}, {.granule = 0_B}), kInvalidArgument, "power of two");
  Open({.granularity = 4096});
  EXPECT_EQ(Info().granule, 4_KiB);
}

TEST_F(CudaTest, OnlyDevicesThatAreUsedGetAContext) {
  Open();
  EXPECT_EQ(Info(1).name, "cuda:1");
  EXPECT_EQ(FakeCuda().CurrentUsage().contexts, 0);
  NewStream(1);
  NewPinned();
  EXPECT_EQ(FakeCuda().Calls("cuDevicePrimaryCtxRetain"), 1);
}

TEST_F(CudaTest, AContextThatFailsToStartCanBeTriedAgain) {
  Open();
  FakeCuda().FailCall("cuDevicePrimaryCtxRetain", CUDA_ERROR_OUT_OF_MEMORY, 0);
  EXPECT_ERROR(backend_->CreateEvent(0), kResourceExhausted, "cuda:0");
  EXPECT_TRUE(Must(backend_->QueryEvent(NewEvent())));
}

TEST_F(CudaTest, ClosingOneBackendUnloadsItsKernelsAndLeavesAnothersContext) {
  Open();
  const StreamHandle stream = NewStream();
  ASSERT_OK(Must(OpenFakeCuda())->LoadKernel(0, kAffine));
  EXPECT_EQ(FakeCuda().CurrentUsage().modules, 0);
  EXPECT_OK(backend_->DescribeStream(stream));
}

TEST_F(CudaTest, AReusedHandleHasANewId) {
  Open();
  const StreamHandle first = Must(backend_->CreateStream(0, "first"));
  const uint64_t id = Must(backend_->DescribeStream(first)).id;
  ASSERT_OK(backend_->DestroyStream(first));
  ASSERT_EQ(NewStream(), first);
  EXPECT_NE(Must(backend_->DescribeStream(first)).id, id);
}

TEST_F(CudaTest, DefaultStreamsAreRelativeToTheDeviceAndOneToTheThread) {
  Open();
  std::byte* memory = NewMemory();
  for (CUstream native : {CUstream{}, CU_STREAM_LEGACY, CU_STREAM_PER_THREAD}) {
    const StreamHandle stream{.native = native};
    const StreamInfo here = Must(backend_->DescribeStream(stream));
    StreamInfo there;
    std::thread([&] { there = Must(backend_->DescribeStream(stream)); }).join();
    EXPECT_EQ(here.thread_relative, native == CU_STREAM_PER_THREAD);
    EXPECT_EQ(here.device_default, native != CU_STREAM_PER_THREAD);
    EXPECT_EQ(here.id != there.id, native == CU_STREAM_PER_THREAD);
    EXPECT_NE(Must(backend_->DescribeStream({.native = native, .device = 1})).id, here.id);
    ASSERT_OK(LaunchAffine(stream, memory, 0, here.id));
    EXPECT_EQ(Read(stream, memory), All(here.id));
    EXPECT_ERROR(backend_->DestroyStream(stream), kInvalidArgument, "default");
  }
}

TEST_F(CudaTest, NothingBreaksTheCaptureOfAGraph) {
  Open();
  const StreamHandle capturing = NewStream();
  const HostProgram cu(FakeCudaPath());
  cu.BeginCapture(capturing.native);
  const EventHandle event = NewEvent();
  EXPECT_ERROR(backend_->DescribeStream(capturing), kFailedPrecondition, "capturing");
  EXPECT_ERROR(backend_->RecordEvent(event, capturing), kFailedPrecondition, "capturing");
  EXPECT_ERROR(backend_->Link(NewStream(), event, capturing), kFailedPrecondition, "capturing");
  EXPECT_ERROR(backend_->RunOnHost(capturing, [] {}), kFailedPrecondition, "capturing");
  EXPECT_ERROR(backend_->DestroyStream(capturing), kFailedPrecondition, "capturing");
  EXPECT_ERROR(backend_->Copy(capturing, NewMemory(0), NewMemory(1), kSize), kFailedPrecondition,
               "capturing");
  EXPECT_ERROR(backend_->Copy(capturing, NewPinned().data(), NewPinned().data(), kSize),
               kFailedPrecondition, "copy between host addresses");

  // The stand-in aborts if any of these is made in the default capture mode.
  const StreamHandle other = NewStream(1);
  const EventHandle timed = NewTimedEvent(1);
  ASSERT_OK(backend_->RecordEvent(timed, other));
  Await(timed);
  EXPECT_OK(backend_->ElapsedTime(timed, timed));
  std::byte* memory = NewMapped(1);
  NewMemory();
  NewPinned();
  ASSERT_OK(backend_->EnablePeerAccess(0, 1));
  ASSERT_OK(LaunchAffine(other, memory, 0, 1));
  EXPECT_EQ(Read(other, memory), All(1));
  cu.GraphExecDestroy(cu.EndCapture(capturing.native));
}

TEST_F(CudaTest, AStickyErrorFailsItsDeviceForGoodAndNoOther) {
  for (const int error : {226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911}) {
    Open();
    const EventHandle event = Must(backend_->CreateEvent(0));
    const StreamHandle healthy = Must(backend_->CreateStream(1, "healthy"));
    FakeCuda().FailDevice(0, error);
    EXPECT_ERROR(backend_->QueryEvent(event), kAborted, "cuda:0 has failed: cuEventQuery");

    const int64_t calls = FakeCuda().TotalCalls();
    EXPECT_ERROR(backend_->Allocate(0, kSize), kAborted, "cuEventQuery");
    EXPECT_ERROR(backend_->WaitEvent(healthy, event), kAborted, "cuda:0");
    EXPECT_EQ(FakeCuda().TotalCalls(), calls);
    Finish(healthy);
    backend_.reset();
  }
}

TEST_F(CudaTest, AnyOtherErrorHasNoEffect) {
  Open();
  const StreamHandle stream = NewStream();
  const auto captured = std::make_shared<int>(0);
  FakeCuda().FailCall("cuLaunchHostFunc", CUDA_ERROR_OUT_OF_MEMORY, 0);
  EXPECT_ERROR(backend_->RunOnHost(stream, [captured] { ++*captured; }), kResourceExhausted,
               "CUDA_ERROR_OUT_OF_MEMORY");
  EXPECT_EQ(captured.use_count(), 1);
  Finish(stream);
  EXPECT_EQ(*captured, 0);
}

TEST_F(CudaTest, AMapThatFailsAtAnyStepLeavesNothingBehind) {
  Open({.device_memory = (8_MiB).count()});
  std::byte* range = NewRange(16_MiB);
  EXPECT_ERROR(backend_->Map(0, range, 10_MiB), kResourceExhausted, "cannot map 10 MiB");
  for (const auto& [function, successes] :
       {std::pair{"cuMemCreate", 0}, {"cuMemMap", 2}, {"cuMemSetAccess", 0}}) {
    FakeCuda().FailCall(function, CUDA_ERROR_OUT_OF_MEMORY, successes);
    EXPECT_ERROR(backend_->Map(0, range, 8_MiB), kResourceExhausted, function);
    EXPECT_EQ(FakeCuda().CurrentUsage().device_bytes, 0);
  }
  ASSERT_OK(backend_->Map(0, range, 8_MiB));
  ASSERT_OK(backend_->Unmap(0, range, 2_MiB));
  EXPECT_EQ(Bytes(FakeCuda().CurrentUsage().device_bytes), 6_MiB);
  EXPECT_OK(backend_->Unmap(0, range + (2_MiB).count(), 6_MiB));
}

TEST_F(CudaTest, AnExtentIsOneAllocationThatPeersCanUse) {
  Open();
  EXPECT_TRUE(Info(1).has_extents);
  std::byte* range = NewRange(32_MiB, 1);
  std::byte* second = range + (16_MiB).count();
  FakeCuda().FailCall("cuMemSetAccess", CUDA_ERROR_OUT_OF_MEMORY, 0);
  EXPECT_ERROR(backend_->MapExtent(1, range, 16_MiB), kResourceExhausted, "cannot map 16 MiB");
  EXPECT_EQ(FakeCuda().CurrentUsage().device_bytes, 0);

  ASSERT_OK(backend_->MapExtent(1, range, 16_MiB));
  ASSERT_OK(backend_->EnablePeerAccess(0, 1));
  ASSERT_OK(backend_->MapExtent(1, second, 16_MiB));
  EXPECT_EQ(FakeCuda().Calls("cuMemCreate"), 3);
  EXPECT_EQ(FakeCuda().Calls("cuMemMap"), 3);
  const StreamHandle peer = NewStream(0);
  for (std::byte* place : {second - kSize.count(), second}) {
    ASSERT_OK(LaunchAffine(peer, place, 0, 42));
    EXPECT_EQ(Read(peer, place), All(42));
  }
  EXPECT_OK(backend_->Unmap(1, range, 32_MiB));
}

TEST_F(CudaTest, MemoryGetsEveryFlagThatTheDriverOffersAndAccepts) {
  // Each flag is absent, offered but refused, or working.
  for (int setting = 0; setting < 9; ++setting) {
    SCOPED_TRACE(setting);
    const int rdma = setting / 3;
    const int exports = setting % 3;
    Open({.has_rdma = rdma > 0,
          .has_export = exports > 0,
          .refuses_rdma = rdma == 1,
          .refuses_export = exports == 1});
    std::byte* range = Must(backend_->Reserve(0, 8_MiB));
    ASSERT_OK(backend_->Map(0, range, 4_MiB));
    const int64_t created = FakeCuda().Calls("cuMemCreate");
    ASSERT_OK(backend_->MapExtent(0, range + (4_MiB).count(), 4_MiB));
    EXPECT_EQ(FakeCuda().Calls("cuMemCreate"), created + 1) << "a refusal is remembered";
    const fake_cuda::Usage usage = FakeCuda().CurrentUsage();
    EXPECT_EQ(Bytes(usage.device_bytes), 8_MiB);
    EXPECT_EQ(Bytes(usage.rdma_bytes), rdma == 2 ? 8_MiB : 0_B);
    EXPECT_EQ(Bytes(usage.exportable_bytes), exports == 2 ? 8_MiB : 0_B);
    ASSERT_OK(backend_->Unmap(0, range, 8_MiB));
    ASSERT_OK(backend_->Unreserve(0, range, 8_MiB));
  }
}

TEST_F(CudaTest, TheGranuleSuitsTheFlags) {
  Open({.rdma_granularity = (4_MiB).count()});
  EXPECT_EQ(Info().granule, 4_MiB);
  NewMapped();
  EXPECT_EQ(Bytes(FakeCuda().CurrentUsage().rdma_bytes), 4_MiB);
}

TEST_F(CudaTest, WakeUpsSleepOnAFewThreadsQueueNothingAndBreakNoCapture) {
  Open();
  const StreamHandle stream = NewStream();
  const StreamHandle capturing = NewStream();
  const EventHandle event = Must(backend_->CreateEvent(0));
  Gate gate(*backend_, stream);
  ASSERT_OK(backend_->RecordEvent(event, stream));
  const HostProgram cu(FakeCudaPath());
  cu.BeginCapture(capturing.native);
  std::atomic<int> woken = 0;
  for (int i = 0; i < 8; ++i) ASSERT_TRUE(backend_->WakeOnCompletion(event, [&] { ++woken; }));
  EXPECT_FALSE(backend_->WakeOnCompletion(event, [] {}));
  while (FakeCuda().Calls("cuEventSynchronize") < 8) std::this_thread::yield();
  EXPECT_EQ(FakeCuda().CurrentUsage().sleeping_threads, 8);
  cu.GraphExecDestroy(cu.EndCapture(capturing.native));

  ASSERT_OK(backend_->DestroyEvent(event));
  EXPECT_EQ(FakeCuda().CurrentUsage().events, 1);
  gate.Open();
  while (woken < 8) std::this_thread::yield();
  EXPECT_EQ(FakeCuda().CurrentUsage().events, 0);
  EXPECT_EQ(FakeCuda().Calls("cuLaunchHostFunc"), 1) << "the gate's";
  EXPECT_EQ(FakeCuda().Calls("cuStreamWaitEvent"), 0);
}

TEST_F(CudaTest, AFailedDeviceWakesItsWaiter) {
  Open();
  const EventHandle event = Must(backend_->CreateEvent(0));
  FakeCuda().FailDevice(0, CUDA_ERROR_ILLEGAL_ADDRESS);
  std::atomic<bool> woken = false;
  ASSERT_TRUE(backend_->WakeOnCompletion(event, [&] { woken = true; }));
  while (!woken) std::this_thread::yield();
  EXPECT_ERROR(backend_->QueryEvent(event), kAborted, "cuda:0 has failed");
}

TEST_F(CudaTest, AWakeUpOnAStuckStreamOutlivesTheBackend) {
  Open();
  const StreamHandle stream = Must(backend_->CreateStream(0, "stuck"));
  const EventHandle event = Must(backend_->CreateEvent(0));
  Gate gate(*backend_, stream);
  ASSERT_OK(backend_->RecordEvent(event, stream));
  std::atomic<bool> woken = false;
  ASSERT_TRUE(backend_->WakeOnCompletion(event, [&] { woken = true; }));
  backend_.reset();
  EXPECT_FALSE(woken);
  gate.Open();
  while (FakeCuda().CurrentUsage().contexts > 0) std::this_thread::yield();
  EXPECT_TRUE(woken);
}

TEST_F(CudaTest, WithoutBlockingEventsThereAreNoWakeUps) {
  backend_ = Must(OpenFakeCuda({}, {.blocking_events = false}));
  EXPECT_FALSE(backend_->WakeOnCompletion(NewEvent(), [] {}));
}

TEST_F(CudaTest, MappingNeedsBothTheAttributeAndTheFunctions) {
  for (const auto& driver :
       {fake_cuda::Options{.can_map = false}, {.missing_function = "cuMemMap"}}) {
    Open(driver);
    EXPECT_FALSE(Info().can_map);
    EXPECT_FALSE(Info().has_extents);
    EXPECT_ERROR(backend_->Reserve(0, 2_MiB), kFailedPrecondition, "Allocate()");
  }
}

TEST_F(CudaTest, PeerAccessThatTheHardwareLacksIsRefused) {
  Open({.can_access_peers = false});
  EXPECT_ERROR(backend_->EnablePeerAccess(0, 1), kFailedPrecondition, "cuda:1");
  EXPECT_NE(NewMapped(1), nullptr);
}

TEST_F(CudaTest, PinningFailsOnOverlapAndPastTheLimit) {
  Open({.pin_limit = kSize.count()});
  auto* page = reinterpret_cast<std::byte*>(NewPinned().data());
  EXPECT_ERROR(backend_->Pin(page, kSize), kInvalidArgument, "ALREADY_REGISTERED");
  alignas(kSize.count()) static std::array<std::byte, kSize.count()> other;
  EXPECT_ERROR(backend_->Pin(other.data(), kSize), kResourceExhausted, "cannot pin 4 KiB");
}

TEST_F(CudaTest, AnOldDriverDoesEverythingButKernels) {
  Open({.driver_version = 12020});
  const StreamHandle stream = NewStream();
  std::byte* memory = NewMapped();
  EXPECT_ERROR(backend_->LoadKernel(0, kAffine), kFailedPrecondition, "supports CUDA 12.2");
  EXPECT_ERROR(LaunchAffine(stream, memory, 1, 1), kFailedPrecondition, "Update the NVIDIA driver");
  ASSERT_OK(backend_->Fill(stream, memory, std::byte{1}, kSize));
  EXPECT_EQ(Read(stream, memory), All(0x01010101));
}

TEST_F(CudaTest, AKernelIsLoadedOnceForEachDevice) {
  Open();
  ASSERT_OK(backend_->LoadKernel(0, kAffine));
  EXPECT_EQ(FakeCuda().Calls("cuModuleGetFunction"), 1);
  for (const int device : {0, 1, 0, 1}) {
    ASSERT_OK(LaunchAffine(NewStream(device), NewMemory(device), 0, 0));
  }
  EXPECT_EQ(FakeCuda().Calls("cuModuleLoadData"), 2);
  EXPECT_EQ(FakeCuda().Calls("cuModuleGetFunction"), 2);
}

TEST_F(CudaTest, ABadNameOrGridIsReported) {
  Open();
  static const Kernel kMisnamed{.name = "tg_test", .cuda_image = kAffine.cuda_image};
  EXPECT_ERROR(backend_->LoadKernel(0, kMisnamed), kNotFound, "\"tg_test\"");
  EXPECT_ERROR(LaunchAffine(NewStream(), NewMemory(), 0, 0, {.threads_per_block = 2048}),
               kInvalidArgument, "2048 threads");
}

}  // namespace
}  // namespace tidegate::test
