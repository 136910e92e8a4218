// Many threads share a few streams and a tight budget. Whatever they write, they read back on
// another stream, so memory that is reused too early shows as wrong bytes, or as a race under TSan.

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <deque>
#include <memory>
#include <mutex>
#include <ostream>
#include <random>
#include <thread>
#include <utility>
#include <vector>

#include "gtest/gtest.h"
#include "tidegate/device/host/host_backend.h"
#include "tidegate/memory/copy.h"
#include "tidegate/memory/host_buffer.h"
#include "tidegate/tests/fake_cuda/fake_cuda.h"
#include "tidegate/tests/support/status_matchers.h"

namespace tidegate::test {
namespace {

constexpr int kThreads = 8;
constexpr int kStreams = 4;
constexpr int kSteps = 400;
constexpr Bytes kGranule = 16_KiB;
// Each thread holds up to two blocks and one is shared. A block may straddle two granules.
constexpr Bytes kEnoughForAll = 2 * ((2 * kThreads) + 1) * kGranule;

struct Setting {
  bool cuda = false;
  bool can_map = true;
  Polling polling = Polling::kDefault;
  // Below kEnoughForAll, a request may be refused.
  Bytes budget = 4 * kGranule;
};

std::ostream& operator<<(std::ostream& out, const Setting& setting) {
  return out << (setting.cuda ? "StandIn" : "Host") << (setting.can_map ? "" : "ThatCannotMap")
             << (setting.polling == Polling::kManual ? "PolledByHand" : "") << "With"
             << setting.budget / kGranule << "Granules";
}

std::shared_ptr<Backend> Open(const Setting& setting) {
  if (setting.cuda) {
    return Must(OpenFakeCuda({.device_memory = (64_MiB).count(),
                              .granularity = kGranule.count(),
                              .can_map = setting.can_map},
                             {.granule = kGranule}));
  }
  return Must(OpenHostBackend({.granule = kGranule, .memory = 64_MiB, .can_map = setting.can_map}));
}

struct Shared {
  explicit Shared(const Setting& setting)
      : sync(SyncManager::Create(Open(setting), {.polling = setting.polling})),
        budget(setting.budget),
        pool(Must(Pool::Create(sync, budget))),
        arena(sync, Budget()) {
    for (Stream& stream : streams) stream = Must(sync->NewStream("shared"));
  }

  std::atomic<int> buffers_verified = 0;
  std::atomic<int> releases_owed = 0;
  std::shared_ptr<SyncManager> sync;
  Budget budget;
  Pool pool;
  PinnedArena arena;
  std::array<Stream, kStreams> streams;

  std::mutex mu;
  std::pair<Blob, std::byte> published;  // Guarded by mu.
};

class Worker {
 public:
  Worker(Shared& shared, int seed) : shared_(shared), sync_(*shared.sync), random_(seed) {}

  void Run() {
    constexpr std::array kActions = {&Worker::PassAllocation, &Worker::PassBlob,
                                     &Worker::ShareBlob,      &Worker::OrderWork,
                                     &Worker::UseOwnStream,   &Worker::Disturb};
    for (int step = 0; step < kSteps; ++step) {
      const absl::Status status = (this->*kActions[Below(kActions.size())])();
      if (!absl::IsResourceExhausted(status) || shared_.budget.limit() >= kEnoughForAll) {
        ASSERT_OK(status);
      }
      // Verifying waits for a stream, so it lags, and lets the thread run ahead.
      if (downloads_.size() > 16) VerifyOldest();
    }
    while (!downloads_.empty()) VerifyOldest();
  }

 private:
  size_t Below(size_t limit) { return random_() % limit; }
  const Stream& AnyStream() { return shared_.streams[Below(kStreams)]; }
  Bytes AnySize() { return Bytes(1 + Below(kGranule.count())); }
  std::byte AnyValue() { return static_cast<std::byte>(1 + Below(255)); }

  absl::Status Order(const Stream& first, const Stream& second) {
    if (Below(2) == 0) return sync_.Wait(second, sync_.Mark(first));
    return sync_.Wait(second, Must(sync_.Record(first)));
  }

  absl::Status Download(const Blob& blob, std::byte expected, const Stream& stream) {
    const HostBuffer buffer = Must(HostBuffer::Allocate(shared_.arena, blob.size()));
    TG_RETURN_IF_ERROR(Copy(buffer, blob, stream));
    downloads_.emplace_back(buffer, expected);
    return absl::OkStatus();
  }

  void VerifyOldest() {
    const auto& [buffer, expected] = downloads_.front();
    const std::vector<std::byte> bytes(buffer.size().count(), expected);
    EXPECT_EQ(std::memcmp(Must(buffer.ReadOnHost()).data(), bytes.data(), bytes.size()), 0);
    downloads_.pop_front();
    ++shared_.buffers_verified;
  }

  absl::Status PassAllocation() {
    const Stream& writer = AnyStream();
    const Stream& reader = AnyStream();
    const std::byte value = AnyValue();
    TG_ASSIGN_OR_RETURN(const Allocation block, shared_.pool.Allocate(AnySize(), AnyStream()));
    TG_RETURN_IF_ERROR(shared_.pool.Use(block, writer));
    TG_RETURN_IF_ERROR(sync_.backend().Fill(writer.handle(), block.data(), value, block.size()));
    TG_RETURN_IF_ERROR(shared_.pool.Use(block, reader));
    TG_RETURN_IF_ERROR(Order(writer, reader));
    const HostBuffer buffer = Must(HostBuffer::Allocate(shared_.arena, block.size()));
    const WriteView to = Must(buffer.Write(reader));
    TG_RETURN_IF_ERROR(sync_.backend().Copy(reader.handle(), to.data(), block.data(), to.size()));
    downloads_.emplace_back(buffer, value);
    return shared_.pool.Free(block);
  }

  absl::Status PassBlob() { return PassBlobThrough(AnyStream()); }

  absl::Status PassBlobThrough(const Stream& stream) {
    const std::byte value = AnyValue();
    const Blob first(shared_.pool, stream, AnySize());
    const Blob second(shared_.pool, AnyStream(), first.size());
    TG_RETURN_IF_ERROR(Fill(first, value, stream));
    TG_RETURN_IF_ERROR(Copy(second, first, AnyStream()));
    TG_RETURN_IF_ERROR(Fill(first, ~value, AnyStream()));
    return Download(second, value, stream);
  }

  // Several threads read one blob, and whichever is last frees it.
  absl::Status ShareBlob() {
    std::unique_lock lock(shared_.mu);
    const auto [theirs, expected] = shared_.published;
    lock.unlock();
    if (!theirs.empty() && Below(4) > 0) return Download(theirs, expected, AnyStream());
    std::pair mine(Blob(shared_.pool, AnyStream(), AnySize()), AnyValue());
    TG_RETURN_IF_ERROR(Fill(mine.first, mine.second, AnyStream()));
    lock.lock();
    std::swap(shared_.published, mine);
    lock.unlock();
    return absl::OkStatus();
  }

  // The counter is a plain int, which only the streams' order protects.
  absl::Status OrderWork() {
    constexpr int kHops = 3;
    auto counter = std::make_unique<int>(0);
    Stream stream = AnyStream();
    for (int hop = 0; hop < kHops; ++hop) {
      const Stream previous = std::exchange(stream, AnyStream());
      EXPECT_OK(Order(previous, stream));
      EXPECT_OK(sync_.backend().RunOnHost(stream.handle(),
                                          [&count = *counter, hop] { EXPECT_EQ(count++, hop); }));
    }
    ++shared_.releases_owed;
    return sync_.ReleaseWhenComplete(sync_.Mark(stream),
                                     [counter = std::move(counter), &owed = shared_.releases_owed] {
                                       EXPECT_EQ(*counter, int{kHops});
                                       --owed;
                                     });
  }

  absl::Status UseOwnStream() {
    const Stream stream = Must(sync_.NewStream("brief"));
    absl::Status status = PassBlobThrough(stream);
    EXPECT_OK(sync_.Retire(stream));
    return status;
  }

  absl::Status Disturb() {
    switch (Below(5)) {
      case 0:
        return shared_.pool.Trim().status();
      case 1:
        return shared_.arena.Trim().status();
      case 2:
        sync_.Poll();
        return sync_.Query(sync_.Mark(AnyStream())).status();
      default:  // Makes one stream fall behind the others.
        return sync_.backend().RunOnHost(AnyStream().handle(), [] { std::this_thread::yield(); });
    }
  }

  Shared& shared_;
  SyncManager& sync_;
  std::mt19937 random_;
  std::deque<std::pair<HostBuffer, std::byte>> downloads_;
};

using ThreadsTest = testing::TestWithParam<Setting>;

TEST_P(ThreadsTest, EveryByteIsRightAndEverythingIsReleased) {
  Shared shared(GetParam());
  const int seed = testing::UnitTest::GetInstance()->random_seed();
  std::vector<std::jthread> threads(kThreads);
  for (int i = 0; i < kThreads; ++i) {
    threads[i] = std::jthread([&, i] { Worker(shared, (seed * kThreads) + i).Run(); });
  }
  threads.clear();
  shared.published = {};

  // Refusals must not have emptied the test.
  EXPECT_GT(shared.buffers_verified, kSteps);
  EXPECT_LE(shared.budget.peak(), GetParam().budget);
  EXPECT_OK(shared.pool.CheckInvariants());
  EXPECT_OK(shared.sync->Shutdown(absl::Minutes(1)));
  EXPECT_EQ(shared.releases_owed, 0);
  EXPECT_OK(shared.pool.Trim());
  EXPECT_OK(shared.arena.Trim());
  EXPECT_EQ(shared.budget.used(), 0_B);
  EXPECT_EQ(shared.arena.budget().used(), 0_B);
}

INSTANTIATE_TEST_SUITE_P(On, ThreadsTest,
                         testing::Values(Setting{}, Setting{.budget = kEnoughForAll},
                                         Setting{.can_map = false, .polling = Polling::kManual},
                                         Setting{.cuda = true, .polling = Polling::kManual},
                                         Setting{.cuda = true, .budget = kEnoughForAll},
                                         Setting{.cuda = true, .can_map = false}),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace tidegate::test
