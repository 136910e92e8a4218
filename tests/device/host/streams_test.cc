#include <malloc.h>
#include <pthread.h>

#include <array>
#include <future>
#include <memory>
#include <string>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "gtest/gtest.h"
#include "tidegate/device/host/host_backend.h"
#include "tidegate/tests/support/gate.h"
#include "tidegate/tests/support/status_matchers.h"

namespace tidegate {
namespace {

using test::Gate;
using test::Must;

// NOLINTNEXTLINE(concurrency-mt-unsafe): it is unsafe only before malloc's first call.
Bytes HeapInUse() { return Bytes(mallinfo().uordblks); }

class HostStreamsTest : public testing::Test {
 protected:
  StreamHandle NewStream() { return Must(backend_->CreateStream(0, "test")); }

  // Becomes ready when the stream gets this far.
  std::future<void> Reach(StreamHandle stream) {
    std::promise<void> promise;
    std::future<void> future = promise.get_future();
    EXPECT_OK(backend_->RunOnHost(
        stream, [promise = std::move(promise)]() mutable { promise.set_value(); }));
    return future;
  }

  std::shared_ptr<Backend> backend_ = Must(OpenHostBackend());
};

TEST_F(HostStreamsTest, ThreadCarriesAsMuchOfTheNameAsFits) {
  const StreamHandle stream = Must(backend_->CreateStream(0, "a-very-long-stream-name"));
  std::array<char, 16> name = {};
  ASSERT_OK(backend_->RunOnHost(
      stream, [&] { pthread_getname_np(pthread_self(), name.data(), name.size()); }));
  Reach(stream).get();
  EXPECT_STREQ(name.data(), "tg:a-very-long-");
}

TEST_F(HostStreamsTest, EventOnAnIdleStreamIsCompleteAtOnce) {
  const EventHandle event = Must(backend_->CreateEvent(0));
  ASSERT_OK(backend_->RecordEvent(event, NewStream()));
  EXPECT_TRUE(Must(backend_->QueryEvent(event)));
}

TEST_F(HostStreamsTest, WaitersOnDifferentPositionsAreEachWoken) {
  const StreamHandle producer = NewStream();
  const EventHandle event = Must(backend_->CreateEvent(0));
  std::vector<std::unique_ptr<Gate>> gates;
  std::vector<std::future<void>> woken;
  for (int i = 0; i < 8; ++i) {
    gates.push_back(std::make_unique<Gate>(*backend_, producer));
    const StreamHandle waiter = NewStream();
    ASSERT_OK(backend_->RecordEvent(event, producer));
    ASSERT_OK(backend_->WaitEvent(waiter, event));
    woken.push_back(Reach(waiter));
  }
  for (size_t i = 0; i < gates.size(); ++i) {
    EXPECT_EQ(woken[i].wait_for(std::chrono::seconds(0)), std::future_status::timeout);
    gates[i]->Open();
    woken[i].get();
  }
}

TEST_F(HostStreamsTest, NoWakeUpIsLostBetweenTwoStreamsTakingTurns) {
  constexpr int kTurns = 20'000;
  const std::array streams = {NewStream(), NewStream()};
  const EventHandle event = Must(backend_->CreateEvent(0));
  int turns_in_order = 0;
  for (int turn = 0; turn < kTurns; ++turn) {
    const StreamHandle stream = streams[turn % 2];
    ASSERT_OK(backend_->WaitEvent(stream, event));
    ASSERT_OK(backend_->RunOnHost(stream, [&turns_in_order, turn] {
      if (turns_in_order == turn) ++turns_in_order;
    }));
    ASSERT_OK(backend_->RecordEvent(event, stream));
  }
  Reach(streams[1]).get();
  EXPECT_EQ(turns_in_order, kTurns);
}

TEST_F(HostStreamsTest, UnknownHandlesAreErrors) {
  const StreamHandle destroyed = NewStream();
  ASSERT_OK(backend_->DestroyStream(destroyed));
  const std::shared_ptr<Backend> other = Must(OpenHostBackend());
  const StreamHandle foreign = Must(other->CreateStream(0, "other"));
  const StreamHandle live = NewStream();
  for (const StreamHandle stream : {destroyed, foreign, StreamHandle{}}) {
    EXPECT_ERROR(backend_->DescribeStream(stream), kInvalidArgument, "was destroyed, or is not");
    EXPECT_ERROR(backend_->RunOnHost(stream, [] {}), kInvalidArgument, "was destroyed, or is not");
    EXPECT_ERROR(backend_->DestroyStream(stream), kInvalidArgument, "was destroyed, or is not");
  }
  EXPECT_OK(backend_->DescribeStream(live));
  EXPECT_ERROR(backend_->QueryEvent({}), kInvalidArgument, "event");
}

TEST_F(HostStreamsTest, KernelWithoutAHostFormIsRefused) {
  static constexpr Kernel kKernel{.name = "gpu_only"};
  EXPECT_ERROR(backend_->LoadKernel(0, kKernel), kInvalidArgument, "gpu_only");
  EXPECT_ERROR(backend_->Launch(NewStream(), kKernel, {}, {}), kInvalidArgument, "gpu_only");
}

TEST_F(HostStreamsTest, DestroyingTheBackendNeitherWaitsNorDropsWork) {
  const StreamHandle stuck = NewStream();
  const StreamHandle waiter = NewStream();
  const EventHandle event = Must(backend_->CreateEvent(0));
  std::byte* const memory = Must(backend_->Allocate(0, 1_B));
  Gate gate(*backend_, stuck);
  ASSERT_OK(backend_->Fill(stuck, memory, std::byte{7}, 1_B));
  ASSERT_OK(backend_->RecordEvent(event, stuck));
  ASSERT_OK(backend_->WaitEvent(waiter, event));
  std::future<void> done = Reach(waiter);

  backend_.reset();
  gate.Open();
  done.get();
  EXPECT_EQ(*memory, std::byte{7});
}

TEST_F(HostStreamsTest, LastReferenceMayDieOnAStream) {
  const StreamHandle stream = NewStream();
  const std::weak_ptr<Backend> watcher = backend_;
  Gate gate(*backend_, stream);
  ASSERT_OK(backend_->RunOnHost(stream, [last = backend_] {}));
  std::future<void> done = Reach(stream);

  backend_.reset();
  gate.Open();
  done.get();
  EXPECT_TRUE(watcher.expired());
}

TEST_F(HostStreamsTest, ManyStreamsInTurnLeaveNothingBehindAndShareNoId) {
  constexpr size_t kStreams = 100'000;
  absl::flat_hash_set<uint64_t> ids;
  ids.reserve(kStreams);
  const Bytes heap_before = HeapInUse();
  for (size_t i = 0; i < kStreams; ++i) {
    const StreamHandle stream = NewStream();
    ids.insert(Must(backend_->DescribeStream(stream)).id);
    std::future<void> done = Reach(stream);
    ASSERT_OK(backend_->DestroyStream(stream));
    done.get();
  }
  EXPECT_EQ(ids.size(), kStreams);
  // A queue that stayed would hold about a kibibyte.
  EXPECT_LT(HeapInUse(), heap_before + 1_MiB);
}

}  // namespace
}  // namespace tidegate
