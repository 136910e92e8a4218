#include "tidegate/io/io_queue.h"

#include <linux/magic.h>
#include <sys/resource.h>
#include <sys/vfs.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <filesystem>
#include <future>
#include <iostream>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "gtest/gtest.h"
#include "tidegate/io/spill_file.h"
#include "tidegate/offload/file_range.h"
#include "tidegate/tests/offload/files.h"
#include "tidegate/tests/offload/scoped_variable.h"
#include "tidegate/tests/support/status_matchers.h"

namespace tidegate::test {
namespace {

using internal::File;
using internal::IoQueue;
using internal::SpillFile;

constexpr size_t kPage = File::kDirectAlignment.count();

struct alignas(kPage) Pages {
  std::span<std::byte> at(size_t offset, size_t size) {
    return std::as_writable_bytes(std::span(text)).subspan(offset, size);
  }
  std::string_view view(size_t offset, size_t size) const { return {&text[offset], size}; }

  std::array<char, 32 * kPage> text{};
};

// The parameter is the value of TIDEGATE_IO_URING.
class IoQueueTest : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    if (GetParam() == "0") {
      ASSERT_FALSE(queue->uses_ring());
    } else if (!queue->uses_ring()) {
      GTEST_SKIP() << "this system forbids io_uring";
    }
  }

  absl::Status Do(const std::shared_ptr<File>& target, uint64_t offset, std::span<std::byte> buffer,
                  bool write = false) {
    std::promise<absl::Status> promise;
    std::future<absl::Status> result = promise.get_future();
    queue->Submit({target, offset, buffer, write,
                   [promise = std::move(promise)](const absl::Status& status) mutable {
                     promise.set_value(status);
                   }});
    return result.get();
  }

  const ScopedVariable engine{"TIDEGATE_IO_URING", GetParam()};
  ScratchFolder folder;
  const std::string bytes = RandomBytes(100'001, 1);
  const std::shared_ptr<File> file = Must(File::Open(folder.Write("a", bytes)));
  const std::shared_ptr<SpillFile> spill = Must(SpillFile::Create(folder.path(), nullptr));
  const std::unique_ptr<Pages> pages = std::make_unique<Pages>();
  std::unique_ptr<IoQueue> queue = Must(IoQueue::Create(3));
};

TEST_P(IoQueueTest, ReadsAlignedOrNotAndPastTheEnd) {
  const std::vector<std::pair<size_t, size_t>> ranges = {
      {4095, 2}, {4097, 30'000}, {7, 0}, {99'000, 5000}, {0, 32 * kPage}, {kPage, 2 * kPage}};
  for (const auto& [offset, size] : ranges) {
    pages->text.fill(0);
    ASSERT_OK(Do(file, offset, pages->at(0, size)));
    const std::string expected = bytes.substr(offset, size);
    EXPECT_TRUE(pages->view(0, expected.size()) == expected) << offset;
  }
  EXPECT_OK(Do(file, 100 * kPage, pages->at(0, kPage)));
}

TEST_P(IoQueueTest, SpillFileKeepsWritesThatRanWhileItGrew) {
  std::ranges::copy(bytes, pages->text.begin());
  for (size_t page = 0; page < 24; ++page) {
    const uint64_t offset = page * kPage;
    ASSERT_OK(spill->Allocate(offset, Bytes(kPage)));
    queue->Submit({spill, offset, pages->at(offset, kPage), true,
                   [](const absl::Status& status) { EXPECT_OK(status); }});
  }
  queue = Must(IoQueue::Create(1));
  ASSERT_OK(Do(spill, 5, pages->at(100, 3), true));
  const std::string expected = bytes.substr(0, 24 * kPage).replace(5, 3, bytes, 100, 3);
  pages->text.fill(0);
  ASSERT_OK(Do(spill, 0, pages->at(0, 32 * kPage)));
  EXPECT_TRUE(pages->view(0, expected.size()) == expected);
}

TEST_P(IoQueueTest, WritesOnlyToRoomThatWasTaken) {
  ASSERT_OK(spill->Allocate(0, Bytes(kPage)));
  EXPECT_ERROR(Do(spill, 1, pages->at(0, kPage), true), kFailedPrecondition, folder.path());
  EXPECT_ERROR(Do(file, 0, pages->at(0, kPage), true), kFailedPrecondition, file->info().path);
  EXPECT_TRUE(folder.Read("a") == bytes);
}

TEST_P(IoQueueTest, FileSizeLimitIsAnErrorAndLosesNothing) {
  ASSERT_OK(spill->Allocate(0, Bytes(4 * kPage)));
  std::ranges::copy(bytes, pages->text.begin());
  ASSERT_OK(Do(spill, 0, pages->at(0, 4 * kPage), true));
  rlimit before{};
  ASSERT_EQ(getrlimit(RLIMIT_FSIZE, &before), 0);
  const rlimit low{kPage, before.rlim_max};
  ASSERT_EQ(setrlimit(RLIMIT_FSIZE, &low), 0);
  const absl::Status grown = spill->Allocate(4 * kPage, Bytes(kPage));
  const absl::Status written = Do(spill, 2 * kPage, pages->at(0, kPage), true);
  ASSERT_EQ(setrlimit(RLIMIT_FSIZE, &before), 0);

  EXPECT_ERROR(grown, kUnavailable, folder.path() + "/(spill file): cannot add 4 KiB");
  EXPECT_ERROR(written, kUnavailable, "(spill file): cannot write");
  EXPECT_ERROR(spill->Allocate(4 * kPage, Bytes::Unlimited()), kUnavailable, "cannot add");
  EXPECT_FALSE(spill->IsWritable(4 * kPage, 1_B));
  EXPECT_OK(spill->Allocate(4 * kPage, 1_B));
  EXPECT_TRUE(Must(spill->ReadText(0, Bytes(4 * kPage))) == bytes.substr(0, 4 * kPage));
}

TEST_P(IoQueueTest, NamesAFileThatChangesWhileInUse) {
  std::filesystem::resize_file(file->info().path, 50'000);
  for (const size_t offset : {size_t{0}, 12 * kPage, 20 * kPage}) {
    EXPECT_ERROR(Do(file, offset, pages->at(0, kPage)), kInvalidArgument,
                 file->info().path + ": the file changed");
  }
}

TEST_P(IoQueueTest, SubmittingDoesNotWaitForACallbackThatBlocks) {
  std::promise<void> go;
  std::promise<absl::Status> second;
  queue->Submit({file, 0, pages->at(0, kPage), false,
                 [gone = go.get_future()](const absl::Status&) { gone.wait(); }});
  queue->Submit({file, kPage, pages->at(kPage, kPage), false,
                 [&second](const absl::Status& status) { second.set_value(status); }});
  go.set_value();
  EXPECT_OK(second.get_future().get());
  queue.reset();
}

TEST_P(IoQueueTest, DestructorRunsAndDestroysEveryCallbackOnce) {
  const auto calls = std::make_shared<std::atomic<size_t>>(0);
  for (size_t i = 0; i < 500; ++i) {
    queue->Submit({file, i, pages->at(i, 1), false,
                   [calls, caller = std::this_thread::get_id()](const absl::Status& status) {
                     EXPECT_OK(status);
                     EXPECT_NE(std::this_thread::get_id(), caller);
                     ++*calls;
                   }});
  }
  queue.reset();
  EXPECT_EQ(*calls, 500);
  EXPECT_EQ(calls.use_count(), 1);
  EXPECT_TRUE(pages->view(0, 500) == bytes.substr(0, 500));
}

INSTANTIATE_TEST_SUITE_P(Engines, IoQueueTest, testing::Values("1", "0"),
                         [](const auto& test) { return test.param == "1" ? "ring" : "threads"; });

TEST(FileTest, RangeLiesInsideOneVersionOfItsFile) {
  const ScratchFolder folder;
  const std::string path = folder.Write("a", "12345");
  const FileRange range = Must(FileRange::Open(path, 2, 3_B));
  EXPECT_ERROR(FileRange::Open(path, 2, 4_B), kInvalidArgument, "it ends at 5");
  EXPECT_ERROR(FileRange::Open(path, ~uint64_t{0}, 2_B), kInvalidArgument, "it ends at 5");
  EXPECT_ERROR(FileRange::Open(folder.PathOf("b"), 0, 0_B), kNotFound, folder.PathOf("b"));
  EXPECT_ERROR(FileRange().Check(), kInvalidArgument, "no file");
  EXPECT_OK(File::Reopen(*range.file));
  folder.Write("a", "123456");
  EXPECT_ERROR(File::Reopen(*range.file), kInvalidArgument, "changed while in use");
  EXPECT_ERROR(File::CheckVersion(*range.file), kInvalidArgument, "changed while in use");
}

TEST(FileTest, RangeOutlastsItsFilesName) {
  const ScratchFolder folder;
  const std::string path = folder.Write("a", "12345");
  const FileRange range = Must(FileRange::Open(path, 2, 3_B));
  const bool direct = Must(File::Open(path))->bypasses_cache();
  EXPECT_EQ(Must(FileRange::Open(path, 0, 1_B)).file, range.file);
  std::filesystem::create_hard_link(path, folder.PathOf("link"));
  std::filesystem::rename(folder.Write("b", "other"), path);
  EXPECT_EQ(Must(Must(File::Reopen(*range.file))->ReadText(0, 5_B)), "12345");
  EXPECT_EQ(Must(File::Reopen(*range.file))->bypasses_cache(), direct);
  EXPECT_NE(Must(FileRange::Open(path, 0, 1_B)).file, range.file);

  folder.Write("link", "changed under its other name");
  EXPECT_ERROR(File::Reopen(*range.file), kInvalidArgument, "changed while in use");
}

TEST(FileDeathTest, FilesPastTheHardLimitOfDescriptorsGoByTheirPath) {
  const ScratchFolder folder;
  const auto run = [&] {
    const rlimit limit = {64, 64};
    setrlimit(RLIMIT_NOFILE, &limit);
    std::vector<FileRange> ranges(100);
    for (size_t i = 0; i < ranges.size(); ++i)
      ranges[i] = Must(FileRange::Open(folder.Write(std::to_string(i), "12345"), 0, 5_B));
    for (const FileRange& range : ranges) Must(File::Reopen(*range.file));
    std::filesystem::rename(folder.Write("new", "other"), ranges.back().file->path);
    std::cerr << File::Reopen(*ranges.back().file).status();
    _exit(0);
  };
  EXPECT_EXIT(run(), testing::ExitedWithCode(0), "replaced or deleted.*ulimit");
}

TEST(FileTest, SpillFileHasNoNameAndGoesWhereItIsTold) {
  const ScratchFolder folder;
  const ScopedVariable variable("TIDEGATE_SPILL_DIR", folder.path());
  const std::shared_ptr<SpillFile> spill = Must(SpillFile::Create("", nullptr));
  EXPECT_TRUE(spill->info().path.starts_with(folder.path()));
  EXPECT_TRUE(std::filesystem::is_empty(folder.path()));
  EXPECT_ERROR(SpillFile::Create(folder.PathOf("absent"), nullptr), kInvalidArgument,
               folder.PathOf("absent") + ": cannot create a spill file");
}

TEST(FileTest, SpillFileSpaceIsZerosEachTimeItIsAllocated) {
  const ScratchFolder folder;
  const std::shared_ptr<SpillFile> spill = Must(SpillFile::Create(folder.path(), nullptr));
  const std::string ones(2 * kPage, '1');
  ASSERT_OK(spill->Allocate(8 * kPage, Bytes(2 * kPage)));
  ASSERT_OK(spill->Write(8 * kPage, std::as_bytes(std::span(ones))));
  ASSERT_OK(spill->Allocate(9 * kPage, Bytes(2 * kPage)));
  EXPECT_TRUE(Must(spill->ReadText(8 * kPage, 1_MiB)) ==
              ones.substr(kPage) + std::string(2 * kPage, '\0'));
}

TEST(FileTest, SpillFileAvoidsMemoryAndWarnsIfSentThere) {
  const auto in_memory = [](const char* path) {
    struct statfs system{};
    return statfs(path, &system) == 0 && system.f_type == TMPFS_MAGIC;
  };
  std::string warnings;
  const WarningSink warn = [&](std::string_view message) { warnings += message; };
  if (!in_memory("/dev/shm") || !SpillFile::Create("/dev/shm", warn).ok())
    GTEST_SKIP() << "/dev/shm is not a tmpfs that may be written";
  EXPECT_TRUE(warnings.starts_with("/dev/shm is in memory")) << warnings;

  if (in_memory("/tmp") || !SpillFile::Create("/tmp", nullptr).ok()) return;
  const ScopedVariable unset("TIDEGATE_SPILL_DIR", "");
  const ScopedVariable variable("TMPDIR", "/dev/shm");
  warnings.clear();
  EXPECT_FALSE(Must(SpillFile::Create("", warn))->info().path.starts_with("/dev/shm"));
  EXPECT_EQ(warnings, "");
}

}  // namespace
}  // namespace tidegate::test
