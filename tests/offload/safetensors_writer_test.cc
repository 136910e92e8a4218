#include "tidegate/offload/safetensors_writer.h"

#include <sys/resource.h>

#include <csignal>
#include <filesystem>
#include <string>
#include <vector>

#include "gtest/gtest.h"
#include "tidegate/offload/checkpoint.h"
#include "tidegate/tests/offload/files.h"
#include "tidegate/tests/support/status_matchers.h"

namespace tidegate::test {
namespace {

namespace fs = std::filesystem;
using safetensors::Append;
using safetensors::Entry;

class WriterTest : public testing::Test {
 protected:
  // Gives each tensor in two pieces, and ignores their errors.
  absl::Status Write(const std::vector<Entry>& entries, const std::vector<std::string>& values,
                     const safetensors::Metadata& metadata = {}) const {
    const auto produce = [&](size_t entry, Append append) {
      const auto bytes = std::as_bytes(std::span(values[entry]));
      append(bytes.first(bytes.size() / 2)).IgnoreError();
      append(bytes.subspan(bytes.size() / 2)).IgnoreError();
      return absl::OkStatus();
    };
    return safetensors::Write(path, entries, produce, metadata);
  }

  void ExpectOnlyTheOldFile() const {
    EXPECT_EQ(folder.Read("m.safetensors"), "old");
    EXPECT_EQ(std::distance(fs::directory_iterator(folder.path()), {}), 1);
  }

  ScratchFolder folder;
  std::string path = folder.Write("m.safetensors", "old");
};

TEST_F(WriterTest, WritesAlignedTensorsAndMetadataThatCanBeReadBack) {
  const std::vector<Entry> entries = {{"odd \"é\"\n", Dtype::kU8, {3}},
                                      {"scalar", Dtype::kF64, {}},
                                      {"empty", Dtype::kF32, {0, 4}},
                                      {"half", Dtype::kBf16, {1, 3}}};
  const std::vector<std::string> values = {"abc", "12345678", "", "uvwxyz"};
  fs::permissions(path, fs::perms::owner_read | fs::perms::owner_write);
  ASSERT_OK(Write(entries, values, {{"format", "p\"t"}}));

  const Checkpoint checkpoint = Must(Checkpoint::Open(path));
  const std::string file = folder.Read("m.safetensors");
  ASSERT_EQ(checkpoint.tensors().size(), entries.size());
  for (size_t i = 0; i < entries.size(); ++i) {
    const TensorInfo* const info = checkpoint.Find(entries[i].name);
    ASSERT_NE(info, nullptr);
    EXPECT_EQ(info->dtype, entries[i].dtype);
    EXPECT_EQ(info->shape, entries[i].shape);
    EXPECT_EQ(file.substr(info->data.offset, info->data.length.count()), values[i]);
    EXPECT_EQ(info->data.offset % (BitWidth(info->dtype) / 8), 0);
  }
  EXPECT_NE(file.find(R"("__metadata__":{"format":"p\"t"})"), std::string::npos);
  EXPECT_EQ(fs::status(path).permissions(), fs::perms::owner_read | fs::perms::owner_write);
}

TEST_F(WriterTest, BadInputLeavesTheOldFile) {
  const Entry one{"a", Dtype::kU8, {1}};
  EXPECT_ERROR(Write({one, one}, {"x", "y"}), kInvalidArgument, R"("a")");
  EXPECT_ERROR(Write({{"__metadata__", Dtype::kU8, {1}}}, {"x"}), kInvalidArgument, path);
  EXPECT_ERROR(Write({{"\xff", Dtype::kU8, {1}}}, {"x"}), kInvalidArgument, "not UTF-8");
  EXPECT_ERROR(Write({{"a", Dtype::kF32, {INT64_MAX, 2}}}, {""}), kInvalidArgument,
               R"(tensor "a")");
  EXPECT_ERROR(Write({one}, {""}), kInvalidArgument, "but 0 were given");
  EXPECT_ERROR(Write({one}, {"xy"}), kInvalidArgument, "but 2 were given");
  const auto fail = [](size_t, Append) { return absl::AbortedError("device lost"); };
  EXPECT_ERROR(safetensors::Write(path, {&one, 1}, fail), kAborted, "device lost");
  EXPECT_ERROR(safetensors::Write(folder.path(), {}, fail), kInvalidArgument, "not a regular file");
  EXPECT_ERROR(safetensors::Write(folder.PathOf("no/m"), {}, fail), kUnavailable,
               "no/m: cannot write");
  ExpectOnlyTheOldFile();
}

// A limit on file size fails write() as a full disk does, part of the way through.
TEST_F(WriterTest, AFullDiskLeavesTheOldFileAndNamesIt) {
  rlimit limit{};
  ASSERT_EQ(getrlimit(RLIMIT_FSIZE, &limit), 0);
  const rlimit small{10'000, limit.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  ASSERT_EQ(setrlimit(RLIMIT_FSIZE, &small), 0);
  const absl::Status status = Write({{"a", Dtype::kU8, {30'000}}}, {RandomBytes(30'000, 1)});
  setrlimit(RLIMIT_FSIZE, &limit);
  std::signal(SIGXFSZ, handler);
  EXPECT_ERROR(status, kUnavailable, path + R"(: tensor "a": cannot write)");
  ExpectOnlyTheOldFile();
}

}  // namespace
}  // namespace tidegate::test
