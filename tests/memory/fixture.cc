#include "tidegate/tests/memory/fixture.h"

#include <cstring>
#include <thread>
#include <utility>

#include "tidegate/device/host/host_backend.h"
#include "tidegate/tests/fake_cuda/fake_cuda.h"

namespace tidegate::test {
namespace {

// The host backend really locks pages, and these tests must not depend on `ulimit -l`.
class PinsNothing final : public ForwardingBackend {
 public:
  using ForwardingBackend::ForwardingBackend;
  absl::Status Pin(std::byte* /*address*/, Bytes /*size*/) override { return absl::OkStatus(); }
  absl::Status Unpin(std::byte* /*address*/, Bytes /*size*/) override { return absl::OkStatus(); }
};

std::shared_ptr<Backend> Open(const Device& device) {
  if (device.cuda) {
    return Must(OpenFakeCuda({.device_memory = kDeviceMemory.count(),
                              .granularity = kGranule.count(),
                              .can_map = device.can_map},
                             {.granule = kGranule}));
  }
  return std::make_shared<PinsNothing>(Must(OpenHostBackend(
      {.devices = 2, .granule = kGranule, .memory = kDeviceMemory, .can_map = device.can_map})));
}

}  // namespace

INSTANTIATE_TEST_SUITE_P(On, MemoryTest,
                         testing::Values(Device{}, Device{.can_map = false}, Device{.cuda = true},
                                         Device{.cuda = true, .can_map = false}),
                         testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(On, MappingTest, testing::Values(Device{}, Device{.cuda = true}),
                         testing::PrintToStringParamName());

std::ostream& operator<<(std::ostream& out, const Device& device) {
  return out << (device.cuda ? "StandIn" : "Host") << (device.can_map ? "" : "ThatCannotMap");
}

void StillClock::OnNextPause(std::function<void()> action) {
  const internal::MutexLock lock(mu_);
  action_ = std::move(action);
}

void StillClock::WaitFor(std::condition_variable& /*signal*/, std::unique_lock<std::mutex>& lock,
                         absl::Duration /*duration*/) {
  lock.unlock();
  internal::MutexLock own(mu_);
  const std::function<void()> action = std::exchange(action_, nullptr);
  own.Unlock();
  if (action) action();
  std::this_thread::yield();
  lock.lock();
}

MemoryTest::MemoryTest()
    : spy_(std::make_shared<SpyBackend>(Open(GetParam()))),
      sync_(SyncManager::Create(
          spy_, {.polling = Polling::kManual,
                 .warn = [this](std::string_view text) { warnings_.emplace_back(text); }})),
      budget_(Bytes::Unlimited(), clock_),
      pool_(Must(Pool::Create(sync_, budget_))),
      arena_(sync_, Budget(Bytes::Unlimited(), clock_), {.pin = true}),
      a_(Must(sync_->NewStream("a"))),
      b_(Must(sync_->NewStream("b"))) {}

void MemoryTest::TearDown() {
  EXPECT_OK(pool_.CheckInvariants());
  EXPECT_EQ(pool_.stats().live, 0_B);
  EXPECT_EQ(arena_.stats().live, 0_B);
  EXPECT_OK(sync_->Shutdown(absl::Seconds(30)));
  EXPECT_OK(pool_.Trim());
  EXPECT_OK(arena_.Trim());
  EXPECT_EQ(budget_.used(), 0_B);
  EXPECT_EQ(arena_.budget().used(), 0_B);
  EXPECT_EQ(warnings_, std::vector<std::string>());
}

Point MemoryTest::StartHostWork() {
  return Must(sync_->Issue(Must(sync_->NewHostTimeline("host work"))));
}

Allocation MemoryTest::Allocate(Bytes size, const Stream& stream, const AllocateOptions& options) {
  const Allocation allocation = Must(pool_.Allocate(size, stream, options));
  EXPECT_OK(pool_.CheckInvariants());
  return allocation;
}

void MemoryTest::Free(const Allocation& allocation) {
  EXPECT_OK(pool_.Free(allocation));
  EXPECT_OK(pool_.CheckInvariants());
}

Point MemoryTest::LeavePending(Bytes size) {
  const Point work = StartHostWork();
  EXPECT_OK(pool_.Free(Allocate(size, a_), work));
  return work;
}

void MemoryTest::Put(const Allocation& to, int value, const Stream& stream) {
  EXPECT_OK(spy_->Fill(stream.handle(), to.data(), static_cast<std::byte>(value), to.size()));
}

HostBuffer MemoryTest::Peek(const std::byte* from, Bytes size, const Stream& stream) {
  HostBuffer to = Must(HostBuffer::Allocate(arena_, size));
  const WriteView view = Must(to.Write(stream));
  EXPECT_OK(spy_->Copy(stream.handle(), view.data(), from, size));
  return to;
}

HostBuffer MemoryTest::Peek(const Allocation& from, const Stream& stream) {
  return Peek(from.data(), from.size(), stream);
}

Blob MemoryTest::Filled(Bytes size, int value, const Stream& stream, std::string label) {
  Blob blob(pool_, stream, size, std::move(label));
  EXPECT_OK(Fill(blob, static_cast<std::byte>(value), stream));
  return blob;
}

HostBuffer MemoryTest::FilledOnHost(Bytes size, int value) {
  HostBuffer buffer = Must(HostBuffer::Allocate(arena_, size));
  std::memset(Must(buffer.WriteOnHost()).data(), value, size.count());
  return buffer;
}

HostBuffer MemoryTest::Download(const Buffer& from, const Stream& stream) {
  HostBuffer to = Must(HostBuffer::Allocate(arena_, from.size()));
  EXPECT_OK(Copy(to, from, stream));
  return to;
}

int MemoryTest::ValueOf(const HostBuffer& buffer) {
  const ReadView view = Must(buffer.ReadOnHost());
  const bool uniform = std::memcmp(view.data(), view.data() + 1, view.size().count() - 1) == 0;
  return uniform ? static_cast<int>(*view.data()) : -1;
}

}  // namespace tidegate::test
