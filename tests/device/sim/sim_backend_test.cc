#include "tidegate/device/sim/sim_backend.h"

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "gtest/gtest.h"
#include "tidegate/runtime/runtime.h"
#include "tidegate/tests/device/conformance.h"
#include "tidegate/tests/support/status_matchers.h"

namespace tidegate::test {
namespace {

using enum SimSchedule;

Subject Sim(std::string name, const SimOptions& options) {
  return {.name = std::move(name), .open = [options] { return SimBackend::Open(options); }};
}

INSTANTIATE_TEST_SUITE_P(
    Sim, BackendTest,
    testing::Values(Sim("Prompt", {.schedule = kPrompt, .devices = 2}),
                    Sim("Uneven", {.schedule = kUneven, .devices = 2, .granule = 2_MiB}),
                    Sim("Starving", {.schedule = kStarving, .devices = 2, .can_map = false}),
                    Sim("LastMoment", {.schedule = kLastMoment, .devices = 2}),
                    Sim("Extents", {.devices = 2, .has_extents = true})),
    testing::PrintToStringParamName());

// The order in which "ab" on one stream and "xy" on another run.
std::string Interleaving(uint64_t seed, bool y_waits_for_a) {
  const auto sim = Must(SimBackend::Open({.seed = seed}));
  const StreamHandle first = Must(sim->CreateStream(0, "first"));
  const StreamHandle second = Must(sim->CreateStream(0, "second"));
  const EventHandle after_a = Must(sim->CreateEvent(0));
  std::string order;
  EXPECT_OK(sim->RunOnHost(first, [&] { order += 'a'; }));
  EXPECT_OK(sim->RecordEvent(after_a, first));
  EXPECT_OK(sim->RunOnHost(first, [&] { order += 'b'; }));
  EXPECT_OK(sim->RunOnHost(second, [&] { order += 'x'; }));
  if (y_waits_for_a) {
    EXPECT_OK(sim->WaitEvent(second, after_a));
  }
  // Neither may change the wait that is already queued.
  EXPECT_OK(sim->RecordEvent(after_a, second));
  EXPECT_OK(sim->DestroyEvent(after_a));
  EXPECT_OK(sim->RunOnHost(second, [&] { order += 'y'; }));
  EXPECT_OK(sim->DestroyStream(first));
  sim->Drain();
  return order;
}

TEST(SimBackendTest, SeedsReachEveryLegalOrderAndNoOther) {
  std::set<std::string> unordered;
  std::set<std::string> ordered;
  for (uint64_t seed = 0; seed < 500; ++seed) {
    unordered.insert(Interleaving(seed, false));
    ordered.insert(Interleaving(seed, true));
  }
  EXPECT_EQ(ordered, (std::set<std::string>{"abxy", "axby", "axyb", "xaby", "xayb"}));
  ordered.insert("xyab");
  EXPECT_EQ(unordered, ordered);
}

TEST(SimBackendTest, TheSameSeedGivesTheSameRun) {
  for (uint64_t seed = 0; seed < 100; ++seed) {
    EXPECT_EQ(Interleaving(seed, false), Interleaving(seed, false));
  }
}

TEST(SimBackendTest, AtTheLastMomentOnlyWhatAnEventNeedsRuns) {
  const auto sim = Must(SimBackend::Open({.schedule = kLastMoment}));
  const StreamHandle stream = Must(sim->CreateStream(0, "asked"));
  const EventHandle event = Must(sim->CreateEvent(0));
  std::string ran;
  ASSERT_OK(sim->RunOnHost(Must(sim->CreateStream(0, "other")), [&] { ran += "other"; }));
  ASSERT_OK(sim->RunOnHost(stream, [&] { ran += "before"; }));
  ASSERT_OK(sim->RecordEvent(event, stream));
  ASSERT_OK(sim->RunOnHost(stream, [&] { ran += "after"; }));
  EXPECT_FALSE(Must(sim->QueryEvent(event)));
  while (!Must(sim->QueryEvent(event))) EXPECT_EQ(ran, "");
  EXPECT_EQ(ran, "before");
}

TEST(SimBackendTest, PoisonsMemoryThatIsNewOrGivenBack) {
  const auto sim = Must(SimBackend::Open({.granule = 256_B, .memory = 512_B}));
  std::byte* range = Must(sim->Reserve(0, 1_KiB));
  ASSERT_OK(sim->Map(0, range, 512_B));
  EXPECT_EQ(range[511], kSimPoison);
  EXPECT_ERROR(sim->Map(0, range + 512, 256_B), kResourceExhausted, "no room");
  EXPECT_ERROR(sim->Map(0, range + 1024, 256_B), kInvalidArgument, "not inside");
  range[255] = range[256] = std::byte{1};
  ASSERT_OK(sim->Unmap(0, range + 256, 256_B));
  EXPECT_EQ(range[255], std::byte{1});
  EXPECT_EQ(range[256], kSimPoison);
  EXPECT_EQ(Must(sim->Allocate(0, 3_B))[2], kSimPoison);
  EXPECT_EQ(sim->holdings(), (SimBackend::Holdings{.memory = 259_B, .address_space = 1_KiB}));
}

TEST(SimBackendTest, AFailedCallHasNoEffectAndOnlyAnAbortLasts) {
  const auto sim = Must(SimBackend::Open());
  sim->FailCall(1, absl::InternalError("once"));
  EXPECT_OK(sim->CreateEvent(0));
  EXPECT_EQ(sim->failed_call(), std::nullopt);
  EXPECT_ERROR(sim->CreateStream(0, "never"), kInternal, "once");
  EXPECT_EQ(sim->failed_call(), SimBackend::Call::kCreateStream);
  EXPECT_OK(sim->CreateEvent(0));
  sim->FailCall(sim->calls(), absl::AbortedError("for good"));
  EXPECT_ERROR(sim->Allocate(0, 1_B), kAborted, "for good");
  EXPECT_ERROR(sim->CreateEvent(0), kAborted, "for good");
  EXPECT_EQ(sim->holdings(), SimBackend::Holdings{.events = 2});
}

TEST(SimBackendTest, RefusesBadOptionsAndWhatItDidNotHandOut) {
  EXPECT_ERROR(SimBackend::Open({.devices = 0}), kInvalidArgument, "0 devices");
  EXPECT_ERROR(SimBackend::Open({.granule = 128_B}), kInvalidArgument, "granule");
  EXPECT_ERROR(SimBackend::Open({.granule = 300_B}), kInvalidArgument, "granule");
  EXPECT_ERROR(SimBackend::Open({.memory = Bytes::Unlimited()}), kInvalidArgument, "memory");
  const auto sim = Must(SimBackend::Open());
  const EventHandle event = Must(sim->CreateEvent(0));
  ASSERT_OK(sim->DestroyEvent(event));
  EXPECT_ERROR(sim->QueryEvent(event), kInvalidArgument, "destroyed");
  std::byte* memory = Must(sim->Allocate(0, 8_B));
  EXPECT_ERROR(sim->Free(0, memory, 4_B), kInvalidArgument, "handed out");
  EXPECT_ERROR(sim->Unpin(memory, 8_B), kInvalidArgument, "pinned");
}

TEST(SimBackendTest, ThreadsCanShareARuntimeThatOnlyPolls) {
  for (const SimSchedule schedule : {kUneven, kLastMoment}) {
    const auto sim = Must(SimBackend::Open({.schedule = schedule}));
    auto runtime = Must(Runtime::Open({.backend = sim}, {.budget = 16_KiB}));
    const auto round_trips = [&](uint8_t value) {
      const Stream stream = Must(runtime->NewStream("worker"));
      const HostBuffer host = Must(runtime->NewHostBuffer(4_KiB));
      for (int round = 0; round < 5; ++round, ++value) {
        const Blob blob = Must(runtime->NewBlob(4_KiB, stream));
        ASSERT_OK(Fill(blob, std::byte{value}, stream));
        ASSERT_OK(Copy(host, blob, stream));
        EXPECT_EQ(Must(host.ReadOnHost()).bytes().back(), std::byte{value});
      }
    };
    {
      const std::array threads = {std::jthread(round_trips, 10), std::jthread(round_trips, 20),
                                  std::jthread(round_trips, 30)};
    }
    runtime.reset();
    EXPECT_EQ(sim->holdings(), SimBackend::Holdings());
  }
}

}  // namespace
}  // namespace tidegate::test
