// Storages that come and go: removal, adoption and parts.

#include <array>
#include <latch>
#include <memory>
#include <string>

#include "gtest/gtest.h"
#include "tests/offload/offloaded_model.h"
#include "tidegate/sync/graph_capture.h"
#include "tidegate/tests/support/gate.h"

namespace tidegate::test {
namespace {

class DynamicTest : public testing::TestWithParam<std::string> {};

void FillUnder(Model& model, UnitId unit, StorageId storage, char value) {
  const Lease lease = Must(model->Acquire(unit, model.stream, LeaseAccess::kWrite));
  const std::span<std::byte> bytes = lease.mutable_bytes(storage);
  EXPECT_OK(model.runtime->backend().Fill(model.stream.handle(), bytes.data(),
                                          static_cast<std::byte>(value), Bytes(bytes.size())));
}

Allocation FilledAllocation(Model& model, Bytes size, char value) {
  const Allocation memory = Must(model.runtime->pool().Allocate(size, model.stream));
  EXPECT_OK(model.runtime->backend().Fill(model.stream.handle(), memory.data(),
                                          static_cast<std::byte>(value), size));
  return memory;
}

TEST_P(DynamicTest, RemovedStoragesGiveBackTheirMemoryAndHomes) {
  // The spill file has room for one at a time.
  Model model(GetParam(), 2 * kLayer, {.pinned_limit = 16_KiB, .spill_limit = kLayer});
  for (char round = 1; round < 6; ++round) {
    const StorageId storage = Must(model->AddStorage("activation", kLayer));
    const UnitId unit = Must(model->AddUnit({.name = "step", .writes = {storage}}));
    FillUnder(model, unit, storage, round);
    ASSERT_OK(model->SendHome(storage));
    EXPECT_EQ(model->stats().spilled, kLayer);
    EXPECT_TRUE(model.Contents(storage, kLayer) == std::string(kLayer.count(), round));
    ASSERT_OK(model->RemoveUnit(unit));
    ASSERT_OK(model->RemoveStorage(storage));
    EXPECT_EQ(model->stats().spilled, 0_B);
    EXPECT_EQ(model.runtime->pool().stats().live, 0_B);
    EXPECT_ERROR(model->Discard(storage), kInvalidArgument, "was removed");
    EXPECT_ERROR(model->Acquire(unit, model.stream), kInvalidArgument, "was removed");
  }
}

TEST_P(DynamicTest, ANewHomeWaitsForOneThatIsStillBeingWritten) {
  Model model(GetParam(), 4 * kLayer, {.pinned_limit = 16_KiB, .spill_limit = kLayer});
  for (char round = 1; round < 50; ++round) {
    const StorageId storage = Must(model->AddStorage("activation", kLayer));
    const UnitId unit = Must(model->AddUnit({.name = "step", .writes = {storage}}));
    FillUnder(model, unit, storage, round);
    ASSERT_OK(model->SendHome(storage));
    ASSERT_OK(model->RemoveUnit(unit));
    ASSERT_OK(model->RemoveStorage(storage));
  }
}

TEST_P(DynamicTest, RemovingWhatIsInUseIsRefused) {
  Model model(GetParam(), 4 * kLayer);
  model.AddLayers(1, HomeKind::kMemory, /*written=*/true);
  const StorageId part = Must(model->AddPart("half", StorageId{0}, 0_B, kGranule));
  {
    const Lease lease = Must(model->Acquire(UnitId{0}, model.stream));
    model.Work(lease, UnitId{0}, model.stream);
    EXPECT_ERROR(model->RemoveUnit(UnitId{0}), kFailedPrecondition, "is leased");
    EXPECT_ERROR(model->SendHome(StorageId{0}), kFailedPrecondition, "is leased");
  }
  EXPECT_ERROR(model->RemoveStorage(StorageId{0}), kFailedPrecondition, "\"half\"");
  ASSERT_OK(model->RemoveStorage(part));
  EXPECT_ERROR(model->RemoveStorage(StorageId{0}), kFailedPrecondition, "a unit lists it");
  ASSERT_OK(model->RemoveUnit(UnitId{0}));
  ASSERT_OK(model->RemoveStorage(StorageId{0}));
  EXPECT_TRUE(model.homes[0] == model.expected[0]) << "the caller's memory lacks the changes";
}

TEST_P(DynamicTest, ThePlanForgetsRemovedUnits) {
  Model model(GetParam(), 4 * kLayer);
  model.AddLayers(8, HomeKind::kFile);
  model.RunAll(2);
  for (const uint32_t odd : {1, 3, 5, 7}) {
    ASSERT_OK(model->RemoveUnit(UnitId{odd}));
    ASSERT_OK(model->RemoveStorage(StorageId{odd}));
  }
  const Plan plan = Must(model->plan());
  EXPECT_EQ(plan.moved_per_pass, 0_B);
  EXPECT_TRUE(plan.resident.at(6));
  model.Run({0, 2, 4, 6});
  EXPECT_EQ(model.LoadedBy([&] { model.Run({0, 2, 4, 6}); }), 0_B);
}

TEST_P(DynamicTest, AHoldEndsUnlessAGraphNeedsIt) {
  Model model(GetParam(), 2 * kLayer);
  model.AddLayers(3, HomeKind::kConstMemory);
  ASSERT_OK(model->Hold("layer 0"));
  model.RunAll();
  EXPECT_ERROR(model->SendHome(StorageId{0}), kFailedPrecondition, "is held");
  {
    GraphCapture capture =
        Must(GraphCapture::Begin(model.runtime->shared_sync(), {&model.stream, 1}));
    ASSERT_OK(model->Acquire(UnitId{0}, model.stream));
    ASSERT_OK(capture.End());
    EXPECT_ERROR(model->RemoveHold("layer 0"), kFailedPrecondition, "a graph");
    EXPECT_ERROR(model->RemoveUnit(UnitId{0}), kFailedPrecondition, "a graph");
  }
  ASSERT_OK(model->RemoveHold("layer 0"));
  EXPECT_ERROR(model->RemoveHold("layer 9"), kNotFound, "layer 9");
  ASSERT_OK(model.runtime->pool().budget().SetLimit(kLayer));
  model.RunAll();
}

TEST_P(DynamicTest, AdoptedAllocationsAreEvictedForNewOnes) {
  Model model(GetParam(), 2 * kLayer);
  std::vector<StorageId> adopted;
  for (char value = 0; value < 6; ++value) {
    const Allocation memory = FilledAllocation(model, kLayer - 100_B, value);
    adopted.push_back(Must(model->Adopt("activation", memory, model.stream)));
  }
  EXPECT_EQ(model->stats().loaded, 0_B);
  for (char value = 0; const StorageId storage : adopted)
    EXPECT_TRUE(model.Contents(storage, kLayer - 100_B) ==
                std::string(kLayer.count() - 100, value++));

  const Allocation freed = FilledAllocation(model, 1_KiB, 0);
  ASSERT_OK(model.runtime->pool().Free(freed));
  EXPECT_ERROR(model->Adopt("stale", freed, model.stream), kInvalidArgument, "already freed");
  EXPECT_ERROR(model->Adopt("null", DeviceRange{.size = 1_B}, model.stream), kInvalidArgument,
               "null");
}

TEST_P(DynamicTest, APartNeedsOnlyItsOwnBytesOnTheDevice) {
  for (const HomeKind kind :
       {HomeKind::kFile, HomeKind::kConstMemory, HomeKind::kMemory, HomeKind::kNone}) {
    SCOPED_TRACE(static_cast<int>(kind));
    Model model(GetParam(), kLayer, {.pinned_limit = 16_KiB});
    const StorageId whole = model.AddStorage(5 * kLayer + 7_B, kind);
    std::string& expected = model.expected[0];
    // Neighbours that share pages, one that overlaps both, and the tail.
    char value = 0;
    for (const auto& [offset, size] :
         {std::pair(100, 9000), {9100, 12'000}, {8192, 4096}, {163'000, 847}}) {
      const StorageId part = Must(model->AddPart("part", whole, Bytes(offset), Bytes(size)));
      EXPECT_TRUE(model.Contents(part, Bytes(size)) == expected.substr(offset, size));
      FillUnder(model, Must(model->AddUnit({.reads = {part}})), part, ++value);
      expected.replace(offset, size, size, value);
    }
    model.VerifyContents();
    EXPECT_TRUE(model.Contents(StorageId{1}, 9000_B) == expected.substr(100, 9000));
    EXPECT_LT(model->stats().loaded, 2 * kLayer);
  }
}

TEST_P(DynamicTest, AWholeAndItsPartSeeEachOthersWrites) {
  Model model(GetParam(), 4 * kLayer);
  model.AddLayers(1, HomeKind::kFile, /*written=*/true);
  const StorageId part = Must(model->AddPart("part", StorageId{0}, 10_B, 5000_B));
  const UnitId of_part = Must(model->AddUnit({.name = "of part", .reads = {part}}));
  for (char round = 0; round < 3; ++round) {
    model.Run({0});
    EXPECT_TRUE(model.Contents(part, 5000_B) == model.expected[0].substr(10, 5000));
    FillUnder(model, of_part, part, round);
    model.expected[0].replace(10, 5000, 5000, round);
  }
  model.Run({0});

  const Lease reading = Must(model->Acquire(of_part, model.stream));
  EXPECT_ERROR(model->Acquire(UnitId{0}, model.stream), kFailedPrecondition, "overlaps it");
  EXPECT_ERROR(model->AddPart("long", part, 4000_B, 1001_B), kInvalidArgument, "has 5000");
}

TEST_P(DynamicTest, AFileCanBeReadInPlaceAtAnyOffset) {
  Model model(GetParam(), 2 * kLayer);
  const std::string file = RandomBytes(100'000, 1);
  const std::string path = model.folder.Write("weights", file);
  for (const auto& [offset, size] :
       {std::pair(13, 20'000), {4096, 100}, {8191, 2}, {75'001, 24'999}}) {
    model.expected.push_back(file.substr(offset, size));
    model.AddUnit(
        {.writes = {Must(model->AddStorage("s", Must(FileRange::Open(path, offset, Bytes(size))),
                                           FilePlacement::kInPlace))}});
  }
  model.RunAll(3);
  model.VerifyContents();
}

INSTANTIATE_TEST_SUITE_P(On, DynamicTest, testing::Values("host", "sim", "segments", "stand_in"),
                         [](const auto& test) { return test.param; });

TEST(DynamicOnHostTest, WhatAGraphWroteGoesHomeWhenItIsRemoved) {
  Model model("host", 2 * kLayer);
  model.AddLayers(1, HomeKind::kMemory, /*written=*/true);
  ASSERT_OK(model->Hold("layer 0"));
  {
    GraphCapture capture =
        Must(GraphCapture::Begin(model.runtime->shared_sync(), {&model.stream, 1}));
    std::byte* const address =
        Must(model->Acquire(UnitId{0}, model.stream)).mutable_bytes(StorageId{0}).data();
    ASSERT_OK(capture.End());
    ASSERT_OK(model->Flush());
    ASSERT_OK(capture.Use(model.stream));
    ASSERT_OK(model.runtime->backend().Fill(model.stream.handle(), address, std::byte{'g'}, 1_B));
    EXPECT_ERROR(model->AddPart("part", StorageId{0}, 0_B, 1_B), kFailedPrecondition, "a graph");
  }
  ASSERT_OK(model->RemoveUnit(UnitId{0}));
  ASSERT_OK(model->RemoveStorage(StorageId{0}));
  EXPECT_EQ(model.homes[0][0], 'g');
}

TEST(DynamicOnHostTest, AGraphCannotUseAStorageThatHasParts) {
  Model model("host", 2 * kLayer);
  model.AddLayers(1, HomeKind::kMemory);
  ASSERT_OK(model->Hold("layer 0"));
  ASSERT_OK(model->AddPart("part", StorageId{0}, 0_B, 1_B));
  const GraphCapture capture =
      Must(GraphCapture::Begin(model.runtime->shared_sync(), {&model.stream, 1}));
  EXPECT_ERROR(model->Acquire(UnitId{0}, model.stream), kFailedPrecondition, "has parts");
}

TEST(DynamicOnHostTest, WritesToAMappedHomeSpareTheDevicesChangesToOtherParts) {
  Model model("host", 2 * kLayer);
  MappedHomes homes({.spill_dir = model.folder.path()});
  const auto home = Must(homes.New(kLayer));
  const StorageId whole = Must(model->AddStorage("whole", home));
  const StorageId part = Must(model->AddPart("part", whole, kGranule, 10_B));
  const UnitId unit = Must(model->AddUnit({.writes = {part}}));
  {
    const Lease lease = Must(model->AcquireOnHost(unit));
    lease.mutable_bytes(part)[0] = std::byte{'d'};
    home->bytes()[0] = std::byte{'h'};
    EXPECT_EQ(Must(model->TakeWrites()), 1);
  }
  const std::string contents = model.Contents(whole, kLayer);
  EXPECT_EQ(contents[0], 'h');
  EXPECT_EQ(contents[kGranule.count()], 'd');

  ASSERT_OK(home->ExpectWrites());
  FillUnder(model, unit, part, 'e');
  ASSERT_OK(model->Flush());
  EXPECT_EQ(home->bytes()[kGranule.count()], std::byte{'e'});
}

TEST(DynamicOnHostTest, OnlyAsManyAdoptedStoragesGoHomeAsAreInTheWay) {
  Model model("host", 10 * kLayer);
  model.AddLayers(12, HomeKind::kConstMemory);
  for (int i = 0; i < 8; ++i)
    ASSERT_OK(model->Adopt("activation", FilledAllocation(model, kLayer, 'a'), model.stream));
  ASSERT_OK(model->SetOrder({UnitId{0}, UnitId{1}, UnitId{2}}));
  model.Run({0, 1, 2});
  EXPECT_EQ(model->stats().stored, kLayer);
}

TEST(DynamicOnHostTest, AMappedHomeServesOneStorageAtATime) {
  Model model("host", kLayer);
  Model other(model.runtime);
  const auto home = Must(MappedHomes({.spill_dir = model.folder.path()}).New(kLayer));
  const StorageId first = Must(model->AddStorage("first", home));
  EXPECT_ERROR(other->AddStorage("second", home), kInvalidArgument, "another storage's");
  ASSERT_OK(model->RemoveStorage(first));
  EXPECT_OK(other->AddStorage("second", home));
}

TEST(DynamicOnHostTest, ClosedOffloadersLeaveNoStagingInTheArena) {
  const Model keeper("host", kLayer);
  for (int round = 0; round < 2; ++round) {
    Model model(keeper.runtime);
    model.AddLayers(1, HomeKind::kFile);
    model.VerifyContents();
    EXPECT_GT(keeper.runtime->arena().stats().reserved, 0_B);
  }
  EXPECT_EQ(keeper.runtime->arena().stats().reserved, 0_B);
}

TEST(DynamicOnHostTest, ReadingInPlaceTakesNoStaging) {
  Model model("host", 2 * kLayer);
  const std::string path = model.folder.Write("weights", RandomBytes(30'000, 1));
  model.expected.push_back(model.folder.Read("weights").substr(13, 20'000));
  model.AddUnit({.reads = {Must(model->AddStorage("s", Must(FileRange::Open(path, 13, 20'000_B)),
                                                  FilePlacement::kInPlace))}});
  model.RunAll();
  EXPECT_EQ(model->stats().pinned, 0_B);
}

TEST(DynamicOnHostTest, AdoptedMemoryGoesHomeBehindItsStreamAndIsThenReleased) {
  Model model("host", kLayer);
  std::string memory(kLayer.count(), 'a');
  std::latch released(1);
  std::shared_ptr<const void> owner(memory.data(),
                                    [&released](const void*) { released.count_down(); });
  Gate gate(model.runtime->backend(), model.stream.handle());
  ASSERT_OK(
      model.runtime->backend().Fill(model.stream.handle(), memory.data(), std::byte{'b'}, kLayer));
  const StorageId storage = Must(
      model->Adopt("foreign", DeviceRange{memory.data(), kLayer, std::move(owner)}, model.stream));
  ASSERT_OK(model->SendHome(storage));
  EXPECT_FALSE(released.try_wait());
  gate.Open();
  released.wait();
  EXPECT_TRUE(model.Contents(storage, kLayer) == std::string(kLayer.count(), 'b'));
}

TEST(DynamicOnHostTest, RemovalDoesNotWaitForTheStreamNorFreeUnderIt) {
  Model model("host", kLayer);
  const StorageId storage = Must(model->AddStorage("activation", kLayer));
  const UnitId unit = Must(model->AddUnit({.writes = {storage}}));
  const Gate gate(model.runtime->backend(), model.stream.handle());
  FillUnder(model, unit, storage, 'a');
  ASSERT_OK(model->SendHome(storage));
  ASSERT_OK(model->RemoveUnit(unit));
  ASSERT_OK(model->RemoveStorage(storage));
  EXPECT_EQ(model->stats().spilled, kLayer);
  EXPECT_ERROR(model.runtime->pool().AllocateSync(kLayer, {.timeout = absl::ZeroDuration()}),
               kResourceExhausted, "pending");
}

}  // namespace
}  // namespace tidegate::test
