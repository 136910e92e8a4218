#include "tidegate/offload/file_uploader.h"

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "gtest/gtest.h"
#include "tidegate/tests/offload/files.h"
#include "tidegate/tests/support/gate.h"
#include "tidegate/tests/support/status_matchers.h"

namespace tidegate::test {
namespace {

class FileUploaderTest : public testing::Test {
 protected:
  std::shared_ptr<const FileInfo> NewFile(std::string_view name, std::string_view contents) {
    return std::make_shared<FileInfo>(Must(File::Open(folder.Write(name, contents)))->info());
  }

  static std::string Contents(const Blob& blob) {
    const ReadView view = Must(blob.ReadOnHost());
    return {reinterpret_cast<const char*>(view.data()), view.size().count()};
  }

  ScratchFolder folder;
  const std::string bytes = RandomBytes(100'001, 1);
  const std::shared_ptr<const FileInfo> file = NewFile("a", bytes);
  std::unique_ptr<Runtime> runtime = Must(Runtime::Open("host"));
  Stream stream = Must(runtime->NewStream("load"));
  std::unique_ptr<FileUploader> uploader =
      Must(FileUploader::Create(*runtime, {.buffer_size = 8_KiB, .buffers = 3}));
};

TEST_F(FileUploaderTest, CopiesUnalignedRangesInTheOrderExpected) {
  const std::vector<std::pair<size_t, size_t>> ranges = {
      {4095, 2}, {4097, 30'000}, {7, 0}, {99'000, 1001}, {0, 100'001}, {8192, 8192}};
  for (const auto& [offset, length] : ranges)
    ASSERT_OK(uploader->Expect({file, offset, Bytes(length)}));
  for (const auto& [offset, length] : ranges) {
    const Blob blob = Must(runtime->NewBlob(Bytes(length), stream));
    ASSERT_OK(uploader->Upload(blob, 0_B, blob.size(), stream));
    EXPECT_TRUE(Contents(blob) == bytes.substr(offset, length)) << offset;
  }
}

TEST_F(FileUploaderTest, ReadsAcrossMoreFilesThanItKeepsOpen) {
  for (size_t i = 0; i < 40; ++i) {
    ASSERT_OK(uploader->Expect({NewFile(std::to_string(i), bytes.substr(i, 1)), 0, 1_B}));
  }
  const Blob blob = Must(runtime->NewBlob(40_B, stream));
  ASSERT_OK(uploader->Upload(blob, 0_B, 40_B, stream));
  EXPECT_EQ(Contents(blob), bytes.substr(0, 40));
}

TEST_F(FileUploaderTest, StagingOutlivesTheUploaderWhileTheStreamIsHeld) {
  const Blob blob = Must(runtime->NewBlob(8_KiB, stream));
  Gate gate(runtime->backend(), stream.handle());
  ASSERT_OK(uploader->Expect({file, 0, file->size}));
  ASSERT_OK(uploader->Upload(blob, 0_B, 8_KiB, stream));
  uploader.reset();
  const HostBuffer other = Must(runtime->NewHostBuffer(24_KiB));
  std::ranges::fill(Must(other.WriteOnHost()).bytes(), std::byte{0});
  gate.Open();
  EXPECT_TRUE(Contents(blob) == bytes.substr(0, 8192));
}

TEST_F(FileUploaderTest, NamesAFileThatChangesWhileInUse) {
  const Blob blob = Must(runtime->NewBlob(file->size, stream));
  ASSERT_OK(uploader->Expect({file, 0, file->size}));
  ASSERT_OK(uploader->Upload(blob, 0_B, 1_B, stream));
  std::filesystem::resize_file(file->path, 50'000);
  EXPECT_ERROR(uploader->Upload(blob, 1_B, 100'000_B, stream), kInvalidArgument,
               file->path + ": the file changed");
  EXPECT_ERROR(uploader->Upload(blob, 0_B, 0_B, stream), kInvalidArgument, "changed");
}

TEST_F(FileUploaderTest, NamesAFileThatWasReplacedBeforeUse) {
  std::filesystem::rename(folder.Write("b", bytes), file->path);
  ASSERT_OK(uploader->Expect({file, 0, 1_B}));
  EXPECT_ERROR(uploader->Upload(Must(runtime->NewBlob(1_B, stream)), 0_B, 1_B, stream),
               kInvalidArgument, "changed");
}

TEST_F(FileUploaderTest, RefusesBytesThatAreNotThere) {
  EXPECT_ERROR(uploader->Expect({file, 100'000, 2_B}), kInvalidArgument, "it ends at 100001");
  EXPECT_ERROR(uploader->Upload(Must(runtime->NewBlob(1_B, stream)), 0_B, 1_B, stream),
               kFailedPrecondition, "Expect()");
}

}  // namespace
}  // namespace tidegate::test
