#include <thread>
#include <utility>

#include "tidegate/tests/memory/fixture.h"

namespace tidegate::test {
namespace {

TEST_P(MemoryTest, BlobAllocatesOnFirstUse) {
  const Blob blob(pool_, a_, 1_KiB, "late");
  const Blob borrowed = Must(blob.Borrow(b_));
  EXPECT_EQ(blob.address(), nullptr);
  EXPECT_EQ(blob.label(), "late");
  Limit(0_B);
  EXPECT_ERROR(blob.Write(), kResourceExhausted, "\"late\"");
  Limit(kGranule);
  const WriteView view = Must(blob.Write());
  EXPECT_EQ(view.size(), 1_KiB);
  EXPECT_EQ(borrowed.address(), view.data());
  EXPECT_EQ(pool_.stats().live, 1_KiB);
}

TEST_P(MemoryTest, AliasKeepsItsOwnerUntilItsLastViewCloses) {
  auto owner = std::make_shared<Blob>(pool_, a_, 1_KiB);
  const std::weak_ptr<Blob> watch = owner;
  const Gate gate = Hold(a_);
  ReadView view = Must(owner->Alias(owner).Read());
  EXPECT_EQ(view.data(), owner->address());
  owner.reset();
  EXPECT_FALSE(watch.expired());
  view.Close();
  EXPECT_TRUE(watch.expired());
}

TEST_P(MemoryTest, BarrierOrdersAStreamBetweenEarlierAndLaterReads) {
  const Blob blob = Filled(1_KiB, 1, a_);
  EXPECT_EQ(blob.sync(), sync_.get());
  const Gate gate = Hold(a_);
  EXPECT_OK(blob.Read(a_));
  const Point read = sync_->Mark(a_);
  EXPECT_FALSE(sync_->IsOrdered(read, b_));
  EXPECT_OK(blob.Barrier(b_));
  EXPECT_TRUE(sync_->IsOrdered(read, b_));

  const Point barrier = sync_->Mark(b_);
  EXPECT_FALSE(sync_->IsOrdered(barrier, a_));
  EXPECT_OK(blob.Read(a_));
  EXPECT_TRUE(sync_->IsOrdered(barrier, a_));
}

TEST_P(MemoryTest, RacingFirstUsesAllocateOnce) {
  const Blob blob(pool_, a_, kGranule);
  {
    const std::jthread other([&] { EXPECT_OK(blob.Read(b_)); });
    EXPECT_OK(blob.Read(a_));
  }
  EXPECT_EQ(pool_.stats().allocations, 1);
}

TEST_P(MemoryTest, EmptyBuffersNeverAllocate) {
  const int64_t calls = spy_->calls();
  const HostBuffer host = Must(HostBuffer::Allocate(arena_, 0_B));
  for (const Blob& blob : {Blob(), Blob(pool_, a_, 0_B)}) {
    EXPECT_TRUE(blob.empty());
    EXPECT_EQ(Must(blob.Write()).data(), nullptr);
    EXPECT_EQ(Must(Must(blob.Borrow(b_)).ReadOnHost()).data(), nullptr);
    EXPECT_OK(Fill(blob, std::byte{1}, a_));
    EXPECT_OK(Copy(blob, host, a_));
    EXPECT_OK(Copy(HostBuffer(), blob, a_));
  }
  EXPECT_EQ(spy_->calls(), calls);
}

TEST_P(MemoryTest, HandlesBorrowsAndViewsShareTheStorage) {
  Blob blob = Filled(1_KiB, 1, a_);
  EXPECT_TRUE(blob.unique());
  EXPECT_FALSE(Blob(blob).unique());
  EXPECT_FALSE(Must(blob.Borrow(b_)).unique());
  ReadView first = Must(blob.Read());
  EXPECT_FALSE(blob.unique());
  blob = Blob();
  ReadView moved = std::move(first);
  EXPECT_EQ(pool_.stats().live, 1_KiB);
  moved.Close();
  moved.Close();
  EXPECT_EQ(moved.data(), nullptr);
  EXPECT_EQ(pool_.stats().live, 0_B);
}

TEST_P(MemoryTest, ViewsInsertExactlyTheWaitsThatAreNeeded) {
  const Stream c = Must(sync_->NewStream("c"));
  const Gate gate = Hold(a_);
  const Blob blob = Filled(1_KiB, 1, a_);
  EXPECT_OK(blob.Read(a_));
  EXPECT_EQ(spy_->calls(Call::kWaitEvent), 0);
  EXPECT_OK(blob.Read(b_));
  EXPECT_OK(blob.Read(b_));
  EXPECT_EQ(spy_->calls(Call::kWaitEvent), 1);
  const Point read = sync_->Mark(b_);
  EXPECT_OK(blob.Read(c));
  EXPECT_TRUE(sync_->IsOrdered(blob.ready(), c));
  EXPECT_FALSE(sync_->IsOrdered(read, c));
  EXPECT_OK(blob.Write(c));
  EXPECT_TRUE(sync_->IsOrdered(read, c));
  EXPECT_EQ(spy_->calls(Call::kWaitEvent), 3);
}

TEST_P(MemoryTest, ConflictWithAnOpenViewIsAnErrorThatNamesIt) {
  const Blob blob = Filled(1_KiB, 1, a_, "weights");
  {
    const ReadView read = Must(blob.Read(a_));
    EXPECT_OK(blob.Read(b_));
    EXPECT_OK(blob.Write(a_));
    EXPECT_ERROR(blob.Write(b_), kFailedPrecondition, "cannot write \"weights\"");
  }
  {
    const WriteView write = Must(blob.Write(a_));
    EXPECT_ERROR(blob.Read(b_), kFailedPrecondition, "blob_test.cc");
  }
  const HostBuffer host = FilledOnHost(1_KiB, 2);
  {
    const WriteView write = Must(host.WriteOnHost());
    EXPECT_ERROR(Copy(blob, host, a_), kFailedPrecondition, "open on the host");
    std::thread([&] {
      EXPECT_ERROR(host.ReadOnHost(), kFailedPrecondition, "open on the host");
    }).join();
  }
  EXPECT_EQ(ValueOf(Download(blob, b_)), 1);
}

TEST_P(MemoryTest, ViewThatFailsToOpenOrRecordLeavesNothingOpen) {
  const Gate gate = Hold(a_);
  const Blob blob = Filled(1_KiB, 1, a_);
  spy_->FailNext(Call::kWaitEvent, absl::InternalError("no luck"));
  EXPECT_ERROR(blob.Write(b_), kInternal, "no luck");
  WriteView view = Must(blob.Write(a_));
  spy_->FailNext(Call::kRecordEvent, absl::InternalError("no luck"));
  EXPECT_ERROR(view.CloseAndRecord(), kInternal, "no luck");
  EXPECT_OK(blob.Write(b_));
}

TEST_P(MemoryTest, HostReadsABlobOnlyWhereItCanReachIt) {
  const Blob blob = Filled(1_KiB, 4, a_);
  if (GetParam().cuda) {
    EXPECT_ERROR(blob.ReadOnHost(), kFailedPrecondition, "Copy it instead");
  } else {
    const ReadView view = Must(blob.ReadOnHost());
    EXPECT_TRUE(sync_->IsComplete(blob.ready()));
    EXPECT_EQ(view.bytes().back(), std::byte{4});
  }
}

TEST_P(MemoryTest, BorrowOfABorrowerSeesEveryEarlierWrite) {
  const Stream far = Must(sync_->NewStream("far", 1));
  Blob owner(pool_, a_, 1_KiB);
  Blob writer = Must(owner.Borrow(b_));
  Gate gate = Hold(a_);
  ASSERT_OK(Fill(owner, std::byte{1}, a_));
  const Fence first = owner.ready();
  ASSERT_OK(Fill(writer, std::byte{2}, writer.stream()));
  const Blob reader = Must(writer.Borrow(far));
  owner = writer = Blob();
  EXPECT_FALSE(sync_->IsOrdered(first, far));
  const ReadView view = Must(reader.Read());
  EXPECT_TRUE(sync_->IsOrdered(first, far));
  EXPECT_TRUE(sync_->IsOrdered(reader.ready(), far));
  const HostBuffer seen = Peek(view.data(), view.size(), far);
  gate.Open();
  EXPECT_EQ(ValueOf(seen), 2);
}

TEST_P(MemoryTest, DevicesThatAreNotPeersMustCopy) {
  const Stream far = Must(sync_->NewStream("far", 1));
  spy_->FailEvery(Call::kEnablePeerAccess, absl::FailedPreconditionError("not peers"));
  const Blob blob = Filled(1_KiB, 3, a_);
  EXPECT_ERROR(blob.Borrow(far), kFailedPrecondition, "must be copied");
  const Blob copy(Must(Pool::Create(sync_, Budget(), 1)), far, 1_KiB);
  ASSERT_OK(Copy(copy, blob, far));
  EXPECT_EQ(ValueOf(Download(copy, a_)), 3);
}

TEST_P(MemoryTest, DeleterRunsOnceAfterCompletionAndMayFreeABlob) {
  const Allocation foreign = Allocate(1_KiB, a_);
  Gate gate = Hold(a_);
  Put(foreign, 6, a_);
  int deleted = 0;
  Blob blob = Must(
      Blob::Wrap(sync_, a_, foreign.data(), 1_KiB, [&, other = Filled(2_KiB, 0, a_)]() mutable {
        other = Blob();
        Free(foreign);
        ++deleted;
      }));
  const Point written = sync_->Mark(a_);
  const HostBuffer seen = Download(blob, b_);
  EXPECT_TRUE(sync_->IsOrdered(written, b_));
  blob = Blob();
  sync_->Poll();
  EXPECT_EQ(deleted, 0);
  gate.Open();
  EXPECT_EQ(ValueOf(seen), 6);
  sync_->Poll();
  sync_->Poll();
  EXPECT_EQ(deleted, 1);
  EXPECT_EQ(pool_.stats().live, 0_B);
}

TEST_P(MemoryTest, FailedWrapLeavesTheMemoryWithTheCaller) {
  const auto deleter = [] { ADD_FAILURE() << "the deleter ran"; };
  std::byte memory{};
  EXPECT_ERROR(Blob::Wrap(sync_, a_, nullptr, 1_B, deleter), kInvalidArgument, "null");
  EXPECT_ERROR(HostBuffer::Wrap(sync_, nullptr, 1_B, deleter), kInvalidArgument, "null");
  EXPECT_FALSE(Blob::Wrap(sync_, Stream(), &memory, 1_B, deleter).ok());
}

TEST_P(MemoryTest, CopyTakesRangesAndRefusesBadOnes) {
  const Blob blob = Filled(300_B, 1, a_);
  ASSERT_OK(Copy(blob, FilledOnHost(150_B, 2), b_, {.to_offset = 100_B, .from_offset = 50_B}));
  ASSERT_OK(Copy(blob, blob, a_, {.to_offset = 200_B, .from_offset = 100_B, .size = 100_B}));
  const HostBuffer part = FilledOnHost(200_B, 0);
  EXPECT_ERROR(Copy(part, blob, a_), kOutOfRange, "the target has only 200");
  EXPECT_ERROR(Copy(blob, part, a_, {.from_offset = 201_B}), kOutOfRange, "the source");
  EXPECT_ERROR(Copy(blob, part, a_, {.from_offset = 1_B, .size = Bytes(UINT64_MAX)}), kOutOfRange,
               "the source");
  EXPECT_ERROR(Copy(blob, blob, a_, {.to_offset = 99_B, .size = 100_B}), kInvalidArgument,
               "overlap");
  ASSERT_OK(Copy(part, blob, b_, {.from_offset = 100_B}));
  EXPECT_EQ(ValueOf(part), 2);
}

TEST_P(MemoryTest, ReaderOfACopyWaitsForNoLaterWork) {
  const Blob blob(pool_, a_, 1_KiB);
  ASSERT_OK(Copy(blob, FilledOnHost(1_KiB, 8), a_));
  const Gate later = Hold(a_);
  const HostBuffer seen = Download(blob, b_);
  ASSERT_OK(sync_->HostWait(seen.ready(), absl::Seconds(30)));
  EXPECT_EQ(ValueOf(seen), 8);
}

}  // namespace
}  // namespace tidegate::test
