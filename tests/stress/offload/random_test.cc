// Random programs of several offloaders and allocators in one budget, under the checker.
//
// The budgets are just large enough that every call must succeed, so these check progress as well
// as contents. --gtest_repeat with --gtest_shuffle gives each repetition other seeds.

#include <memory>
#include <thread>
#include <vector>

#include "absl/strings/str_cat.h"
#include "gtest/gtest.h"
#include "tests/stress/offload/clients.h"
#include "tidegate/device/host/host_backend.h"
#include "tidegate/device/sim/sim_backend.h"
#include "tidegate/tests/support/status_matchers.h"

namespace tidegate::test {
namespace {

// It is 0 unless the tests are shuffled.
uint32_t FirstSeed() {
  return GTEST_FLAG_GET(shuffle) ? 1000 * testing::UnitTest::GetInstance()->random_seed() : 0;
}

void ExpectNothingLeft(Runtime& runtime) {
  EXPECT_EQ(runtime.pool().stats().live, 0_B);
  EXPECT_OK(runtime.pool().CheckInvariants());
  EXPECT_EQ(runtime.checker()->races(), 0);
}

void RunOnSimulator(uint32_t seed) {
  std::mt19937 random(seed);
  const Bytes granule = seed % 2 == 0 ? 4_KiB : 16_KiB;
  const bool holds = seed % 3 == 0;
  // Two nested leases, a plain block and the holds.
  const Bytes least =
      (OffloadingClient::Room(granule) * (holds ? 5 : 2)) + AllocatingClient::Room(granule);
  const auto backend = Must(SimBackend::Open({.seed = seed, .granule = granule}));
  const auto runtime = Must(Runtime::Open(DeviceChoice{backend}, {.budget = least, .check = true}));
  std::vector<std::unique_ptr<Client>> clients;
  clients.reserve(4);
  for (int i = 0; i < 3; ++i) {
    clients.push_back(std::make_unique<OffloadingClient>(
        *runtime, random(), OffloadingClient::Habits{true, true, holds}));
  }
  clients.push_back(std::make_unique<AllocatingClient>(*runtime, random()));

  // In bursts, so that models go idle and come back.
  for (int burst = 0; burst < 30 && !testing::Test::HasFailure(); ++burst) {
    Client& client = *clients[random() % 3];
    for (uint32_t steps = 1 + (random() % (random() % 4 == 0 ? 120 : 10)); steps > 0; --steps)
      (random() % 8 == 0 ? *clients.back() : client).Step();
    if (random() % 6 == 0) {
      ASSERT_OK(runtime->pool().budget().SetLimit(least * (1 + (random() % 3))));
    }
  }
  uint64_t compared = 0;
  for (const auto& client : clients) compared += client->bytes_compared();
  clients.clear();
  EXPECT_GT(compared, 0);
  ExpectNothingLeft(*runtime);
}

TEST(RandomOffloadTest, OnTheSimulator) {
  for (uint32_t seed = FirstSeed(); seed < FirstSeed() + 20 && !HasFailure(); ++seed) {
    SCOPED_TRACE(absl::StrCat("seed ", seed));
    RunOnSimulator(seed);
  }
}

// Each client gets a thread, and all must get through their steps.
void RunOnThreads(uint32_t seed, Bytes budget, OffloadingClient::Habits habits, int allocators) {
  SCOPED_TRACE(absl::StrCat("seed ", seed));
  constexpr int kSteps = 400;
  const auto backend = Must(OpenHostBackend({.granule = 16_KiB}));
  const auto runtime =
      Must(Runtime::Open(DeviceChoice{backend}, {.budget = budget, .check = true}));
  const auto run = [](Client& client) {
    for (int step = 0; step < kSteps && !testing::Test::HasFailure(); ++step) client.Step();
  };
  {
    std::vector<std::jthread> threads;
    threads.reserve(3 + allocators);
    for (uint32_t i = 0; i < 3; ++i) {
      threads.emplace_back([&, i] {
        OffloadingClient client(*runtime, (8 * seed) + i, habits);
        run(client);
        EXPECT_GT(client.leases(), kSteps / 4);
      });
    }
    for (int i = 0; i < allocators; ++i) {
      threads.emplace_back([&, i] {
        AllocatingClient client(*runtime, (8 * seed) + 4 + i);
        run(client);
      });
    }
  }
  ExpectNothingLeft(*runtime);
}

TEST(RandomOffloadTest, OnThreadsBesideAllocators) {
  const Bytes budget = (3 * OffloadingClient::Room(16_KiB)) + (2 * AllocatingClient::Room(16_KiB));
  for (uint32_t seed = FirstSeed(); seed < FirstSeed() + 3; ++seed)
    RunOnThreads(seed, budget, {.adopts = true}, 2);
}

TEST(RandomOffloadTest, OnThreadsWithRoomForOneLeaseAtATime) {
  for (uint32_t seed = FirstSeed(); seed < FirstSeed() + 3; ++seed)
    RunOnThreads(seed, 7 * 16_KiB, {}, 0);
}

}  // namespace
}  // namespace tidegate::test
