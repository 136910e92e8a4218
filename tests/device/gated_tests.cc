// The tests that hold a stream or use threads. None holds two streams at once, because CUDA may run
// all host functions on one thread.

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <thread>
#include <vector>

#include "gtest/gtest.h"
#include "tidegate/tests/device/conformance.h"
#include "tidegate/tests/support/gate.h"
#include "tidegate/tests/support/status_matchers.h"

namespace tidegate::test {
namespace {

TEST_P(GatedBackendTest, NoSubmissionWaitsForTheStream) {
  const StreamHandle stream = NewStream();
  const EventHandle done = NewEvent();
  std::byte* memory = NewMemory();
  const std::span<uint32_t> input = NewPinned(1);
  const std::span<uint32_t> middle = NewPinned();
  const std::span<uint32_t> output = NewPinned();
  ASSERT_OK(backend_->LoadKernel(0, kAffine));

  Gate gate(*backend_, stream);
  ASSERT_OK(backend_->Fill(stream, memory, std::byte{9}, kSize));
  ASSERT_OK(backend_->Copy(stream, memory, input.data(), kSize));
  ASSERT_OK(LaunchAffine(stream, memory, 10, 1));
  ASSERT_OK(LaunchAffine(stream, memory, 10, 2));
  ASSERT_OK(backend_->Copy(stream, middle.data(), memory, kSize));
  ASSERT_OK(backend_->Copy(stream, output.data(), middle.data(), kSize));
  ASSERT_OK(backend_->RecordEvent(done, stream));
  EXPECT_FALSE(Must(backend_->QueryEvent(done)));
  EXPECT_EQ(output[0], 0);

  // A pinned source is read when the copy runs, and a kernel's parameters at its launch.
  input[0] = 7;
  gate.Open();
  Await(done);
  EXPECT_EQ(output[0], 712);
  EXPECT_EQ(output.back(), 112);
}

TEST_P(GatedBackendTest, AHeldStreamHoldsNoOther) {
  const StreamHandle held = NewStream();
  const StreamHandle free = NewStream();
  std::byte* memory = NewMemory();
  const std::span<uint32_t> output = NewPinned();
  const Gate gate(*backend_, held);
  ASSERT_OK(backend_->Fill(free, memory, std::byte{3}, kSize));
  ASSERT_OK(backend_->Copy(free, output.data(), memory, kSize));
  Finish(free);
  EXPECT_EQ(output.back(), 0x03030303);
}

TEST_P(GatedBackendTest, AnEventCoversOnlyTheWorkBeforeItsLastRecord) {
  const StreamHandle stream = NewStream();
  const EventHandle event = NewEvent();
  ASSERT_OK(backend_->RecordEvent(event, stream));
  Gate gate(*backend_, stream);
  Await(event);
  ASSERT_OK(backend_->RecordEvent(event, stream));
  EXPECT_FALSE(Must(backend_->QueryEvent(event)));
  gate.Open();
  Await(event);
}

TEST_P(GatedBackendTest, ATimedEventTakesItsTimeWhenItsStreamReachesIt) {
  const StreamHandle held = NewStream();
  const StreamHandle free = NewStream();
  const EventHandle recorded_first = NewTimedEvent();
  const EventHandle reached_first = NewTimedEvent();
  Gate gate(*backend_, held);
  ASSERT_OK(backend_->RecordEvent(recorded_first, held));
  ASSERT_OK(backend_->RecordEvent(reached_first, free));
  Await(reached_first);
  EXPECT_FALSE(Must(backend_->QueryEvent(recorded_first)));
  EXPECT_ERROR(backend_->ElapsedTime(reached_first, recorded_first), kFailedPrecondition, "");
  gate.Open();
  Await(recorded_first);
  EXPECT_GT(Must(backend_->ElapsedTime(reached_first, recorded_first)), absl::ZeroDuration());
}

TEST_P(GatedBackendTest, AWaitOutlivesItsEventAndCrossesDevices) {
  for (const int device : {0, backend_->device_count() - 1}) {
    const StreamHandle producer = NewStream(0);
    const StreamHandle idle = NewStream(0);
    const StreamHandle consumer = NewStream(device);
    const EventHandle produced = Must(backend_->CreateEvent(0));
    const EventHandle consumed = NewEvent(device);
    std::byte* from = NewMemory(0);
    std::byte* to = NewMemory(device);
    // A driver may set up its path between two devices in the first copy.
    ASSERT_OK(backend_->Copy(consumer, to, from, kSize));
    Finish(consumer);

    Gate gate(*backend_, producer);
    ASSERT_OK(backend_->Fill(producer, from, std::byte{5}, kSize));
    ASSERT_OK(backend_->RecordEvent(produced, producer));
    ASSERT_OK(backend_->WaitEvent(consumer, produced));
    ASSERT_OK(backend_->RecordEvent(produced, idle));
    Await(produced);
    ASSERT_OK(backend_->DestroyEvent(produced));
    ASSERT_OK(backend_->Copy(consumer, to, from, kSize));
    ASSERT_OK(backend_->RecordEvent(consumed, consumer));
    Finish(idle);
    EXPECT_FALSE(Must(backend_->QueryEvent(consumed)));
    gate.Open();
    EXPECT_EQ(Read(consumer, to), All(0x05050505));
  }
}

TEST_P(GatedBackendTest, AWaitIgnoresALaterRecord) {
  const StreamHandle held = NewStream();
  const StreamHandle waiter = NewStream();
  const EventHandle event = NewEvent();
  ASSERT_OK(backend_->RecordEvent(event, held));
  const Gate gate(*backend_, held);
  ASSERT_OK(backend_->WaitEvent(waiter, event));
  ASSERT_OK(backend_->RecordEvent(event, held));
  Finish(waiter);
  EXPECT_FALSE(Must(backend_->QueryEvent(event)));
}

TEST_P(GatedBackendTest, DestroyingAStreamReturnsAtOnceAndItsWorkStillRuns) {
  const StreamHandle stream = Must(backend_->CreateStream(0, "doomed"));
  const EventHandle done = NewEvent();
  std::atomic<std::thread::id> ran_on = std::this_thread::get_id();
  Gate gate(*backend_, stream);
  ASSERT_OK(backend_->RunOnHost(stream, [&] { ran_on = std::this_thread::get_id(); }));
  ASSERT_OK(backend_->RecordEvent(done, stream));
  ASSERT_OK(backend_->DestroyStream(stream));
  EXPECT_FALSE(Must(backend_->QueryEvent(done)));
  gate.Open();
  Await(done);
  EXPECT_NE(ran_on.load(), std::this_thread::get_id());
}

TEST_P(GatedBackendTest, AWakeUpFollowsItsOwnRecordAndHoldsUpNothing) {
  const StreamHandle held = NewStream();
  const StreamHandle other = NewStream();
  const EventHandle passed = NewEvent();
  const EventHandle stuck = Must(backend_->CreateEvent(0));
  const auto woken = std::make_shared<std::atomic<int>>(0);
  const auto add = [woken](int amount) { return [woken, amount] { *woken += amount; }; };
  Gate gate(*backend_, held);
  ASSERT_OK(backend_->RecordEvent(stuck, held));
  const bool accepted = backend_->WakeOnCompletion(stuck, add(10));
  ASSERT_OK(backend_->DestroyEvent(stuck));
  if (!accepted) GTEST_SKIP() << "the backend has no wake-ups";

  ASSERT_OK(backend_->RecordEvent(passed, other));
  ASSERT_TRUE(backend_->WakeOnCompletion(passed, add(1)));
  while (*woken == 0) std::this_thread::yield();
  Finish(other);
  EXPECT_EQ(*woken, 1);
  gate.Open();
  while (*woken == 1) std::this_thread::yield();
  EXPECT_EQ(*woken, 11);
}

TEST_P(GatedBackendTest, ManyThreadsShareAStream) {
  constexpr int kThreads = 4;
  constexpr int kRounds = 50;
  const StreamHandle stream = NewStream();
  std::byte* memory = NewMemory();
  ASSERT_OK(backend_->Fill(stream, memory, std::byte{0}, kSize));
  std::vector<std::jthread> threads(kThreads);
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      for (int round = 0; round < kRounds; ++round) EXPECT_OK(LaunchAffine(stream, memory, 1, 1));
      Finish(stream);
    });
  }
  threads.clear();
  EXPECT_EQ(Read(stream, memory), All(kThreads * kRounds));
}

}  // namespace
}  // namespace tidegate::test
