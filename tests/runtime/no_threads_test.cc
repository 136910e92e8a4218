// What happens when the system has no thread to give.

#include <pthread.h>

#include <cstddef>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tidegate/device/host/host_backend.h"
#include "tidegate/runtime/runtime.h"
#include "tidegate/tests/support/status_matchers.h"

namespace tidegate::test {
namespace {

// While it lives, every new thread asks for a stack larger than the address space, and fails.
class NoNewThreads {
 public:
  NoNewThreads() {
    pthread_getattr_default_np(&before_);
    pthread_attr_t huge;
    pthread_attr_init(&huge);
    pthread_attr_setstacksize(&huge, size_t{1} << 60);
    pthread_setattr_default_np(&huge);
    pthread_attr_destroy(&huge);
  }
  NoNewThreads(const NoNewThreads&) = delete;
  NoNewThreads& operator=(const NoNewThreads&) = delete;
  ~NoNewThreads() {
    pthread_setattr_default_np(&before_);
    pthread_attr_destroy(&before_);
  }

 private:
  pthread_attr_t before_;
};

TEST(NoThreadsTest, OpeningARuntimeReturnsAnError) {
  const DeviceChoice host = {Must(OpenHostBackend())};
  const NoNewThreads no_threads;
  EXPECT_ERROR(Runtime::Open(host), kUnavailable, "tidegate-poller");
}

TEST(NoThreadsTest, ManagerWithoutItsPollerRefusesStreamsButRunsReleases) {
  const std::shared_ptr<Backend> host = Must(OpenHostBackend());
  const NoNewThreads no_threads;
  const auto sync = SyncManager::Create(host);
  EXPECT_ERROR(sync->CheckRunning(), kUnavailable, "tidegate-poller");
  EXPECT_ERROR(sync->NewHostTimeline("reads"), kUnavailable, "tidegate-poller");
  bool released = false;
  EXPECT_OK(sync->ReleaseWhenComplete(Point(), [&released] { released = true; }));
  EXPECT_TRUE(released);
}

TEST(NoThreadsTest, ManagerThatACallbackDropsIsLeakedWithAWarning) {
  const auto warning = std::make_shared<std::string>();
  auto sync = SyncManager::Create(
      Must(OpenHostBackend()),
      {.polling = Polling::kManual, .warn = [warning](std::string_view text) { *warning = text; }});
  SyncManager& manager = *sync;
  ASSERT_OK(manager.ReleaseWhenComplete(Point(), [last_owner = std::move(sync)] {}));
  const NoNewThreads no_threads;
  manager.Poll();
  EXPECT_THAT(*warning, testing::HasSubstr("a SyncManager is leaked"));
}

}  // namespace
}  // namespace tidegate::test
