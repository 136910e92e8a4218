// The checker under the pool, the arena and blobs.

#include "tidegate/runtime/runtime.h"

#include <sys/wait.h>

#include <array>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <mutex>
#include <random>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "gtest/gtest.h"
#include "tidegate/tests/support/gate.h"
#include "tidegate/tests/support/status_matchers.h"
#include "tidegate/tools/cli/race_error.h"

namespace tidegate::test {
namespace {

using Kind = Race::Kind;
using What = Annotation::What;

class CheckedRuntimeTest : public testing::Test {
 protected:
  // Any race that a test has not taken fails it, including those of the shutdown.
  void TearDown() override {
    runtime.reset();
    for (const Race& race : races) ADD_FAILURE() << race.message;
  }

  Race TakeRace(Kind kind) {
    const std::scoped_lock lock(mu);
    EXPECT_EQ(races.size(), 1);
    const Race race = races.empty() ? Race() : races.front();
    EXPECT_EQ(race.kind, kind);
    races.clear();
    return race;
  }

  std::mutex mu;
  std::vector<Race> races;  // Guarded by mu.
  std::unique_ptr<Runtime> runtime = Must(Runtime::Open(
      "host",
      {.budget = 256_KiB, .granule = 4_KiB, .check = true, .checker = {[this](const Race& race) {
                                                             const std::scoped_lock lock(mu);
                                                             races.push_back(race);
                                                           }}}));
  Backend& backend = runtime->backend();
  Pool& pool = runtime->pool();
  const Stream a = Must(runtime->NewStream("a"));
  const Stream b = Must(runtime->NewStream("b"));
};

TEST_F(CheckedRuntimeTest, NewOwnerRacesWithAStreamThatTheFreeDidNotCover) {
  const Allocation old = Must(pool.Allocate(1_KiB, a, {.label = "old"}));
  DeclareRead(backend, b.handle(), old.data(), old.size());
  ASSERT_OK(pool.Free(old));
  const Allocation fresh = Must(pool.Allocate(1_KiB, a, {.label = "new"}));
  ASSERT_EQ(fresh.data(), old.data());
  DeclareWrite(backend, a.handle(), fresh.data(), fresh.size());

  const Race race = TakeRace(Kind::kUnordered);
  EXPECT_EQ(race.earlier.label, "old");
  EXPECT_EQ(race.later.label, "new");
  EXPECT_EQ(race.later.what, What::kAllocate);
  EXPECT_TRUE(absl::StrContains(race.remedy, R"(stream "a" must wait for a point of stream "b")"));
  EXPECT_ERROR(tools::FailOnRaces(*runtime), kDataLoss, "found 1 race");
  ASSERT_OK(runtime->sync().HostWait(b));
  ASSERT_OK(pool.Free(fresh));
}

TEST_F(CheckedRuntimeTest, AnotherStreamMustWaitForTheOldOwnerToo) {
  const Allocation old = Must(pool.Allocate(1_KiB, a, {.label = "old"}));
  DeclareWrite(backend, a.handle(), old.data(), old.size());
  ASSERT_OK(pool.Free(old));
  const Allocation fresh = Must(pool.Allocate(1_KiB, a));
  DeclareWrite(backend, b.handle(), fresh.data(), fresh.size());
  EXPECT_EQ(TakeRace(Kind::kUnordered).earlier.label, "old");
  ASSERT_OK(pool.Use(fresh, b));
  ASSERT_OK(pool.Free(fresh));
}

TEST_F(CheckedRuntimeTest, UseAfterFreeNamesTheFree) {
  const Allocation block = Must(pool.Allocate(1_KiB, a, {.label = "gone"}));
  const uint32_t line = __LINE__ + 1;
  ASSERT_OK(pool.Free(block));
  ASSERT_OK(backend.Fill(a.handle(), block.data(), std::byte{0}, 8_B));
  const Race race = TakeRace(Kind::kUseAfterFree);
  EXPECT_EQ(race.earlier.where.line(), line);
  EXPECT_EQ(race.later.label, "gone");
  ASSERT_OK(runtime->sync().HostWait(a));
}

TEST_F(CheckedRuntimeTest, CopyIsNamedByItsLabelRangeAndLineOnEitherSideOfARace) {
  const Blob blob = Must(runtime->NewBlob(1_KiB, a, "logits"));
  const HostBuffer host =
      Must(HostBuffer::Adopt(runtime->shared_sync(), std::vector<char>(1024), "result"));
  const Gate gate(backend, a.handle());
  const uint32_t line = __LINE__ + 1;
  ASSERT_OK(Copy(host, blob, a, {.to_offset = 8_B, .size = 4_B}));
  DeclareRead(backend, std::nullopt, host.address(), 8_B);
  DeclareRead(backend, std::nullopt, host.address() + 8, 1_B, "peek");
  Race race = TakeRace(Kind::kBeforeCompletion);
  EXPECT_TRUE(absl::StrContains(race.message, R"(write of "result" (4 bytes at )")) << race.message;
  EXPECT_TRUE(absl::StrContains(race.message, absl::StrCat("runtime_test.cc:", line)));
  EXPECT_EQ(race.later.stream, std::nullopt);

  DeclareWrite(backend, b.handle(), blob.address() + 512, 1_B);
  const uint32_t later_line = __LINE__ + 1;
  ASSERT_OK(Copy(host, blob, a));
  race = TakeRace(Kind::kUnordered);
  EXPECT_EQ(race.later.label, "logits");
  EXPECT_EQ(race.later.where.line(), later_line);
  ASSERT_OK(runtime->sync().HostWait(b));
}

TEST_F(CheckedRuntimeTest, HostMemoryMayNotBeReusedOrReleasedBeforeCompletion) {
  const Allocation staging = Must(runtime->arena().Allocate(1_KiB, 64_B));
  DeclareRead(backend, a.handle(), staging.data(), staging.size());
  ASSERT_OK(runtime->arena().Free(staging, Fence()));
  const Allocation next = Must(runtime->arena().Allocate(1_KiB, 64_B));
  EXPECT_EQ(TakeRace(Kind::kBeforeCompletion).later.what, What::kAllocate);
  DeclareRead(backend, b.handle(), next.data(), next.size());
  ASSERT_OK(runtime->arena().Free(next, Fence()));
  ASSERT_OK(runtime->arena().Trim());
  EXPECT_EQ(TakeRace(Kind::kBeforeCompletion).later.what, What::kRelease);
}

TEST_F(CheckedRuntimeTest, OnlyTheLastLoanOfTheSameBytesIsARelease) {
  char bytes = 0;
  std::atomic<int> deleted = 0;
  const auto lend = [&] {
    return Must(HostBuffer::Wrap(runtime->shared_sync(), &bytes, 1_B, [&] { ++deleted; }));
  };
  std::array loans = {lend(), lend()};
  DeclareRead(backend, a.handle(), &bytes, 1_B);
  loans[0] = {};
  while (deleted < 1) std::this_thread::yield();
  EXPECT_EQ(runtime->checker()->races(), 0);
  loans[1] = {};
  while (deleted < 2) std::this_thread::yield();
  TakeRace(Kind::kBeforeCompletion);
}

TEST_F(CheckedRuntimeTest, ViewMayOutliveItsStream) {
  const StreamHandle handle = Must(backend.CreateStream(0, "theirs"));
  const Stream imported = Must(runtime->sync().ImportStream(handle, Import::kLazy, "theirs"));
  const Blob blob = Must(runtime->NewBlob(1_KiB, a));
  for (const Stream& stream : {imported, b}) {
    const WriteView view = Must(blob.Write(stream));
    ASSERT_OK(runtime->sync().Retire(stream));
  }
  ASSERT_OK(blob.ReadOnHost());
  ASSERT_OK(backend.DestroyStream(handle));
}

TEST_F(CheckedRuntimeTest, ThreadsThatShareStreamsAndATightBudgetDoNotRace) {
  const StreamHandle handle = Must(backend.CreateStream(0, "theirs"));
  const Stream eager = Must(runtime->sync().ImportStream(handle, Import::kEager, "theirs"));
  const auto work = [&](int seed) {
    std::mt19937 random(seed);
    for (int round = 0; round < 300; ++round) {
      const std::array streams = {a, b, eager, Must(runtime->NewStream("brief"))};
      const auto any = [&] { return streams[random() % streams.size()]; };
      const Bytes size(1 + (random() % 16'000));
      const Blob blob = Must(runtime->NewBlob(size, any(), "blob"));
      const HostBuffer host = Must(runtime->NewHostBuffer(size, "host"));
      ASSERT_OK(Fill(blob, std::byte{1}, any()));
      ASSERT_OK(Must(blob.Borrow(any())).Read());
      ASSERT_OK(Copy(host, blob, any()));
      if (random() % 4 == 0) {
        ASSERT_OK(host.WriteOnHost());
      }
      ASSERT_OK(Copy(blob, host, any()));
      if (random() % 8 == 0) {
        ASSERT_OK(pool.Trim());
      }
      if (random() % 8 == 0) {
        ASSERT_OK(runtime->arena().Trim());
      }
      ASSERT_OK(runtime->sync().Retire(streams.back()));
    }
  };
  {
    const std::array threads = {std::jthread(work, 1), std::jthread(work, 2),
                                std::jthread(work, 3)};
  }
  EXPECT_OK(tools::FailOnRaces(*runtime));
  ASSERT_OK(runtime->sync().Retire(eager));
  ASSERT_OK(backend.DestroyStream(handle));
}

// NOLINTBEGIN(concurrency-mt-unsafe): no runtime is alive while the environment changes.
TEST(CheckSwitchTest, TheEnvironmentTurnsItOn) {
  setenv("TIDEGATE_CHECK", "1", 1);
  EXPECT_NE(Must(Runtime::Open("host"))->checker(), nullptr);
  setenv("TIDEGATE_CHECK", "yes", 1);
  EXPECT_ERROR(Runtime::Open("host"), kInvalidArgument, R"(TIDEGATE_CHECK is "yes")");
  setenv("TIDEGATE_CHECK", "0", 1);
  EXPECT_FALSE(Must(Runtime::Open("host"))->backend().wants_annotations());
  unsetenv("TIDEGATE_CHECK");
}
// NOLINTEND(concurrency-mt-unsafe)

// The exit status and the output.
std::pair<int, std::string> RunProgram(const char* command) {
  FILE* const pipe = popen(command, "r");  // NOLINT(bugprone-command-processor): a fixed command.
  std::string output(4096, '\0');
  output.resize(std::fread(output.data(), 1, output.size(), pipe));
  const int status = pclose(pipe);
  return {WEXITSTATUS(status), output};
}

TEST(CheckExampleTest, FindsThePlantedRace) {
  const auto [status, output] = RunProgram("examples/find_race 2>&1");
  EXPECT_EQ(status, 1);
  for (const char* part : {R"(write of "logits" (1048576 bytes)", "examples/find_race.cc:",
                           R"(stream "consumer" must wait for a point of stream "producer")"}) {
    EXPECT_TRUE(absl::StrContains(output, part)) << output;
  }
  EXPECT_EQ(RunProgram("examples/find_race --fixed 2>&1"),
            std::pair(0, std::string("No races.\n")));
}

}  // namespace
}  // namespace tidegate::test
