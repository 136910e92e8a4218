// What outlasts or wears on a process: fork, exit, idleness, and streams without number.

#include <malloc.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <fstream>
#include <latch>
#include <string>
#include <thread>

#include "gtest/gtest.h"
#include "tidegate/runtime/runtime.h"
#include "tidegate/tests/support/gate.h"
#include "tidegate/tests/support/spy_backend.h"
#include "tidegate/tests/support/status_matchers.h"

namespace tidegate::test {
namespace {

// The child's exit status, or -1 if a signal ended it, as one does if it hangs.
template <typename Body>
int InChild(Body body) {
  const pid_t child = fork();
  if (child == 0) {
    alarm(60);
    body();
    std::exit(testing::Test::HasFailure() ? 1 : 0);  // NOLINT(concurrency-mt-unsafe)
  }
  int status = 0;
  waitpid(child, &status, 0);
  return WIFEXITED(status) ? WEXITSTATUS(status) : -1;
}

TEST(ProcessTest, ChildOfAForkGetsErrorsAndTheParentGoesOn) {
  const auto spy = std::make_shared<SpyBackend>(Must(ChooseDevice("host")).backend);
  auto runtime = Must(Runtime::Open(DeviceChoice{spy}));
  SyncManager& sync = runtime->sync();
  const Stream stream = Must(runtime->NewStream("held"));
  const Stream other = Must(runtime->NewStream("other"));
  Blob blob = Must(runtime->NewBlob(1_KiB, stream));
  HostBuffer host = Must(runtime->NewHostBuffer(1_KiB));
  const Allocation raw = Must(runtime->pool().Allocate(1_KiB, stream));
  Gate gate(*spy, stream.handle());
  ASSERT_OK(Copy(blob, host, stream));
  ReadView view = Must(blob.Read(other));
  const Point pending = Must(sync.Record(stream));
  std::latch released(1);
  ASSERT_OK(sync.ReleaseWhenComplete(pending, [&released] { released.count_down(); }));

  // Another thread holds the stream's lock at the moment of the fork.
  std::latch locked(1);
  std::latch forked(1);
  spy->OnNext(Call::kRecordEvent, [&](auto forward) {
    locked.count_down();
    forked.wait();
    return forward();
  });
  std::thread recorder([&] { EXPECT_OK(sync.Record(stream)); });
  locked.wait();

  EXPECT_EQ(
      0, InChild([&] {
        for (const absl::Status& status :
             {sync.Check(stream), sync.Record(stream).status(), sync.Wait(other, pending),
              sync.Query(pending).status(), sync.HostWait(stream), sync.Retire(stream),
              sync.NewStream("new").status(), sync.NewHostTimeline("new").status(),
              sync.ImportStream(stream.handle(), Import::kLazy).status(),
              sync.ReleaseWhenComplete(pending, [] {}),
              sync.OnComplete(pending, [](const auto&) {}), sync.Shutdown(absl::InfiniteDuration()),
              runtime->pool().Free(raw), runtime->pool().Allocate(1_KiB, stream).status(),
              runtime->pool().Trim().status(), runtime->pool().budget().SetLimit(0_B),
              runtime->NewHostBuffer(1_KiB).status(), host.WriteOnHost().status(),
              Copy(host, blob, stream)}) {
          EXPECT_ERROR(status, kFailedPrecondition, "fork()");
        }
        sync.Poll();
        view.Close();
        blob = {};
        host = {};
        runtime.reset();
        EXPECT_FALSE(released.try_wait());
      }));

  forked.count_down();
  recorder.join();
  gate.Open();
  released.wait();
  EXPECT_OK(runtime->pool().Free(raw));
  EXPECT_OK(sync.HostWait(other));
}

// A global that releases use. It is older than the runtime, so it is destroyed after the poller
// must have stopped.
struct Global {
  ~Global() {
    destroyed = true;
    for (int i = 0; i < 100; ++i) std::this_thread::yield();
  }
  std::atomic<bool> destroyed = false;
  std::unique_ptr<Runtime> runtime;
};
Global global;

void KeepReleasing(SyncManager& sync, const Stream& stream) {
  if (global.destroyed) _exit(2);
  sync.ReleaseWhenComplete(sync.Mark(stream), [&sync, stream] { KeepReleasing(sync, stream); })
      .IgnoreError();
}

TEST(ProcessTest, ExitWithReleasesPendingIsCleanEveryTime) {
  for (int run = 0; run < 100; ++run) {
    ASSERT_EQ(0, InChild([] {
                global.runtime =
                    Must(Runtime::Open("host", {.sync = {.polling = Polling::kLowLatency}}));
                SyncManager& sync = global.runtime->sync();
                const Stream stuck = Must(global.runtime->NewStream("stuck"));
                EXPECT_OK(sync.backend().RunOnHost(stuck.handle(), [] { pause(); }));
                EXPECT_OK(sync.ReleaseWhenComplete(sync.Mark(stuck), [] { _exit(3); }));
                KeepReleasing(sync, Must(global.runtime->NewStream("busy")));
              }));
  }
}

TEST(ProcessTest, CallbackMayExit) {
  EXPECT_EQ(7, InChild([] {
              global.runtime = Must(Runtime::Open("host"));
              // NOLINTNEXTLINE(concurrency-mt-unsafe)
              EXPECT_OK(global.runtime->sync().ReleaseWhenComplete(Point(), [] { std::exit(7); }));
              pause();
            }));
}

// The line of /proc/.../status that starts with `key`.
std::string ThreadStatus(pid_t thread, const std::string& key) {
  std::ifstream status("/proc/self/task/" + std::to_string(thread) + "/status");
  std::string line;
  while (std::getline(status, line) && !line.starts_with(key)) {
  }
  return line;
}

TEST(ProcessTest, IdlePollerNeverWakes) {
  const auto runtime = Must(Runtime::Open("host"));
  std::atomic<pid_t> poller = 0;
  ASSERT_OK(runtime->sync().ReleaseWhenComplete(
      Point(), [&poller] { poller = static_cast<pid_t>(syscall(SYS_gettid)); }));
  std::this_thread::sleep_for(std::chrono::seconds(1));
  const std::string switches = ThreadStatus(poller, "voluntary_ctxt_switches");
  const uint64_t rounds = runtime->sync().stats().poll_rounds;
  ASSERT_NE(switches, "");
  std::this_thread::sleep_for(std::chrono::seconds(10));
  EXPECT_EQ(ThreadStatus(poller, "voluntary_ctxt_switches"), switches);
  EXPECT_EQ(runtime->sync().stats().poll_rounds, rounds);
}

// NOLINTNEXTLINE(concurrency-mt-unsafe): it locks each arena that it reads.
int HeapBytes() { return mallinfo().uordblks; }

TEST(ProcessTest, HundredThousandStreamsLeaveMemoryFlat) {
  const auto runtime = Must(Runtime::Open("host"));
  const Stream lasting = Must(runtime->NewStream("lasting"));
  const auto churn = [&](int streams) {
    for (int i = 0; i < streams; ++i) {
      const Stream stream = Must(runtime->NewStream("passing"));
      const Blob blob = Must(runtime->NewBlob(1_KiB, stream));
      ASSERT_OK(blob.Write());
      ASSERT_OK(blob.Read(lasting));
      ASSERT_OK(runtime->sync().Retire(stream));
      if (i % 16 == 0) {
        ASSERT_OK(runtime->sync().HostWait(lasting));
      }
    }
  };
  churn(5'000);
  const int before = HeapBytes();
  churn(95'000);
  EXPECT_LT(HeapBytes(), before + (1 << 20));
  EXPECT_LE(runtime->pool().stats().peak_reserved, 4_MiB);
}

}  // namespace
}  // namespace tidegate::test
