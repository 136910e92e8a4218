// The tests that any backend can run, with or without threads.

#include <bit>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <numeric>
#include <set>
#include <utility>
#include <vector>

#include "gtest/gtest.h"
#include "tidegate/tests/device/conformance.h"
#include "tidegate/tests/support/status_matchers.h"

namespace tidegate::test {
namespace {

TEST_P(BackendTest, DescribesEveryDevice) {
  ASSERT_GE(backend_->device_count(), 1);
  for (int device = 0; device < backend_->device_count(); ++device) {
    const DeviceInfo info = Info(device);
    EXPECT_NE(info.name, "");
    EXPECT_NE(info.description, "");
    EXPECT_GT(info.memory, info.granule);
    EXPECT_GE(info.granule, 256_B);
    EXPECT_TRUE(std::has_single_bit(info.granule.count()));
  }
}

TEST_P(BackendTest, RefusesADeviceThatIsNotThere) {
  for (const int device : {-1, backend_->device_count()}) {
    EXPECT_ERROR(backend_->DescribeDevice(device), kInvalidArgument, "device");
    EXPECT_ERROR(backend_->CreateStream(device, "none"), kInvalidArgument, "device");
    EXPECT_ERROR(backend_->CreateEvent(device), kInvalidArgument, "device");
    EXPECT_ERROR(backend_->CreateTimedEvent(device), kInvalidArgument, "device");
    EXPECT_ERROR(backend_->Allocate(device, kSize), kInvalidArgument, "device");
    EXPECT_ERROR(backend_->Reserve(device, Info().granule), kInvalidArgument, "device");
    EXPECT_ERROR(backend_->EnablePeerAccess(0, device), kInvalidArgument, "device");
    EXPECT_ERROR(backend_->LoadKernel(device, kAffine), kInvalidArgument, "device");
  }
}

TEST_P(BackendTest, StreamIdsAreStableAndNeverReused) {
  std::set<uint64_t> ids;
  for (int i = 0; i < 8; ++i) {
    const StreamHandle stream = Must(backend_->CreateStream(0, "brief"));
    const StreamInfo info = Must(backend_->DescribeStream(stream));
    EXPECT_FALSE(info.thread_relative);
    EXPECT_EQ(Must(backend_->DescribeStream(stream)).id, info.id);
    EXPECT_TRUE(ids.insert(info.id).second);
    EXPECT_OK(backend_->DestroyStream(stream));
  }
}

TEST_P(BackendTest, AnImportedStreamIsOrderedWithOurOwn) {
  const std::shared_ptr<Backend> owner =
      GetParam().shares_streams ? Must(GetParam().open()) : backend_;
  const StreamHandle foreign = Must(owner->CreateStream(0, "foreign"));
  const StreamHandle own = NewStream();
  const EventHandle filled = NewEvent();
  std::byte* memory = NewMemory();
  EXPECT_EQ(Must(backend_->DescribeStream(foreign)).id, Must(owner->DescribeStream(foreign)).id);
  EXPECT_NE(Must(backend_->DescribeStream(foreign)).id, Must(backend_->DescribeStream(own)).id);

  ASSERT_OK(owner->Fill(foreign, memory, std::byte{1}, kSize));
  ASSERT_OK(backend_->RecordEvent(filled, foreign));
  ASSERT_OK(backend_->WaitEvent(own, filled));
  EXPECT_EQ(Read(own, memory), All(0x01010101));
  EXPECT_OK(owner->DestroyStream(foreign));
}

TEST_P(BackendTest, AnEventNeverRecordedIsCompleteAndHoldsNothingUp) {
  const EventHandle event = NewEvent();
  const StreamHandle stream = NewStream();
  EXPECT_TRUE(Must(backend_->QueryEvent(event)));
  ASSERT_OK(backend_->WaitEvent(stream, event));
  Finish(stream);
}

TEST_P(BackendTest, TimedEventsOrderWorkAndAreTimedAcrossStreams) {
  const StreamHandle first = NewStream();
  const StreamHandle second = NewStream();
  const EventHandle start = NewTimedEvent();
  const EventHandle filled = NewTimedEvent();
  const EventHandle end = NewTimedEvent();
  std::byte* memory = NewMemory();
  ASSERT_OK(backend_->RecordEvent(start, first));
  ASSERT_OK(backend_->Fill(first, memory, std::byte{1}, kSize));
  ASSERT_OK(backend_->RecordEvent(filled, first));
  ASSERT_OK(backend_->WaitEvent(second, filled));
  EXPECT_EQ(Read(second, memory), All(0x01010101));
  ASSERT_OK(backend_->RecordEvent(end, second));
  for (const EventHandle event : {start, filled, end}) Await(event);

  const absl::Duration fill = Must(backend_->ElapsedTime(start, filled));
  const absl::Duration whole = Must(backend_->ElapsedTime(start, end));
  EXPECT_GE(fill, absl::ZeroDuration());
  EXPECT_GT(whole, fill);
  EXPECT_EQ(Must(backend_->ElapsedTime(start, start)), absl::ZeroDuration());
  EXPECT_LT(Must(backend_->ElapsedTime(end, start)), absl::ZeroDuration());

  // A new record replaces the event's time.
  ASSERT_OK(backend_->RecordEvent(start, second));
  Await(start);
  EXPECT_GE(Must(backend_->ElapsedTime(end, start)), absl::ZeroDuration());
}

TEST_P(BackendTest, OnlyRecordedTimedEventsOfOneDeviceHaveAnElapsedTime) {
  const auto recorded = [this](EventHandle event) {
    EXPECT_OK(backend_->RecordEvent(event, NewStream(event.device)));
    Await(event);
    return event;
  };
  const EventHandle timed = recorded(NewTimedEvent());
  std::vector<EventHandle> refused = {recorded(NewEvent()), NewTimedEvent()};
  if (backend_->device_count() > 1) refused.push_back(recorded(NewTimedEvent(1)));
  for (const EventHandle event : refused) {
    EXPECT_ERROR(backend_->ElapsedTime(timed, event), kInvalidArgument, "");
    EXPECT_ERROR(backend_->ElapsedTime(event, timed), kInvalidArgument, "");
  }
}

TEST_P(BackendTest, HostFunctionsRunOnceInOrderAndAreThenDestroyed) {
  const StreamHandle stream = NewStream();
  const auto order = std::make_shared<std::vector<int>>();
  for (int i = 0; i < 3; ++i) {
    ASSERT_OK(backend_->RunOnHost(
        stream, [order, number = std::make_unique<int>(i)] { order->push_back(*number); }));
  }
  Finish(stream);
  EXPECT_EQ(*order, (std::vector{0, 1, 2}));
  EXPECT_EQ(order.use_count(), 1);
  EXPECT_ERROR(backend_->RunOnHost(stream, nullptr), kInvalidArgument, "empty");
}

TEST_P(BackendTest, CopiesBetweenEveryKindOfMemory) {
  const StreamHandle stream = NewStream();
  Words pageable(kWords);
  Words other_pageable(kWords);
  std::vector<void*> sources{pageable.data(), NewPinned().data(), NewMemory()};
  std::vector<void*> targets{other_pageable.data(), NewPinned().data(), NewMemory()};
  if (Info().can_map) {
    sources.push_back(NewMapped());
    targets.push_back(NewMapped());
  }
  Words pattern(kWords);
  for (void* from : sources) {
    for (void* to : targets) {
      std::iota(pattern.begin(), pattern.end(), pattern.back() + 1);
      ASSERT_OK(backend_->Copy(stream, from, pattern.data(), kSize));
      Finish(stream);
      ASSERT_OK(backend_->Copy(stream, to, from, kSize));
      EXPECT_EQ(Read(stream, static_cast<std::byte*>(to)), pattern);
    }
  }
}

TEST_P(BackendTest, FillsAndCopiesTouchExactlyTheirBytes) {
  const StreamHandle stream = NewStream();
  std::byte* memory = NewMemory();
  ASSERT_OK(backend_->Fill(stream, memory, std::byte{0}, kSize));
  ASSERT_OK(backend_->Fill(stream, memory + 1, std::byte{0xAB}, 2_B));
  ASSERT_OK(backend_->Copy(stream, memory + 7, memory + 1, 1_B));
  ASSERT_OK(backend_->Fill(stream, nullptr, std::byte{1}, 0_B));
  ASSERT_OK(backend_->Copy(stream, nullptr, nullptr, 0_B));
  Words expected = All(0);
  expected[0] = 0x00ABAB00;
  expected[1] = 0xAB000000;
  EXPECT_EQ(Read(stream, memory), expected);
}

TEST_P(BackendTest, AllocationsAreAligned) {
  std::byte* first = Must(backend_->Allocate(0, 1_B));
  std::byte* second = Must(backend_->Allocate(0, 3_B));
  EXPECT_NE(first, second);
  EXPECT_EQ((reinterpret_cast<uintptr_t>(first) | reinterpret_cast<uintptr_t>(second)) % 256, 0);
  EXPECT_OK(backend_->Free(0, first, 1_B));
  EXPECT_OK(backend_->Free(0, second, 3_B));
}

TEST_P(BackendTest, RunningOutOfMemoryLeavesTheDeviceUsable) {
  EXPECT_ERROR(backend_->Allocate(0, Info().memory * 16), kResourceExhausted, "");
  EXPECT_NE(NewMemory(), nullptr);
}

TEST_P(BackendTest, AnyGranuleOfAMappingCanBeUnmappedAndMappedAgain) {
  if (!Info().can_map) GTEST_SKIP() << "the device cannot map";
  const Bytes granule = Info().granule;
  const StreamHandle stream = NewStream();
  std::byte* first = NewRange(granule * 64);
  std::byte* second = first + granule.count();
  std::byte* third = second + granule.count();
  EXPECT_EQ(reinterpret_cast<uintptr_t>(first) % granule.count(), 0);
  ASSERT_OK(backend_->Map(0, first, granule * 3));
  ASSERT_OK(backend_->Fill(stream, first, std::byte{1}, granule * 3));
  Finish(stream);

  ASSERT_OK(backend_->Unmap(0, second, granule));
  EXPECT_EQ(Read(stream, first), All(0x01010101));
  ASSERT_OK(backend_->Map(0, second, granule));
  ASSERT_OK(backend_->Fill(stream, second, std::byte{2}, granule));
  Words across = All(0x02020202);
  across.back() = 0x01010101;
  EXPECT_EQ(Read(stream, third + sizeof(uint32_t) - kSize.count()), across);
  EXPECT_OK(backend_->Unmap(0, first, granule * 3));
}

TEST_P(BackendTest, RefusesRangesThatBreakTheMappingRules) {
  if (!Info().can_map) GTEST_SKIP() << "the device cannot map";
  const Bytes granule = Info().granule;
  std::byte* range = NewRange(granule * 2);
  EXPECT_ERROR(backend_->Reserve(0, granule + 1_B), kInvalidArgument, "whole");
  EXPECT_ERROR(backend_->Map(0, range + 1, granule), kInvalidArgument, "whole");
  ASSERT_OK(backend_->Map(0, range, granule));
  EXPECT_ERROR(backend_->Map(0, range, granule * 2), kInvalidArgument, "already mapped");
  EXPECT_ERROR(backend_->Unmap(0, range, granule * 2), kInvalidArgument, "mapped");
  EXPECT_ERROR(backend_->Unreserve(0, range, granule * 2), kInvalidArgument, "mapped");
  EXPECT_OK(backend_->Unmap(0, range, granule));
}

TEST_P(BackendTest, OneUnmapCoversExtentsAndGranulesButCutsNoExtent) {
  if (!Info().can_map) GTEST_SKIP() << "the device cannot map";
  const Bytes granule = Info().granule;
  const StreamHandle stream = NewStream();
  std::byte* range = NewRange(granule * 7);
  const auto at = [&](int index) { return range + (granule * index).count(); };
  EXPECT_ERROR(backend_->MapExtent(0, range, granule + 1_B), kInvalidArgument, "whole");
  ASSERT_OK(backend_->MapExtent(0, at(0), granule * 3));
  ASSERT_OK(backend_->Map(0, at(3), granule));
  ASSERT_OK(backend_->MapExtent(0, at(4), granule * 2));
  EXPECT_ERROR(backend_->Map(0, at(1), granule), kInvalidArgument, "already mapped");
  EXPECT_ERROR(backend_->MapExtent(0, at(5), granule * 2), kInvalidArgument, "already mapped");
  EXPECT_ERROR(backend_->Unmap(0, at(4), granule * 3), kInvalidArgument, "mapped");
  if (Info().has_extents) {
    for (const auto& [first, count] : {std::pair{0, 2}, {1, 1}, {2, 2}, {0, 5}}) {
      EXPECT_ERROR(backend_->Unmap(0, at(first), granule * count), kInvalidArgument, "extent");
    }
  }
  ASSERT_OK(backend_->Fill(stream, range, std::byte{1}, granule * 6));
  EXPECT_EQ(Read(stream, at(6) - kSize.count()), All(0x01010101));
  ASSERT_OK(backend_->Unmap(0, range, granule * 6));

  // The extents are forgotten.
  ASSERT_OK(backend_->Map(0, range, granule * 2));
  EXPECT_OK(backend_->Unmap(0, at(1), granule));
  EXPECT_OK(backend_->Unmap(0, at(0), granule));
}

TEST_P(BackendTest, PinsOnlyWholePagesAndCanPinThemAgain) {
  auto* page = reinterpret_cast<std::byte*>(NewPinned().data());
  ASSERT_OK(backend_->Unpin(page, kSize));
  EXPECT_ERROR(backend_->Pin(page + 1, kSize - 1_B), kInvalidArgument, "whole");
  EXPECT_OK(backend_->Pin(page, kSize));
}

TEST_P(BackendTest, KernelsRunInOrderOnAnyGrid) {
  const StreamHandle stream = NewStream();
  std::byte* memory = NewMemory();
  Words words(kWords);
  std::iota(words.begin(), words.end(), 0);
  ASSERT_OK(backend_->Copy(stream, memory, words.data(), kSize));
  ASSERT_OK(LaunchAffine(stream, memory, 3, 1, {}));
  ASSERT_OK(LaunchAffine(stream, memory, 5, 2, {.blocks = 7, .threads_per_block = 33}));
  ASSERT_OK(LaunchAffine(stream, memory, 2, 0, {.blocks = 16, .threads_per_block = 256}));
  const Words result = Read(stream, memory);
  for (uint32_t& word : words) word = (30 * word) + 14;
  EXPECT_EQ(result, words);
}

TEST_P(BackendTest, RefusesAKernelWithNoFormThatItCanRun) {
  static constexpr Kernel kEmpty{.name = "empty"};
  EXPECT_ERROR(backend_->LoadKernel(0, kEmpty), kInvalidArgument, "empty");
  EXPECT_ERROR(backend_->Launch(NewStream(), kEmpty, {}, {}), kInvalidArgument, "empty");
}

TEST_P(BackendTest, RefusesHandlesOfAnotherDevice) {
  if (backend_->device_count() < 2) GTEST_SKIP() << "needs two devices";
  const StreamHandle stream = NewStream(1);
  EXPECT_ERROR(backend_->DescribeStream({.native = stream.native, .device = 0}), kInvalidArgument,
               "device");
  EXPECT_ERROR(backend_->RecordEvent(NewEvent(0), stream), kInvalidArgument, "device");
}

TEST_P(BackendTest, CopiesBetweenDevicesOnEitherStreamWithoutPeerAccess) {
  if (backend_->device_count() < 2) GTEST_SKIP() << "needs two devices";
  const std::vector streams{NewStream(0), NewStream(1)};
  uint8_t value = 0;
  for (const bool mapped : {false, Info(0).can_map && Info(1).can_map}) {
    std::byte* from = mapped ? NewMapped(0) : NewMemory(0);
    std::byte* to = mapped ? NewMapped(1) : NewMemory(1);
    for (const StreamHandle copier : streams) {
      ASSERT_OK(backend_->Fill(streams[0], from, std::byte{++value}, kSize));
      Finish(streams[0]);
      ASSERT_OK(backend_->Copy(copier, to, from, kSize));
      Finish(copier);
      EXPECT_EQ(Read(streams[1], to), All(value * 0x01010101U));
    }
  }
}

TEST_P(BackendTest, PeerAccessCoversPresentAndFutureMemory) {
  EXPECT_OK(backend_->EnablePeerAccess(0, 0));
  if (backend_->device_count() < 2) GTEST_SKIP() << "needs two devices";
  std::vector<std::byte*> places;
  const auto add_places = [&] {
    places.push_back(NewMemory(1));
    if (Info(1).can_map) places.push_back(NewMapped(1));
  };
  add_places();
  const absl::Status enabled = backend_->EnablePeerAccess(0, 1);
  if (GetParam().optional && absl::IsFailedPrecondition(enabled)) GTEST_SKIP() << enabled.message();
  ASSERT_OK(enabled);
  ASSERT_OK(backend_->EnablePeerAccess(0, 1));
  add_places();
  const StreamHandle user = NewStream(0);
  const StreamHandle owner = NewStream(1);
  for (std::byte* place : places) {
    ASSERT_OK(LaunchAffine(user, place, 0, 42));
    Finish(user);
    EXPECT_EQ(Read(owner, place), All(42));
  }
}

}  // namespace
}  // namespace tidegate::test
