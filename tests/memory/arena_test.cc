#include <utility>

#include "tidegate/tests/memory/fixture.h"

namespace tidegate::test {
namespace {

TEST_P(MemoryTest, ArenaCutsExactSizesFromOneChunk) {
  const HostBuffer first = FilledOnHost(65_B, 1);
  const HostBuffer second = FilledOnHost(1_B, 2);
  EXPECT_EQ(second.address() - first.address(), 128);
  const HostBuffer aligned = Must(HostBuffer::Allocate(arena_, 100_B, "", 4_KiB));
  EXPECT_EQ(reinterpret_cast<uintptr_t>(aligned.address()) % 4096, 0);
  EXPECT_EQ(spy_->calls(Call::kPin), 1);
  EXPECT_EQ(arena_.stats().live, 166_B);
  EXPECT_EQ(arena_.pinned(), arena_.stats().reserved);
  EXPECT_ERROR(arena_.Allocate(1_B, 96_B), kInvalidArgument, "power of two");
}

TEST_P(MemoryTest, ReservedTotalHoldsItsBuffersWithNothingToSpare) {
  ASSERT_OK(arena_.budget().SetLimit(2_MiB));
  ASSERT_OK(arena_.Reserve(2_MiB));
  std::vector<HostBuffer> buffers;
  for (const Bytes size : {1_B, 1_MiB + 64_B, 1_MiB - 128_B}) {
    buffers.push_back(Must(HostBuffer::Allocate(arena_, size, "staging")));
  }
  EXPECT_EQ(spy_->calls(Call::kPin), 1);
  EXPECT_ERROR(arena_.Allocate(1_B), kResourceExhausted, "\"staging\" 2 MiB");
  EXPECT_ERROR(arena_.Reserve(1_B), kResourceExhausted, "the pinned arena");
}

TEST_P(MemoryTest, LargeBuffersPinAtMostOnePercentExtra) {
  // The addresses are real, but no page of them is touched.
  const auto pretend = [](auto) { return absl::OkStatus(); };
  constexpr Bytes kSize = 129_MiB + 512_KiB;
  std::vector<HostBuffer> buffers(28);
  for (HostBuffer& buffer : buffers) {
    spy_->OnNext(Call::kPin, pretend);
    buffer = Must(HostBuffer::Allocate(arena_, kSize));
  }
  EXPECT_GE(arena_.pinned(), 28 * kSize);
  EXPECT_LE(arena_.pinned(), 28 * kSize * 101 / 100);
  for (HostBuffer& buffer : buffers) {
    buffer = HostBuffer();
    spy_->OnNext(Call::kUnpin, pretend);
    EXPECT_OK(arena_.Trim());
  }
  EXPECT_EQ(arena_.pinned(), 0_B);
}

TEST_P(MemoryTest, RefusalToPinGivesPageableMemoryAndOneWarning) {
  spy_->FailEvery(Call::kPin, absl::ResourceExhaustedError("locked memory is limited"));
  const Blob blob(pool_, a_, 1_MiB);
  const HostBuffer source = FilledOnHost(1_MiB, 7);
  ASSERT_OK(Copy(blob, source, a_));
  EXPECT_EQ(ValueOf(Download(blob, b_)), 7);
  EXPECT_EQ(spy_->calls(Call::kPin), 2);
  EXPECT_EQ(arena_.pinned(), 0_B);
  ASSERT_EQ(warnings_.size(), 1);
  EXPECT_NE(warnings_[0].find("locked memory is limited"), std::string::npos);
  warnings_.clear();
}

TEST_P(MemoryTest, PageableArenaNeverPins) {
  EXPECT_OK(HostBuffer::Allocate(PinnedArena(sync_, Budget(), {.pin = false}), 1_KiB));
  EXPECT_EQ(spy_->calls(Call::kPin), 0);
}

TEST_P(MemoryTest, ArenaReusesMemoryOnlyAfterCompletion) {
  ASSERT_OK(arena_.budget().SetLimit(kGranule));
  const Allocation first = Must(arena_.Allocate(kGranule));
  Gate gate = Hold(a_);
  const Point use = sync_->Mark(a_);
  ASSERT_OK(arena_.Free(first, use));
  EXPECT_EQ(arena_.stats().pending, kGranule);
  EXPECT_EQ(Must(arena_.Trim()), 0_B);
  clock_.OnNextPause([&] { gate.Open(); });
  const Allocation second = Must(arena_.Allocate(kGranule));
  EXPECT_TRUE(sync_->IsComplete(use));
  EXPECT_EQ(second.data(), first.data());
  EXPECT_OK(arena_.Free(second, {}));
  EXPECT_ERROR(arena_.Free(second, {}), kInvalidArgument, "already freed");
}

TEST_P(MemoryTest, ArenaTradesSmallChunksForALargeOne) {
  PinnedArena arena(sync_, Budget(2 * kGranule), {.chunk = kGranule, .pin = true});
  {
    const HostBuffer first = Must(HostBuffer::Allocate(arena, kGranule));
    const HostBuffer second = Must(HostBuffer::Allocate(arena, kGranule));
  }
  EXPECT_OK(HostBuffer::Allocate(arena, 2 * kGranule));
  EXPECT_EQ(arena.stats().peak_reserved, 2 * kGranule);
}

TEST_P(MemoryTest, HostBufferOutlivesUpload) {
  const Blob blob(pool_, a_, kGranule);
  Gate gate = Hold(a_);
  ASSERT_OK(Copy(blob, FilledOnHost(kGranule, 1), a_));
  std::vector<HostBuffer> others(32);
  for (HostBuffer& other : others) other = FilledOnHost(kGranule, 2);
  gate.Open();
  EXPECT_EQ(ValueOf(Download(blob, a_)), 1);
}

TEST_P(MemoryTest, BothSidesOutliveADownload) {
  for (const auto& [drop_source, drop_target] :
       {std::pair(true, false), std::pair(false, true), std::pair(true, true)}) {
    Blob source = Filled(kGranule, 1, a_);
    Gate gate = Hold(b_);
    HostBuffer target = Download(source, b_);
    const std::byte* const from = source.address();
    const std::byte* const to = target.address();
    if (drop_source) source = Blob();
    if (drop_target) target = HostBuffer();

    const Blob blob = Filled(kGranule, 2, a_);
    const HostBuffer buffer = FilledOnHost(kGranule, 3);
    EXPECT_NE(blob.address(), from);
    EXPECT_NE(buffer.address(), to);
    Finish(a_);
    gate.Open();
    Finish(b_);
    EXPECT_EQ(ValueOf(buffer), 3);
    if (!drop_target) {
      EXPECT_EQ(ValueOf(target), 1);
    }
  }
}

TEST_P(MemoryTest, HostWorkHoldsItsBuffer) {
  HostBuffer buffer = FilledOnHost(kGranule, 1);
  const std::byte* const address = buffer.address();
  const Point work = StartHostWork();
  Must(buffer.WriteOnHost()).CloseAt(work);
  EXPECT_FALSE(sync_->IsComplete(buffer.ready()));
  buffer = HostBuffer();
  EXPECT_NE(FilledOnHost(kGranule, 2).address(), address);
  ASSERT_OK(sync_->Complete(work));
  EXPECT_EQ(arena_.stats().pending, 0_B);
}

TEST_P(MemoryTest, AdoptedVectorIsUploadedWithoutACopy) {
  std::vector<std::byte> values(1000, std::byte{5});
  const std::byte* const address = values.data();
  const HostBuffer buffer = Must(HostBuffer::Adopt(sync_, std::move(values)));
  EXPECT_EQ(buffer.address(), address);
  const Blob blob(pool_, a_, buffer.size());
  ASSERT_OK(Copy(blob, buffer, a_));
  EXPECT_EQ(ValueOf(Download(blob, b_)), 5);
}

}  // namespace
}  // namespace tidegate::test
