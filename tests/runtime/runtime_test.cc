#include "tidegate/runtime/runtime.h"

#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <future>
#include <iostream>
#include <memory>
#include <string>

#include "gtest/gtest.h"
#include "tidegate/device/host/host_backend.h"
#include "tidegate/tests/fake_cuda/fake_cuda.h"
#include "tidegate/tests/support/gate.h"
#include "tidegate/tests/support/spy_backend.h"
#include "tidegate/tests/support/status_matchers.h"

namespace tidegate::test {
namespace {

// Sends a byte through a blob on `stream`'s device and back.
int RoundTrip(Runtime& runtime, const Stream& stream, int value) {
  const HostBuffer source = Must(runtime.NewHostBuffer(1_KiB));
  const HostBuffer target = Must(runtime.NewHostBuffer(1_KiB));
  std::memset(Must(source.WriteOnHost()).data(), value, source.size().count());
  const Blob blob = Must(runtime.NewBlob(1_KiB, stream));
  EXPECT_OK(Copy(blob, source, stream));
  EXPECT_OK(Copy(target, blob, stream));
  return static_cast<int>(Must(target.ReadOnHost()).bytes().back());
}

TEST(RuntimeTest, AutoSaysWhyItChoseTheHost) {
  const auto runtime = Must(Runtime::Open());
  EXPECT_EQ(runtime->device_info().name == "host", !runtime->device_note().empty());
  EXPECT_EQ(RoundTrip(*runtime, Must(runtime->NewStream("s")), 7), 7);
}

TEST(RuntimeTest, BadDevicesAreRefused) {
  for (const char* name : {"", "gpu", "cuda:", "cuda:-1", "cuda:x", "host:0"}) {
    EXPECT_ERROR(Runtime::Open(name), kInvalidArgument, "Use auto, host or cuda:N");
  }
  EXPECT_ERROR(Runtime::Open(DeviceChoice()), kInvalidArgument, "null");
  EXPECT_ERROR(Runtime::Open("host", {.granule = 5000_B}), kInvalidArgument, "granule");
  EXPECT_FALSE(Runtime::Open(DeviceChoice{Must(OpenHostBackend()), 1}).ok());
}

// NOLINTBEGIN(concurrency-mt-unsafe): no other thread runs while the environment changes.

// Prints whether a device that is opened by name offers wake-ups, or why it cannot be opened.
[[noreturn]] void ReportWakeUps(const char* device, const char* setting) {
  if (setting == nullptr) {
    unsetenv("TIDEGATE_CUDA_WAKE_UPS");
  } else {
    setenv("TIDEGATE_CUDA_WAKE_UPS", setting, 1);
  }
  if (const auto runtime = Runtime::Open(device); runtime.ok()) {
    Backend& backend = (*runtime)->backend();
    std::cerr << "wake-ups: " << backend.WakeOnCompletion(Must(backend.CreateEvent(0)), [] {});
  } else {
    std::cerr << runtime.status();
  }
  std::_Exit(0);
}

TEST(RuntimeDeathTest, TheEnvironmentTurnsCudasWakeUpsOff) {
  // Each case is a new process, which finds the stand-in under the driver's name.
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const char* const variable = std::getenv("LD_LIBRARY_PATH");
  const std::string earlier = variable == nullptr ? "" : variable;
  const std::string folder = std::filesystem::path(FakeCudaPath()).parent_path();
  setenv("LD_LIBRARY_PATH", (folder + ":" + earlier).c_str(), 1);
  const testing::ExitedWithCode ends(0);
  for (const char* device : {"cuda", "auto"}) {
    EXPECT_EXIT(ReportWakeUps(device, nullptr), ends, "wake-ups: 1");
    EXPECT_EXIT(ReportWakeUps(device, "1"), ends, "wake-ups: 1");
    EXPECT_EXIT(ReportWakeUps(device, "0"), ends, "wake-ups: 0");
    EXPECT_EXIT(ReportWakeUps(device, "off"), ends, R"(TIDEGATE_CUDA_WAKE_UPS is "off")");
  }
  setenv("LD_LIBRARY_PATH", earlier.c_str(), 1);
}

// NOLINTEND(concurrency-mt-unsafe)

TEST(RuntimeTest, OptionsReachThePoolAndTheArena) {
  const auto runtime = Must(Runtime::Open(
      "HOST", {.budget = 8_KiB, .host_budget = 16_KiB, .granule = 4_KiB, .arena = {.pin = false}}));
  const Stream stream = Must(runtime->NewStream("s"));
  EXPECT_EQ(RoundTrip(*runtime, stream, 1), 1);
  EXPECT_EQ(runtime->pool().granule(), 4_KiB);
  EXPECT_EQ(runtime->arena().pinned(), 0_B);
  EXPECT_ERROR(Must(runtime->NewBlob(9_KiB, stream)).Write(), kResourceExhausted, "is 8 KiB");
  EXPECT_ERROR(runtime->NewHostBuffer(17_KiB), kResourceExhausted, "is 16 KiB");
}

TEST(RuntimeTest, EachDeviceHasItsOwnPoolAndAllIsGivenBack) {
  {
    const auto runtime =
        Must(Runtime::Open(DeviceChoice{Must(OpenFakeCuda()), 1}, {.budget = 2_MiB}));
    const Stream chosen = Must(runtime->NewStream("chosen"));
    EXPECT_EQ(chosen.device(), 1);
    EXPECT_EQ(RoundTrip(*runtime, chosen, 1), 1);
    EXPECT_EQ(RoundTrip(*runtime, Must(runtime->sync().NewStream("other", 0)), 2), 2);
    for (const int device : {0, 1}) {
      EXPECT_EQ(Must(runtime->pool(device)).stats().allocations, 1);
      EXPECT_EQ(Must(runtime->pool(device)).budget().limit(), 2_MiB);
    }
    EXPECT_FALSE(runtime->pool(2).ok());
  }
  EXPECT_EQ(FakeCuda().CurrentUsage(), fake_cuda::Usage());
}

TEST(RuntimeTest, TwoRuntimesShareNothing) {
  auto first = Must(Runtime::Open("host"));
  const auto second = Must(Runtime::Open("host"));
  const Stream own = Must(first->NewStream("s"));
  const Stream foreign = Must(second->NewStream("s"));
  const Blob blob = Must(first->NewBlob(1_KiB, own));
  EXPECT_OK(blob.Write());
  EXPECT_EQ(second->pool().stats().reserved, 0_B);
  EXPECT_FALSE(first->NewBlob(1_KiB, foreign).ok());
  EXPECT_FALSE(blob.Borrow(foreign).ok());
  EXPECT_FALSE(Copy(Must(second->NewHostBuffer(1_KiB)), blob, foreign).ok());
  first.reset();
  EXPECT_EQ(RoundTrip(*second, foreign, 3), 3);
}

TEST(RuntimeTest, BuffersAndViewsThatOutliveItAreSafeToDrop) {
  auto runtime = Must(Runtime::Open("host"));
  const Budget budget = runtime->pool().budget();
  const Budget host_budget = runtime->arena().budget();
  std::byte memory{};
  bool deleted = false;
  {
    const Stream stream = Must(runtime->NewStream("s"));
    const Blob blob = Must(runtime->NewBlob(1_KiB, stream));
    const HostBuffer host = Must(runtime->NewHostBuffer(1_KiB));
    const Blob wrapped =
        Must(Blob::Wrap(runtime->shared_sync(), stream, &memory, 1_B, [&] { deleted = true; }));
    ASSERT_OK(Fill(blob, std::byte{9}, stream));
    ASSERT_OK(Copy(host, blob, stream));
    const ReadView view = Must(blob.Read());
    runtime.reset();
    EXPECT_FALSE(blob.Read().ok());
    EXPECT_EQ(Must(host.ReadOnHost()).bytes().back(), std::byte{9});
  }
  EXPECT_TRUE(deleted);
  EXPECT_EQ(budget.used(), 0_B);
  EXPECT_EQ(host_budget.used(), 0_B);
}

TEST(RuntimeTest, MemoryThatWasNeverFreedIsLeakedWithAWarning) {
  std::string warning;
  auto runtime = Must(
      Runtime::Open("host", {.sync = {.warn = [&](std::string_view text) { warning = text; }}}));
  const Budget budget = runtime->pool().budget();
  ASSERT_OK(runtime->pool().Allocate(1_KiB, Must(runtime->NewStream("s"))));
  runtime.reset();
  EXPECT_NE(warning.find("1 KiB of host was never freed"), std::string::npos);
  EXPECT_EQ(budget.used(), 2_MiB);
}

TEST(RuntimeTest, FailedStreamsMemoryIsNeitherReusedNorWaitedFor) {
  const auto spy = std::make_shared<SpyBackend>(Must(OpenHostBackend()));
  const auto runtime = Must(Runtime::Open(
      DeviceChoice{spy},
      {.budget = 2_MiB, .sync = {.polling = Polling::kManual, .warn = [](std::string_view) {}}}));
  const Stream failed = Must(runtime->NewStream("failed"));
  const Stream healthy = Must(runtime->NewStream("healthy"));
  ASSERT_OK(Must(runtime->NewBlob(2_MiB, failed)).Write());
  spy->FailNext(Call::kRecordEvent, absl::AbortedError("lost"));
  EXPECT_ERROR(runtime->sync().HostWait(failed), kAborted, "lost");
  EXPECT_ERROR(runtime->pool().Allocate(1_KiB, failed), kAborted, "lost");
  EXPECT_ERROR(runtime->pool().Allocate(1_KiB, healthy), kResourceExhausted, "the budget is");
  EXPECT_EQ(Must(runtime->pool().Trim()), 0_B);
  EXPECT_OK(runtime->pool().CheckInvariants());
}

TEST(RuntimeTest, DeleterRunsWithNoFurtherCall) {
  std::promise<void> deleted;
  std::byte memory{};
  const auto runtime = Must(Runtime::Open("host"));
  const Stream stream = Must(runtime->NewStream("s"));
  Gate gate(runtime->backend(), stream.handle());
  ASSERT_OK(Blob::Wrap(runtime->shared_sync(), stream, &memory, 1_B, [&] { deleted.set_value(); }));
  EXPECT_EQ(runtime->sync().stats().releases_pending, 1);
  gate.Open();
  EXPECT_EQ(deleted.get_future().wait_for(std::chrono::seconds(30)), std::future_status::ready);
}

}  // namespace
}  // namespace tidegate::test
