// Several offloaders and plain allocations in one budget, and plans that change.

#include <algorithm>
#include <functional>
#include <future>
#include <semaphore>
#include <string>
#include <thread>
#include <vector>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/offload/offloaded_model.h"
#include "tidegate/tests/offload/scoped_variable.h"
#include "tidegate/tests/support/gate.h"

namespace tidegate::test {
namespace {

using ::testing::HasSubstr;
using ::testing::Not;

class SharingTest : public testing::TestWithParam<std::string> {};

TEST_P(SharingTest, AnIdleModelGivesWayToABusyOneAndComesBack) {
  Model first(GetParam(), 8 * kLayer);
  Model second(first.runtime);
  for (Model* model : {&first, &second}) model->AddLayers(8, HomeKind::kConstMemory);
  for (Model* busy : {&first, &second, &first}) {
    busy->RunAll(5);
    EXPECT_EQ(busy->LoadedBy([&] { busy->RunAll(2); }), 0_B);
    EXPECT_EQ(Must((*busy)->plan()).moved_per_pass, 0_B);
  }
}

TEST_P(SharingTest, ModelsCalledInTurnMoveWhatTheirPlansSay) {
  for (const int layers : {1, 2, 4, 7, 12, 16}) {
    SCOPED_TRACE(layers);
    Model first(GetParam(), layers * kLayer);
    Model second(first.runtime);
    for (Model* model : {&first, &second}) model->AddLayers(8, HomeKind::kConstMemory);
    const auto rounds = [&] {
      for (int round = 0; round < 8; ++round) {
        first.RunAll();
        second.RunAll();
      }
    };
    rounds();
    Bytes loaded;
    loaded += first.LoadedBy([&] { loaded += second.LoadedBy(rounds); });
    const Bytes planned = Must(first->plan()).moved_per_pass + Must(second->plan()).moved_per_pass;
    EXPECT_LE(loaded, 8 * planned + 2 * kLayer);
    EXPECT_GE(loaded + 8 * 2 * kLayer, 8 * planned);
    // Sharing costs the two streaming areas, and a layer that neither share has room for.
    EXPECT_LE(planned, Excess(21 * kLayer, layers * kLayer));
  }
}

TEST_P(SharingTest, TheModelInALoopStaysAndTheOthersStream) {
  Model text(GetParam(), 10 * kLayer);
  Model denoiser(text.runtime);
  Model decoder(text.runtime);
  for (Model* model : {&text, &denoiser, &decoder}) model->AddLayers(6, HomeKind::kConstMemory);
  const auto images = [&] {
    for (int image = 0; image < 4; ++image) {
      text.RunAll();
      denoiser.RunAll(4);
      decoder.RunAll();
    }
  };
  images();
  EXPECT_EQ(denoiser.LoadedBy(images), 0_B);
  EXPECT_EQ(Must(denoiser->plan()).moved_per_pass, 0_B);
  EXPECT_EQ(Must(text->plan()).moved_per_pass, 6 * kLayer);
  EXPECT_THAT(Must(text->verdict()).text, Not(HasSubstr("Everything stays")));
}

TEST_P(SharingTest, OneOffloadersPlanCoversAllTheNetworksThatItRuns) {
  // A short loop is learned as part of a cycle, and a long one on its own.
  for (const int loops : {3, 12}) {
    SCOPED_TRACE(loops);
    Model model(GetParam(), 5 * kLayer);
    model.AddLayers(11, HomeKind::kConstMemory);
    const auto image = [&] {
      model.Run({0, 1, 2, 3});
      for (int loop = 0; loop < loops; ++loop) model.Run({4, 5, 6});
      model.Run({7, 8, 9, 10});
    };
    for (int warm_up = 0; warm_up < 4; ++warm_up) image();
    const Bytes loaded = model.LoadedBy(image);
    const Plan plan = Must(model->plan());
    EXPECT_EQ(loaded, 8 * kLayer);
    EXPECT_EQ(plan.moved_per_pass, loaded);
    EXPECT_EQ(plan.resident_budget, 11 * kLayer);
    EXPECT_THAT(Must(model->verdict()).text, Not(HasSubstr("Everything stays")));
  }
}

TEST_P(SharingTest, ANewPlanMovesOnlyWhatChanged) {
  Model model(GetParam(), 14 * kLayer);
  model.AddLayers(24, HomeKind::kConstMemory);
  model.RunAll(2);
  for (const int layers : {17, 16, 9, 20}) {
    SCOPED_TRACE(layers);
    const Plan before = Must(model->plan());
    ASSERT_OK(model.runtime->pool().budget().SetLimit(layers * kLayer));
    const Bytes loaded = model.LoadedBy([&] { model.RunAll(); });
    const Plan after = Must(model->plan());
    // A device that cannot map has to empty whole segments to shrink.
    if (GetParam() == "segments" && after.resident_bytes < before.resident_bytes) continue;
    EXPECT_LE(loaded, after.moved_per_pass + Excess(after.resident_bytes, before.resident_bytes) +
                          2 * kLayer);
  }
}

TEST_P(SharingTest, ResidentsThatANewPlanLeftScatteredDoNotSpoilItForGood) {
  Model model(GetParam(), 40 * kGranule);
  for (int layer = 0; layer < 30; ++layer)
    model.AddUnit({.reads = {model.AddStorage(Bytes(9000 + (layer * 7919 % 30'000)),
                                              HomeKind::kConstMemory)}});
  for (const int granules : {40, 30, 19, 26, 12}) {
    SCOPED_TRACE(granules);
    ASSERT_OK(model.runtime->pool().budget().SetLimit(granules * kGranule));
    model.RunAll(12);
    const Bytes planned = Must(model->plan()).moved_per_pass;
    // Timing decides when the plan's one compaction comes, so it may fall into any of these.
    Bytes least = Bytes::Unlimited();
    for (int window = 0; window < 3; ++window)
      least = std::min(least, model.LoadedBy([&] { model.RunAll(4); }));
    EXPECT_LE(least, 4 * planned);
    model.Verify();
  }
}

TEST_P(SharingTest, AModelThatComesToFitExactlyStopsMoving) {
  Model model(GetParam(), Bytes::Unlimited());
  for (int layer = 0; layer < 30; ++layer)
    model.AddUnit({.reads = {model.AddStorage(Bytes(9000 + (layer * 7919 % 30'000)),
                                              HomeKind::kConstMemory)}});
  const Plan plan = Must(model->plan());
  for (const Bytes budget :
       {plan.smallest_budget, plan.overlap_budget + (3 * kGranule), plan.resident_budget}) {
    ASSERT_OK(model.runtime->pool().budget().SetLimit(budget));
    model.RunAll(budget == plan.resident_budget ? 40 : 2);
  }
  EXPECT_EQ(model.LoadedBy([&] { model.RunAll(); }), 0_B);
}

TEST_P(SharingTest, ThePlanLeavesRoomForWhatIsAllocatedBetweenPasses) {
  Model model(GetParam(), 12 * kLayer);
  model.AddLayers(10, HomeKind::kConstMemory);
  for (int pass = 0; pass < 36; ++pass) {
    model.RunAll();
    ASSERT_OK(
        model.runtime->pool().Free(Must(model.runtime->pool().Allocate(6 * kLayer, model.stream))));
    if (pass < 26) continue;
    EXPECT_LE(Must(model->plan()).resident_bytes, 4 * kLayer) << pass;
  }
}

TEST_P(SharingTest, WhatIsLoadedAgainShowsInThePlanAndTheVerdictOfAModelThatFits) {
  Model model(GetParam(), 4 * kLayer);
  model.AddLayers(2, HomeKind::kConstMemory);
  for (int pass = 0; pass < 4; ++pass) {
    model.RunAll();
    ASSERT_OK(model->SendHome(StorageId{1}));
  }
  model.Verify();
  EXPECT_EQ(Must(model->plan()).moved_per_pass, kLayer);
  EXPECT_THAT(Must(model->verdict()).text, HasSubstr("had to be loaded again"));
}

TEST_P(SharingTest, AWrongOrderLoadsLittleMoreThanIsUsed) {
  // As in a transformer, each block's norms are added after the layers that they precede.
  Model model(GetParam(), 4 * kLayer);
  model.AddLayers(48, HomeKind::kConstMemory);
  std::vector<uint32_t> order;
  for (uint32_t block = 0; block < 48; block += 4)
    order.insert(order.end(), {block + 2, block, block + 3, block + 1});
  EXPECT_LE(model.LoadedBy([&] { model.Run(order); }), 52 * kLayer);
  EXPECT_LE(model.LoadedBy([&] { model.Run(order); }), 52 * kLayer);
}

TEST_P(SharingTest, AUnitThatFillsTheBudgetIsLoadedOnceForEachUse) {
  // The small unit before it leaves its first storage across a granule's edge.
  Model model(GetParam(), 3 * kLayer);
  model.AddUnit({.reads = {model.AddStorage(4_KiB, HomeKind::kConstMemory)}});
  model.AddUnit({.reads = {model.AddStorage(2 * kLayer, HomeKind::kConstMemory),
                           model.AddStorage(kLayer, HomeKind::kConstMemory)}});
  model.RunAll(40);
  EXPECT_LE(model.LoadedBy([&] { model.RunAll(20); }), 21 * (3 * kLayer + 4_KiB));
}

TEST_P(SharingTest, PrefetchesThatAreAlwaysEvictedUnusedStop) {
  // The order says nothing of the nested leases, which need all the room.
  Model model(GetParam(), 2 * kLayer);
  model.AddLayers(7, HomeKind::kConstMemory);
  ASSERT_OK(model->SetOrder({UnitId{0}, UnitId{1}, UnitId{2}, UnitId{3}, UnitId{4}}));
  const auto passes = [&] {
    for (uint32_t step = 0; step < 5 * 32; ++step) {
      const Lease outer = Must(model->Acquire(UnitId{step % 5}, model.stream));
      ASSERT_OK(model->Acquire(UnitId{5 + (step % 2)}, model.stream));
    }
  };
  passes();
  const Bytes used = 2 * 5 * 32 * kLayer;
  EXPECT_LE(model.LoadedBy(passes), used + used / 50);
}

TEST_P(SharingTest, UnusedHintsAreForgotten) {
  Model model(GetParam(), 6 * kLayer);
  model.AddLayers(24, HomeKind::kConstMemory);
  std::vector<UnitUse> order;
  order.reserve(20);
  for (uint32_t unit = 0; unit < 20; ++unit) order.emplace_back(UnitId{unit});
  ASSERT_OK(model->SetOrder(order));
  const auto misses_in_two_passes = [&] {
    const uint64_t before = model->stats().misses;
    for (uint32_t step = 0; step < 40; ++step)
      EXPECT_OK(model->Acquire(UnitId{step % 20}, model.stream));
    return model->stats().misses - before;
  };
  misses_in_two_passes();
  for (uint32_t unit = 20; unit < 24; ++unit) ASSERT_OK(model->Prefetch(UnitId{unit}));
  misses_in_two_passes();
  EXPECT_EQ(misses_in_two_passes(), 0);
}

TEST_P(SharingTest, WhatOneModelHoldsIsNotInAnothersPlan) {
  Model holder(GetParam(), 3 * kLayer);
  Model other(holder.runtime);
  holder.AddLayers(2, HomeKind::kConstMemory);
  other.AddLayers(4, HomeKind::kConstMemory);
  ASSERT_OK(holder->Hold("layer 0"));
  ASSERT_OK(holder->Hold("layer 1"));
  holder.RunAll();
  other.RunAll(5);
  EXPECT_EQ(Must(other->plan()).streaming_area, kLayer);
  EXPECT_ERROR(other->Hold("layer 0"), kResourceExhausted, "is held");
  ASSERT_OK(holder->Park());
  EXPECT_OK(other->Hold("layer 0"));
}

INSTANTIATE_TEST_SUITE_P(On, SharingTest, testing::Values("host", "sim", "segments", "stand_in"),
                         [](const auto& test) { return test.param; });

// On the host, loads are on a stream, so the memory of an evicted prefetch is free at once.
TEST(SharingOnHostTest, HintsTakeTheRoomOfTheOrdersPrefetchesAndNotEachOthers) {
  Model model("host", 2 * kLayer);
  model.AddLayers(6, HomeKind::kConstMemory);
  ASSERT_OK(model->SetOrder({UnitId{0}, UnitId{1}, UnitId{2}, UnitId{3}}));
  model.Run({0, 1, 2, 3});
  const uint64_t misses = model->stats().misses;
  for (const uint32_t expert : {4, 5}) ASSERT_OK(model->Prefetch(UnitId{expert}));
  model.Run({4, 5});
  EXPECT_EQ(model->stats().misses, misses);
}

// Tells a test when another thread has begun to wait.
class WatchedClock final : public Clock {
 public:
  absl::Duration Now() override { return Monotonic().Now(); }
  void WaitFor(std::condition_variable& signal, std::unique_lock<std::mutex>& lock,
               absl::Duration duration) override {
    if (std::this_thread::get_id() == owner_ && at_next_wait)
      std::exchange(at_next_wait, nullptr)();
    if (std::exchange(watched_, false)) waited_.release();
    Monotonic().WaitFor(signal, lock, duration);
  }

  // Runs the function on another thread, and returns once that is waiting.
  template <typename Function>
  auto StartUntilItWaits(const Function& function) {
    auto result = std::async(std::launch::async, [function] {
      watched_ = true;
      return function();
    });
    waited_.acquire();
    return result;
  }

  // It stands in for what another thread does while the test's own waits.
  std::function<void()> at_next_wait;

 private:
  const std::thread::id owner_ = std::this_thread::get_id();
  static inline thread_local bool watched_ = false;
  std::binary_semaphore waited_{0};
};

class WaitingTest : public testing::Test {
 protected:
  std::shared_ptr<Runtime> Open(Bytes budget) {
    return Must(Runtime::Open(
        "host",
        {.budget = budget, .granule = kGranule, .sync = {.clock = &clock_}, .check = true}));
  }

  WatchedClock clock_;
};

TEST_F(WaitingTest, ACallThatWaitsForAStreamHoldsUpNeitherEvictionNorOtherCalls) {
  Model model(Open(8 * kLayer));
  model.AddLayers(8, HomeKind::kMemory, /*written=*/true);
  model.RunAll();
  ASSERT_OK(model.runtime->sync().HostWait(model.stream));
  Gate gate(model.runtime->backend(), model.stream.handle());
  model.Work(Must(model->Acquire(UnitId{0}, model.stream)), UnitId{0}, model.stream);
  std::string bytes(kLayer.count(), '?');
  const std::vector<std::function<absl::Status()>> calls = {
      [&] { return model->Flush(StorageId{0}); },
      [&] { return model->Read(StorageId{0}, BytesOf(bytes)); },
      [&] { return model->AcquireOnHost(UnitId{0}).status(); }};
  std::vector<std::future<absl::Status>> waiting;
  waiting.reserve(calls.size());
  for (const auto& call : calls) waiting.push_back(clock_.StartUntilItWaits(call));

  const Stream other = Must(model.runtime->NewStream("other"));
  const Allocation block = Must(model.runtime->pool().Allocate(kLayer, other));
  EXPECT_OK(model.runtime->pool().Free(block));
  EXPECT_OK(model->plan());
  gate.Open();
  for (std::future<absl::Status>& result : waiting) EXPECT_OK(result.get());
}

TEST_F(WaitingTest, ALeaseWaitsForAnotherThreadsToClose) {
  Model first(Open(kLayer));
  Model second(first.runtime);
  for (Model* model : {&first, &second}) model->AddLayers(1, HomeKind::kConstMemory);
  Lease lease = Must(first->Acquire(UnitId{0}, first.stream));
  auto waiting =
      clock_.StartUntilItWaits([&] { return second->Acquire(UnitId{0}, second.stream); });
  lease.Close();
  second.Work(Must(waiting.get()), UnitId{0}, second.stream);
}

TEST_F(WaitingTest, ALeaseWaitsAWhileForPlainAllocations) {
  Model model(Open(kLayer));
  model.AddLayers(1, HomeKind::kConstMemory);
  const Allocation block = Must(model.runtime->pool().AllocateSync(kLayer, {.label = "plain"}));
  EXPECT_ERROR(model->Acquire(UnitId{0}, model.stream), kResourceExhausted, "\"plain\"");
  clock_.at_next_wait = [&] { EXPECT_OK(model.runtime->pool().Free(block)); };
  EXPECT_OK(model->Acquire(UnitId{0}, model.stream));
}

TEST_F(WaitingTest, LeasesThatWouldWaitForEachOtherGetAnErrorAtOnce) {
  Model model(Open(2 * kLayer));
  model.AddLayers(4, HomeKind::kConstMemory);
  Lease mine = Must(model->Acquire(UnitId{0}, model.stream));
  auto waiting = clock_.StartUntilItWaits([&] {
    const Lease outer = Must(model->Acquire(UnitId{1}, model.stream));
    return model->Acquire(UnitId{2}, model.stream).status();
  });
  // Whichever thread finds the deadlock gives up, which lets the other go on.
  const absl::Status status = model->Acquire(UnitId{3}, model.stream).status();
  mine.Close();
  const absl::Status other = waiting.get();
  EXPECT_NE(status.ok(), other.ok());
  EXPECT_ERROR(status.ok() ? other : status, kResourceExhausted, "The largest holders");
}

TEST_F(WaitingTest, TheWaitForALeaseThatNeverClosesEnds) {
  Model model(Open(kLayer), {.lease_timeout = absl::Milliseconds(1)});
  model.AddLayers(2, HomeKind::kConstMemory);
  const Lease lease = Must(model->Acquire(UnitId{0}, model.stream));
  auto other = std::async(std::launch::async,
                          [&] { return model->Acquire(UnitId{1}, model.stream).status(); });
  EXPECT_ERROR(other.get(), kResourceExhausted, "still open after 1ms");
}

TEST_F(WaitingTest, ALeaseThatMayNotWaitDoesNotWaitBehindOneThatMay) {
  Model patient(Open(kLayer));
  Model hasty(patient.runtime, {.lease_timeout = absl::ZeroDuration()});
  for (Model* model : {&patient, &hasty}) model->AddLayers(2, HomeKind::kConstMemory);
  Lease lease = Must(patient->Acquire(UnitId{0}, patient.stream));
  auto first = clock_.StartUntilItWaits(
      [&] { return patient->Acquire(UnitId{1}, patient.stream).status(); });
  auto second = std::async(std::launch::async,
                           [&] { return hasty->Acquire(UnitId{0}, hasty.stream).status(); });
  EXPECT_ERROR(second.get(), kResourceExhausted, "The largest holders");
  lease.Close();
  EXPECT_OK(first.get());
}

TEST_F(WaitingTest, AFullTierIsNoReasonToWaitForOtherLeases) {
  Model model(Open(4 * kLayer), {.pinned_limit = 16_KiB, .spill_limit = 0_B});
  model.AddLayers(2, HomeKind::kFile);
  const UnitId writer =
      Must(model->AddUnit({.writes = {Must(model->AddPart("part", StorageId{1}, 0_B, 1_B))}}));
  const Lease lease = Must(model->Acquire(UnitId{0}, model.stream));
  auto other =
      std::async(std::launch::async, [&] { return model->Acquire(writer, model.stream).status(); });
  EXPECT_ERROR(other.get(), kResourceExhausted, "no tier has room");
}

TEST_F(WaitingTest, UnderWddmALeaseWaitsForThePreviousComputeOnceItsLoadHasBegun) {
  const ScopedVariable batched("TIDEGATE_WDDM_WORKAROUND", "1");
  Model model(Open(2 * kLayer));
  model.AddLayers(4, HomeKind::kConstMemory);
  Gate gate(model.runtime->backend(), model.stream.handle());
  model.Work(Must(model->Acquire(UnitId{0}, model.stream)), UnitId{0}, model.stream);
  auto next =
      clock_.StartUntilItWaits([&] { return model->Acquire(UnitId{1}, model.stream).status(); });
  EXPECT_GE(model->stats().loaded, 2 * kLayer);
  gate.Open();
  EXPECT_OK(next.get());

  const ScopedVariable mistyped("TIDEGATE_WDDM_WORKAROUND", "yes");
  EXPECT_ERROR(Offloader::Create(*model.runtime), kInvalidArgument, "Set it to 0 or 1");
}

}  // namespace
}  // namespace tidegate::test
