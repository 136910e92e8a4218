// A SyncManager with three streams, over a host backend that the test can watch and disturb.

#ifndef TIDEGATE_TESTS_SYNC_FIXTURE_H_
#define TIDEGATE_TESTS_SYNC_FIXTURE_H_

#include <sys/types.h>

#include <atomic>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "gtest/gtest.h"
#include "tidegate/sync/sync_manager.h"
#include "tidegate/tests/support/gate.h"
#include "tidegate/tests/support/instant_clock.h"
#include "tidegate/tests/support/spy_backend.h"
#include "tidegate/tests/support/status_matchers.h"

namespace tidegate::test {

// Yields until another thread makes `condition` true.
void Await(const std::function<bool()>& condition);

// The kernel's number for the calling thread.
pid_t ThisThread();

// Whether a thread of this process is blocked in the kernel.
bool IsAsleep(pid_t thread);

// Polling is manual unless a test restarts, so nothing happens behind its back.
class SyncTest : public testing::Test {
 protected:
  SyncTest();

  // Replaces the manager and its streams.
  void Restart(SyncOptions options);
  void RestartWithInstantClock() { Restart({.polling = Polling::kManual, .clock = &clock_}); }

  Gate Hold(const Stream& stream) { return {*spy_, stream.handle()}; }
  // Waits for the stream's work without the manager learning of it.
  void Settle(const Stream& stream);
  // Opens the gate, waits for the stream and runs one round of callbacks.
  void Finish(Gate& gate, const Stream& stream);
  // Imports a stream that the manager did not create.
  Stream Foreign(Import mode);

  // Adds one to `ran_`.
  SyncManager::Release Count();
  // Appends its status to `statuses_`.
  SyncManager::Callback Note();

  InstantClock clock_;
  std::atomic<int> ran_ = 0;
  std::vector<absl::Status> statuses_;
  std::vector<std::string> warnings_;
  std::shared_ptr<SpyBackend> spy_;
  std::shared_ptr<SyncManager> sync_;
  Stream a_;
  Stream b_;
  Stream c_;
};

}  // namespace tidegate::test

#endif  // TIDEGATE_TESTS_SYNC_FIXTURE_H_
