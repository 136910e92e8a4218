// The scheduler on every backend, under the checker.

#include "tidegate/offload/offloader.h"

#include <sys/resource.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <filesystem>
#include <latch>
#include <mutex>
#include <random>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "gtest/gtest.h"
#include "tests/offload/offloaded_model.h"
#include "tidegate/base/clock.h"
#include "tidegate/sync/graph_capture.h"
#include "tidegate/tests/offload/files.h"
#include "tidegate/tests/support/gate.h"
#include "tidegate/tests/support/status_matchers.h"

namespace tidegate::test {
namespace {

class OffloaderTest : public testing::TestWithParam<std::string> {};

// Shared storages of any size and home, written or not, in an order that is sometimes wrong.
void RunRandomModel(const std::string& device, uint32_t seed) {
  SCOPED_TRACE(absl::StrCat("seed ", seed));
  std::mt19937 random(seed);
  const auto below = [&](size_t limit) { return static_cast<uint32_t>(random() % limit); };
  Model model(device, Bytes::Unlimited(),
              {.pinned_limit = 64_KiB * (1 + below(4)),
               .pageable_limit = 64_KiB * below(2),
               .cache_files = below(2) == 0},
              seed);
  const Stream second = Must(model.runtime->NewStream("second"));
  for (int i = 0; i < 10; ++i) {
    model.AddStorage(Bytes(below(4) == 0 ? 4096 * below(8) : below(40'000)),
                     static_cast<HomeKind>(below(4)));
  }
  for (int i = 0; i < 7; ++i) {
    Unit unit = {.name = absl::StrCat("u", i)};
    for (uint32_t n = 1 + below(3); n > 0; --n)
      (below(3) == 0 ? unit.writes : unit.reads).push_back(StorageId{below(10)});
    model.AddUnit(unit);
  }
  if (below(3) == 0) {
    ASSERT_OK(model->Hold("u3"));
  }
  const Plan sizes = Must(model->plan());
  // Rising, since a held unit cannot move out of the way of a smaller budget.
  for (Bytes budget = sizes.smallest_budget; budget <= sizes.resident_budget; budget += kGranule) {
    SCOPED_TRACE(absl::StrCat("budget ", budget));
    ASSERT_OK(model.runtime->pool().budget().SetLimit(budget));
    for (uint32_t step = 0; step < 14; ++step) {
      const UnitId unit{below(5) == 0 ? below(7) : step % 7};
      const Stream& on = below(4) == 0 ? second : model.stream;
      if (below(10) == 0) {
        ASSERT_OK(model->Prefetch(UnitId{below(7)}));
      }
      absl::StatusOr<Lease> lease = model->Acquire(unit, on);
      ASSERT_OK(lease);
      model.Work(*lease, unit, on);
      if (step % 7 == 6) {
        ASSERT_OK(model->EndPass());
      }
    }
    if (below(6) == 0) {
      ASSERT_OK(model->Park());
    }
    if (below(3) == 0) model.VerifyContents();
  }
  model.VerifyContents();
}

TEST_P(OffloaderTest, RandomModelsGiveTheSameBitsAtEveryBudget) {
  for (uint32_t seed = 0; seed < 20 && !HasFailure(); ++seed) RunRandomModel(GetParam(), seed);
}

TEST_P(OffloaderTest, ChangingOrdersGiveRightResults) {
  Model model(GetParam(), 2 * kLayer);
  model.AddLayers(4, HomeKind::kFile);
  for (const std::vector<uint32_t>& order :
       {std::vector<uint32_t>{0, 1, 2, 3}, {0, 1, 3}, {3, 1, 0, 2}}) {
    model.Run(order);
    model.Run(order);
    model.Run(order);
    const uint64_t misses = model->stats().misses;
    model.Run(order);
    EXPECT_EQ(model->stats().misses, misses) << "the order was not learned";
  }
}

TEST_P(OffloaderTest, RepeatedPassMovesWhatThePlanSays) {
  for (const int layers : {2, 5, 11, 12}) {
    Model model(GetParam(), layers * kLayer);
    model.AddLayers(12, HomeKind::kConstMemory);
    model.RunAll(3);
    const OffloadStats before = model->stats();
    model.RunAll(4);
    EXPECT_LE(model->stats().loaded - before.loaded,
              4 * Must(model->plan()).moved_per_pass + kLayer)
        << layers;
    EXPECT_EQ(model->stats().misses, before.misses) << layers;
    EXPECT_EQ(model->stats().stored, 0_B);
  }
}

TEST_P(OffloaderTest, NothingIsLoadedPastTheLastPass) {
  Model model(GetParam(), 2 * kLayer);
  model.AddLayers(3, HomeKind::kFile);
  ASSERT_OK(model->SetOrder({UnitId{2}, UnitId{0}, UnitId{1}}, 1));
  model.Run({2, 0, 1});
  EXPECT_EQ(model->stats().loaded, 3 * kLayer);
  EXPECT_EQ(model->stats().misses, 1);
}

TEST_P(OffloaderTest, CheckpointTenTimesThePinnedLimitStaysUnderIt) {
  Model model(GetParam(), 2 * kLayer, {.pinned_limit = 4 * kLayer, .cache_files = true});
  model.AddLayers(40, HomeKind::kFile);
  for (int pass = 0; pass < 2; ++pass) {
    for (uint32_t unit = 0; unit < 40; ++unit)
      ASSERT_OK(model->Acquire(UnitId{unit}, model.stream));
  }
  model.VerifyContents();
  EXPECT_GT(model->stats().pinned, 2 * kLayer);
  EXPECT_LE(model.runtime->arena().stats().peak_reserved, 4 * kLayer);
}

TEST_P(OffloaderTest, WrittenStoragesFillTheTiersInTurnAndLeaveTheCheckpointAlone) {
  Model model(
      GetParam(), kLayer,
      {.pinned_limit = 2 * kLayer, .pageable_limit = 2 * kLayer, .spill_limit = 3 * kLayer});
  model.AddLayers(7, HomeKind::kFile, /*written=*/true);
  model.RunAll();
  EXPECT_EQ(model->stats().pageable, 2 * kLayer);
  EXPECT_EQ(model->stats().spilled, 3 * kLayer);
  EXPECT_ERROR(model->Acquire(UnitId{0}, model.stream), kResourceExhausted, "no tier has room");
  model.VerifyContents();
  EXPECT_TRUE(model.folder.Read("s0").ends_with(model.homes[0]));
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(model.folder.path()), {}), 7);
}

TEST_P(OffloaderTest, FullDiskIsAnErrorThatLosesNothing) {
  Model model(GetParam(), kLayer, {.pinned_limit = 16_KiB});
  model.AddLayers(3, HomeKind::kConstMemory, /*written=*/true);
  rlimit limit{};
  getrlimit(RLIMIT_FSIZE, &limit);
  const rlimit small = {kLayer.count(), limit.rlim_max};
  setrlimit(RLIMIT_FSIZE, &small);
  model.Run({0, 1});
  const absl::Status full = model->Acquire(UnitId{2}, model.stream).status();
  setrlimit(RLIMIT_FSIZE, &limit);
  EXPECT_NE(full.message().find(model.folder.path()), std::string::npos) << full;
  model.RunAll(2);
}

TEST_P(OffloaderTest, CheckpointThatChangesIsNeverComputedOn) {
  Model model(GetParam(), kLayer);
  model.AddLayers(3, HomeKind::kFile);
  model.Run({0, 1, 2});
  std::filesystem::resize_file(model.folder.PathOf("s2"), 100);
  model.Run({0, 1});
  for (int attempt = 0; attempt < 2; ++attempt) {
    EXPECT_ERROR(model->Acquire(UnitId{2}, model.stream), kInvalidArgument,
                 model.folder.PathOf("s2"));
  }
  model.Run({0, 1});
}

TEST_P(OffloaderTest, ParkEmptiesTheDeviceAndWritesBackToTheCallersMemory) {
  Model model(GetParam(), 8 * kLayer);
  model.AddLayers(3, HomeKind::kMemory, /*written=*/true);
  model.RunAll();
  EXPECT_ERROR(
      [&] {
        const Lease open = Must(model->Acquire(UnitId{0}, model.stream));
        return model->Park();
      }(),
      kFailedPrecondition, "is leased");
  ASSERT_OK(model->Park());
  EXPECT_EQ(model.runtime->pool().stats().reserved, 0_B);
  EXPECT_TRUE(model.homes[1] == model.expected[1]);
  model.RunAll();
  model.offloader.reset();
  EXPECT_TRUE(model.homes[2] == model.expected[2]);
}

TEST_P(OffloaderTest, CallerCanWorkAtHome) {
  Model model(GetParam(), 8 * kLayer);
  model.AddLayers(1, HomeKind::kMemory, /*written=*/true);
  model.AddLayers(1, HomeKind::kFile);
  model.RunAll();
  ASSERT_OK(model->Flush(StorageId{0}));
  EXPECT_TRUE(model.homes[0] == model.expected[0]);
  model.homes[0].back() = ++model.expected[0].back();
  ASSERT_OK(model->Reload(StorageId{0}));
  model.RunAll();
  EXPECT_ERROR(model->Reload(StorageId{1}), kFailedPrecondition, "not the caller's");
}

TEST_P(OffloaderTest, HeldUnitKeepsItsAddressAndAloneMayBeCaptured) {
  Model model(GetParam(), 4 * kLayer);
  model.AddLayers(8, HomeKind::kFile);
  EXPECT_ERROR(model->Hold("layer 9"), kNotFound, "layer 9");
  ASSERT_OK(model->Hold("layer 5"));
  const auto address = [&] {
    return Must(model->Acquire(UnitId{5}, model.stream)).bytes(StorageId{5}).data();
  };
  const std::byte* const first = address();
  model.RunAll(2);
  ASSERT_OK(model.runtime->pool().budget().SetLimit(2 * kLayer));
  model.RunAll();
  EXPECT_ERROR(model->Hold("layer 6"), kResourceExhausted, "cannot hold");

  const GraphCapture capture =
      Must(GraphCapture::Begin(model.runtime->shared_sync(), {&model.stream, 1}));
  EXPECT_EQ(address(), first);
  EXPECT_ERROR(model->Acquire(UnitId{0}, model.stream), kFailedPrecondition, "Hold()");
}

TEST_P(OffloaderTest, PlanFollowsTheBudgetAndTheCallersOwnMemory) {
  Model model(GetParam(), 8 * kLayer);
  model.AddLayers(8, HomeKind::kConstMemory);
  model.RunAll();
  EXPECT_EQ(Must(model->plan()).resident_bytes, 8 * kLayer);
  ASSERT_OK(model.runtime->pool().budget().SetLimit(6 * kLayer));
  model.RunAll();
  EXPECT_EQ(Must(model->plan()).resident_bytes, 4 * kLayer);

  const Blob activations = Must(model.runtime->NewBlob(2 * kLayer, model.stream));
  ASSERT_OK(Fill(activations, std::byte{1}, model.stream));
  model.RunAll(2);
  EXPECT_EQ(Must(model->plan()).resident_bytes, 2 * kLayer);
}

TEST_P(OffloaderTest, PrefetchServesAnOrderThatDependsOnTheData) {
  Model model(GetParam(), 2 * kLayer);
  model.AddLayers(8, HomeKind::kFile);
  for (const uint32_t expert : {5, 2, 7, 2, 0}) {
    ASSERT_OK(model->Prefetch(UnitId{expert}));
    model.Work(Must(model->Acquire(UnitId{expert}, model.stream)), UnitId{expert}, model.stream);
  }
  EXPECT_EQ(model->stats().misses, 0);
}

TEST_P(OffloaderTest, LeasesNestAndRepeatInTheSmallestBudget) {
  Model model(GetParam(), Bytes::Unlimited());
  model.AddLayers(8, HomeKind::kFile, /*written=*/true);
  ASSERT_OK(model->SetOrder({{UnitId{0}, 8},
                             UnitId{1},
                             UnitId{2},
                             UnitId{3},
                             UnitId{4},
                             UnitId{5},
                             UnitId{6},
                             UnitId{7}}));
  ASSERT_OK(model.runtime->pool().budget().SetLimit(Must(model->plan()).smallest_budget));
  for (int pass = 0; pass < 2; ++pass) {
    const Lease outer = Must(model->Acquire(UnitId{0}, model.stream));
    model.Run({1, 2, 3, 3, 4, 0, 5, 6, 7});
    model.Work(outer, UnitId{0}, model.stream);
  }
  model.VerifyContents();
}

TEST_P(OffloaderTest, MisuseIsRefusedByName) {
  Model model(GetParam(), kLayer);
  model.AddLayers(1, HomeKind::kConstMemory);
  const StorageId gradient = Must(model->AddStorage("gradient", 1_KiB));
  const UnitId reader = Must(model->AddUnit({.name = "reader", .reads = {gradient}}));
  EXPECT_ERROR(model->Acquire(reader, model.stream), kFailedPrecondition, "never written");
  {
    const Lease lease = Must(model->Acquire(reader, model.stream, LeaseAccess::kWrite));
    EXPECT_EQ(lease.mutable_bytes(gradient).size(), 1024);
    EXPECT_TRUE(lease.bytes(StorageId{0}).empty());
    EXPECT_ERROR(model->Acquire(reader, Must(model.runtime->NewStream("other"))),
                 kFailedPrecondition, "another stream");
    EXPECT_ERROR(model->Acquire(UnitId{0}, model.stream), kResourceExhausted, "\"gradient\"");
  }
  EXPECT_TRUE(Must(model->Acquire(reader, model.stream)).mutable_bytes(gradient).empty());
  ASSERT_OK(model->Discard(gradient));
  EXPECT_ERROR(model->Acquire(reader, model.stream), kFailedPrecondition, "discarded");
  EXPECT_ERROR(model->Write(gradient, {}), kInvalidArgument, "1024 bytes, not 0");
  EXPECT_ERROR(model->Acquire(UnitId{9}, model.stream), kInvalidArgument, "no unit 9");
  EXPECT_ERROR(model->AddUnit({.name = "u", .reads = {StorageId{9}}}), kInvalidArgument,
               "no storage 9");
  EXPECT_ERROR(model->AddStorage("null", HostRange{.size = 1_B}), kInvalidArgument, "null address");

  const UnitId huge = model.AddUnit(
      {.name = "huge", .reads = {model.AddStorage(kLayer + 1_B, HomeKind::kConstMemory)}});
  EXPECT_ERROR(model->plan(), kResourceExhausted,
               "unit \"huge\" needs 36 KiB. The smallest budget that works is 48 KiB");
  EXPECT_ERROR(model->Acquire(huge, model.stream), kResourceExhausted,
               "budget 32 KiB is too small");
}

INSTANTIATE_TEST_SUITE_P(On, OffloaderTest, testing::Values("host", "sim", "segments", "stand_in"),
                         [](const auto& test) { return test.param; });

TEST(OffloaderOnHostTest, NeverWaitsForTheComputeStream) {
  Model model("host", 2 * kLayer);
  model.AddLayers(6, HomeKind::kMemory, /*written=*/true);
  const Gate gate(model.runtime->backend(), model.stream.handle());
  model.RunAll(3);
}

TEST(OffloaderOnHostTest, AReadOnlyHomeOutlivesItsLoadAfterTheStorageGetsAnother) {
  // With homes in the spill file, the caller would wait for the gate.
  Model model("host", kLayer, {.pageable_limit = 4 * kLayer});
  model.AddLayers(2, HomeKind::kConstMemory, /*written=*/true);
  std::string& home = model.homes.emplace_back(model.expected.emplace_back(kLayer.count(), 'h'));
  std::shared_ptr<std::string> owner(&home, [](std::string* text) { text->front() = '!'; });
  const std::weak_ptr<std::string> watched = owner;
  const StorageId owned = Must(model->AddStorage(
      "owned", HostRange{.data = home.data(), .size = kLayer, .owner = std::move(owner)}));
  model.AddUnit({.name = "owned", .writes = {owned}});
  const Gate gate(model.runtime->backend(), model.stream.handle());
  model.Run({0, 2});
  EXPECT_GE(model->stats().pageable, 2 * kLayer);
  EXPECT_FALSE(watched.expired());
}

// While it hurries, every timeout passes at once.
class HurriedClock final : public Clock {
 public:
  absl::Duration Now() override {
    return Monotonic().Now() + absl::Hours(hurries ? ++hours_ : hours_.load());
  }
  void WaitFor(std::condition_variable& signal, std::unique_lock<std::mutex>& lock,
               absl::Duration duration) override {
    Monotonic().WaitFor(signal, lock, std::min(duration, absl::Milliseconds(1)));
  }

  std::atomic<bool> hurries = false;

 private:
  std::atomic<int64_t> hours_ = 0;
};

TEST(OffloaderOnHostTest, ALoadThatTimesOutIsAnErrorAndNotALease) {
  HurriedClock clock;
  RuntimeOptions options;
  options.host_budget = 2_MiB;
  options.sync.clock = &clock;
  const auto runtime = Must(Runtime::Open("host", options));
  const Stream slow = Must(runtime->NewStream("slow"));
  Offloader offloader = Must(Offloader::Create(*runtime));
  ScratchFolder folder;
  const StorageId storage =
      Must(offloader.AddStorage("s", Must(FileRange::Open(folder.Write("s", " weights"), 1, 7_B))));
  const UnitId unit = Must(offloader.AddUnit({.name = "u", .reads = {storage}}));

  // All the memory that could stage the file is about to be freed, but never is.
  Gate gate(runtime->backend(), slow.handle());
  ASSERT_OK(Must(runtime->NewHostBuffer(2_MiB)).Write(slow));
  clock.hurries = true;
  EXPECT_ERROR(offloader.AcquireOnHost(unit), kDeadlineExceeded, "cannot load");
  clock.hurries = false;
  gate.Open();
  EXPECT_EQ(Must(offloader.AcquireOnHost(unit)).bytes(storage)[0], std::byte{'w'});
}

TEST(OffloaderOnHostTest, WhatAGraphWritesGoesHomeAfterEveryLaunch) {
  Model model("host", 2 * kLayer);
  model.AddLayers(1, HomeKind::kMemory, /*written=*/true);
  ASSERT_OK(model->Hold("layer 0"));
  GraphCapture capture =
      Must(GraphCapture::Begin(model.runtime->shared_sync(), {&model.stream, 1}));
  std::byte* const address =
      Must(model->Acquire(UnitId{0}, model.stream)).mutable_bytes(StorageId{0}).data();
  ASSERT_OK(capture.End());
  ASSERT_OK(capture.Use(model.stream));
  for (const char launch : {'a', 'b'}) {
    ASSERT_OK(model.runtime->backend().Fill(model.stream.handle(), address,
                                            static_cast<std::byte>(launch), 1_B));
    ASSERT_OK(model->Flush());
    EXPECT_EQ(model.homes[0][0], launch);
  }
}

TEST(OffloaderOnHostTest, AnotherLoanOfAHomeMayEndWhileItLoads) {
  Model model("host", kLayer);
  model.AddLayers(2, HomeKind::kConstMemory);
  const Gate gate(model.runtime->backend(), model.stream.handle());
  model.Run({0, 1});
  std::latch ended(1);
  EXPECT_OK(HostBuffer::Wrap(model.runtime->shared_sync(), model.homes[1].data(), kLayer,
                             [&ended] { ended.count_down(); }));
  ended.wait();
  EXPECT_EQ(model.runtime->checker()->races(), 0);
}

TEST(OffloaderOnHostTest, TheCallingThreadCanCompute) {
  Model model("host", 2 * kLayer);
  model.AddLayers(6, HomeKind::kFile, /*written=*/true);
  for (uint32_t step = 0; step < 18; ++step) {
    const Lease lease = Must(model->AcquireOnHost(UnitId{step % 6}));
    std::byte& first = lease.mutable_bytes(StorageId{step % 6})[0];
    EXPECT_EQ(static_cast<char>(first), model.expected[step % 6][0]++);
    first = static_cast<std::byte>(model.expected[step % 6][0]);
  }
  model.VerifyContents();
}

}  // namespace
}  // namespace tidegate::test
