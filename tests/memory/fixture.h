// A pool, an arena and two streams over each kind of device.
//
// Polling is manual and the budget's clock stands still, so nothing happens behind a test's back.

#ifndef TIDEGATE_TESTS_MEMORY_FIXTURE_H_
#define TIDEGATE_TESTS_MEMORY_FIXTURE_H_

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <ostream>
#include <string>
#include <vector>

#include "gtest/gtest.h"
#include "tidegate/base/internal/mutex.h"
#include "tidegate/memory/copy.h"
#include "tidegate/memory/host_buffer.h"
#include "tidegate/memory/pool.h"
#include "tidegate/tests/support/gate.h"
#include "tidegate/tests/support/spy_backend.h"
#include "tidegate/tests/support/status_matchers.h"

namespace tidegate::test {

inline constexpr Bytes kGranule = 64_KiB;
inline constexpr Bytes kDeviceMemory = 64_MiB;
inline constexpr AllocateOptions kNoWait = {.timeout = absl::ZeroDuration()};

struct Device {
  bool cuda = false;
  bool can_map = true;
};
std::ostream& operator<<(std::ostream& out, const Device& device);

class StillClock final : public Clock {
 public:
  // Runs once, on the next thread that has to wait.
  void OnNextPause(std::function<void()> action);
  void Advance(absl::Duration duration) { now_ += absl::ToInt64Nanoseconds(duration); }

  absl::Duration Now() override { return absl::Nanoseconds(now_.load()); }
  void WaitFor(std::condition_variable& signal, std::unique_lock<std::mutex>& lock,
               absl::Duration duration) override;

 private:
  std::atomic<int64_t> now_ = 0;
  internal::Mutex mu_;
  std::function<void()> action_ ABSL_GUARDED_BY(mu_);
};

class MemoryTest : public testing::TestWithParam<Device> {
 protected:
  MemoryTest();
  void TearDown() override;

  void Limit(Bytes limit) { EXPECT_OK(budget_.SetLimit(limit)); }
  Gate Hold(const Stream& stream) { return {*spy_, stream.handle()}; }
  void Finish(const Stream& stream) { EXPECT_OK(sync_->HostWait(stream)); }
  // Host work that goes on until the test completes its point.
  Point StartHostWork();

  Allocation Allocate(Bytes size, const Stream& stream, const AllocateOptions& options = {});
  void Free(const Allocation& allocation);
  // Leaves `size` freed but in use by host work, for which no stream can wait.
  Point LeavePending(Bytes size);

  // Work on raw memory, of which the library knows nothing.
  void Put(const Allocation& to, int value, const Stream& stream);
  HostBuffer Peek(const std::byte* from, Bytes size, const Stream& stream);
  HostBuffer Peek(const Allocation& from, const Stream& stream);

  Blob Filled(Bytes size, int value, const Stream& stream, std::string label = {});
  HostBuffer FilledOnHost(Bytes size, int value);
  HostBuffer Download(const Buffer& from, const Stream& stream);
  // Waits for the buffer. The value of all its bytes, or -1 if they differ.
  static int ValueOf(const HostBuffer& buffer);

  std::vector<std::string> warnings_;
  StillClock clock_;
  std::shared_ptr<SpyBackend> spy_;
  std::shared_ptr<SyncManager> sync_;
  Budget budget_;
  Pool pool_;
  PinnedArena arena_;
  Stream a_;
  Stream b_;
};

// For what only a device that maps on demand does.
class MappingTest : public MemoryTest {};

}  // namespace tidegate::test

#endif  // TIDEGATE_TESTS_MEMORY_FIXTURE_H_
