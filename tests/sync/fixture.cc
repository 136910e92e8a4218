#include "tests/sync/fixture.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <fstream>
#include <thread>
#include <utility>

#include "tidegate/device/host/host_backend.h"

namespace tidegate::test {

void Await(const std::function<bool()>& condition) {
  while (!condition()) std::this_thread::yield();
}

pid_t ThisThread() { return static_cast<pid_t>(syscall(SYS_gettid)); }

bool IsAsleep(pid_t thread) {
  std::string stat;
  std::getline(std::ifstream("/proc/self/task/" + std::to_string(thread) + "/stat"), stat);
  return stat.find(") S ") != std::string::npos;
}

SyncTest::SyncTest() : spy_(std::make_shared<SpyBackend>(Must(OpenHostBackend({.devices = 2})))) {
  Restart({.polling = Polling::kManual});
}

void SyncTest::Restart(SyncOptions options) {
  options.warn = [this](std::string_view message) { warnings_.emplace_back(message); };
  sync_ = SyncManager::Create(spy_, std::move(options));
  a_ = Must(sync_->NewStream("a"));
  b_ = Must(sync_->NewStream("b"));
  c_ = Must(sync_->NewStream("c"));
}

void SyncTest::Settle(const Stream& stream) {
  const auto reached = std::make_shared<std::atomic<bool>>(false);
  ASSERT_OK(spy_->RunOnHost(stream.handle(), [reached] {
    *reached = true;
    reached->notify_all();
  }));
  reached->wait(false);
}

void SyncTest::Finish(Gate& gate, const Stream& stream) {
  gate.Open();
  ASSERT_OK(sync_->HostWait(stream));
  sync_->Poll();
}

Stream SyncTest::Foreign(Import mode) {
  return Must(sync_->ImportStream(Must(spy_->CreateStream(0, "foreign")), mode, "foreign"));
}

SyncManager::Release SyncTest::Count() {
  return [this] { ++ran_; };
}

SyncManager::Callback SyncTest::Note() {
  return [this](const absl::Status& status) { statuses_.push_back(status); };
}

}  // namespace tidegate::test
