// GGUF files that the gguf package would not write. tests/python/test_gguf.py has those it does.

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "gtest/gtest.h"
#include "tidegate/offload/checkpoint.h"
#include "tidegate/tests/offload/files.h"
#include "tidegate/tests/offload/gguf_bytes.h"
#include "tidegate/tests/support/status_matchers.h"

namespace tidegate::test::gguf_bytes {
namespace {

using Cases = std::vector<std::pair<std::string, std::string>>;

std::string Alignment(uint64_t value) {
  return Entry("general.alignment", kUint32, Number(value, 4));
}

std::string TwoTensors() {
  return GgufFile({Tensor("w", {32, 2}, kQ4Type, 0), Tensor("b", {8}, kF32Type, 64)},
                  {Entry("words", kArray, Array(kString, 2, Text("a") + Text("b")))}, 96);
}

class GgufTest : public testing::Test {
 protected:
  absl::StatusOr<Checkpoint> Open(std::string_view bytes) {
    return Checkpoint::Open(folder.Write("model.gguf", bytes));
  }

  void ExpectRefused(std::string_view bytes, std::string_view cause) {
    const absl::StatusOr<Checkpoint> result = Open(bytes);
    EXPECT_ERROR(result, kInvalidArgument, cause);
    EXPECT_ERROR(result, kInvalidArgument, folder.PathOf("model.gguf: "));
  }

  // Writes the part of this number, from 1, of two.
  std::string WritePart(int number, const std::string& tensor,
                        const std::vector<std::string>& entries, size_t alignment = 32) {
    return folder.Write(
        absl::StrCat("m-0000", number, "-of-00002.gguf"),
        GgufFile({Tensor(tensor, {2}, kF32Type, 0)}, entries, alignment, alignment));
  }

  ScratchFolder folder;
};

TEST_F(GgufTest, GivesShapesInElementsWithTheOutermostFirst) {
  const std::string bytes = TwoTensors();
  const Checkpoint checkpoint = Must(Open(bytes));
  const TensorInfo& w = *checkpoint.Find("w");
  EXPECT_EQ(w.shape, (std::vector<int64_t>{2, 32}));
  EXPECT_EQ(w.type_name(), "Q4_0");
  EXPECT_EQ(w.data.offset, bytes.size() - 96);
  EXPECT_EQ(w.data.length, 36_B);
  EXPECT_EQ(checkpoint.Find("b")->dtype, Dtype::kF32);
  EXPECT_EQ(checkpoint.Find("b")->block_type, "");
}

TEST_F(GgufTest, AcceptsVersionTwoAnyNameAnyOrderAndNoLastPadding) {
  EXPECT_OK(Open(TwoTensors().replace(4, 1, "\2")));
  EXPECT_OK(Checkpoint::Open(folder.Write("sha256-00", TwoTensors())));
  EXPECT_OK(Open(GgufFile({Tensor("b", {}, kF32Type, 32), Tensor("a", {1}, kF32Type, 0)}, {}, 36)));
  EXPECT_OK(Open(GgufFile({Tensor("merged", {8}, kF32Type, 0)}, Split(0, 0, 1), 32)));
}

TEST_F(GgufTest, RefusesEveryTruncation) {
  const std::string bytes = TwoTensors();
  for (size_t size = 1; size < bytes.size(); ++size)
    ExpectRefused(bytes.substr(0, size), "truncated");
}

TEST_F(GgufTest, NamesOtherFormatsAndVersions) {
  for (const auto& [bytes, cause] :
       Cases{{"", "empty"},
             {"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer, not a GGUF"},
             {"Entry not found", "starts with \"Entry not found\""},
             {TwoTensors().replace(4, 4, Number(3 << 24, 4)), "big-endian"},
             {TwoTensors().replace(4, 4, Number(1, 4)), "version 1 is not supported"},
             {TwoTensors().replace(4, 4, Number(4, 4)), "version 4 is not supported"}}) {
    ExpectRefused(bytes, cause);
  }
}

TEST_F(GgufTest, RefusesDamagedMetadata) {
  for (const auto& [entry, cause] :
       Cases{{Entry("k", 13, ""), "\"k\": unknown value type 13"},
             {Entry("k", kArray, Array(77, 0, "")), "unknown value type 77"},
             {Alignment(0), "not a power of two"},
             {Alignment(48), "not a power of two"},
             {Entry("general.alignment", kString, Text("32")), "not an integer"},
             {Entry("split.count", kInt32, Number(~0U, 4)), "negative"}}) {
    ExpectRefused(GgufFile({}, {entry}, 0), cause);
  }
  ExpectRefused(GgufFile({}, {Alignment(32), Alignment(64)}, 0), "given twice");
}

TEST_F(GgufTest, RefusesADamagedTensor) {
  for (const auto& [tensor, cause] :
       Cases{{Tensor("t", {8}, 99, 64), "\"t\": unknown type 99"},
             {Tensor("t", {32}, 31, 64), "ggml has dropped"},
             {Tensor("t", {16, 2}, kQ4Type, 64), "no whole number of Q4_0 blocks"},
             {Tensor("t", {}, kQ4Type, 64), "no whole number of Q4_0 blocks"},
             {Tensor("t", {1UL << 32U, 1UL << 32U}, kQ4Type, 64), "shape overflows"},
             {Tensor("t", {~0UL, 0}, kF32Type, 64), "shape overflows"},
             {Tensor("t", {8}, kF32Type, ~0UL - 31), "offset overflows"},
             {Tensor("t", {8}, kF32Type, 32), "overlaps tensor \"w\""},
             {Tensor("t", {8}, kF32Type, 40), "no multiple of the file's alignment, 32"},
             {Tensor("t", {8}, kF32Type, 96), "a gap"},
             {Tensor("t", {8}, kF32Type, 64), "has 32 more bytes"},
             {Tensor("w", {8}, kF32Type, 64), "listed twice"},
             {Tensor("\xff", {8}, kF32Type, 64), "not UTF-8"},
             {Tensor({'t', '\0'}, {8}, kF32Type, 64), "not UTF-8"}}) {
    ExpectRefused(GgufFile({Tensor("w", {32, 2}, kQ4Type, 0), tensor}, {}, 128), cause);
  }
}

TEST_F(GgufTest, RefusesWhatIsPastItsLimits) {
  ExpectRefused(TwoTensors().replace(8, 8, Number(1'000'001)), "above the limit of 1000000");
  ExpectRefused(TwoTensors().replace(16, 8, Number(~0UL)), "above the limit");
  for (const std::string& entry : {Entry("k", kString, Number(100'000'000)),
                                   Entry("k", kArray, Array(kUint32, 1UL << 62U, "")),
                                   Entry("k", kArray, Array(kString, 1UL << 61U, ""))}) {
    ExpectRefused(GgufFile({}, {entry}, 0), "above the limit of 100000000 bytes");
  }
  const auto with_tensor = [](size_t name, size_t rank) {
    return GgufFile({Tensor(std::string(name, 'n'), std::vector<uint64_t>(rank, 1), kF32Type, 0)},
                    {}, 32);
  };
  EXPECT_OK(Open(with_tensor(4096, 32)));
  ExpectRefused(with_tensor(4097, 1), "longer than the limit of 4096");
  ExpectRefused(with_tensor(1, 33), "33 dimensions");
  std::string nested = Array(kUint32, 0, "");
  for (int depth = 1; depth < 64; ++depth) nested = Array(kArray, 1, nested);
  EXPECT_OK(Open(GgufFile({}, {Entry("k", kArray, nested)}, 0)));
  ExpectRefused(GgufFile({}, {Entry("k", kArray, Array(kArray, 1, nested))}, 0), "nested deeper");
}

TEST_F(GgufTest, ALaterPartMayHaveTheDefaultAlignmentOrTheFirstParts) {
  for (const size_t first : {8, 256}) {
    std::vector<std::string> entries = Split(0, 2, 2);
    entries.push_back(Alignment(first));
    WritePart(1, "a", entries, first);
    for (const size_t second : {size_t{32}, first}) {
      const Checkpoint checkpoint =
          Must(Checkpoint::Open(WritePart(2, "b", Split(1, 2, 2), second)));
      const FileRange& b = checkpoint.Find("b")->data;
      EXPECT_EQ(b.offset, b.file->size.count() - second);
    }
  }
}

TEST_F(GgufTest, RefusesPartsThatDoNotBelongTogether) {
  const std::string first = WritePart(1, "a", Split(0, 2, 2));
  EXPECT_ERROR(Checkpoint::Open(first), kNotFound, "part 2 of 2 is missing");
  const auto open_with = [&](const std::string& tensor, const std::vector<std::string>& entries) {
    return Checkpoint::Open(WritePart(2, tensor, entries));
  };
  EXPECT_ERROR(open_with("a", Split(1, 2, 2)), kInvalidArgument, "\"a\" is in two parts");
  EXPECT_ERROR(open_with("b", Split(0, 2, 2)), kInvalidArgument, "metadata says part 1 of 2");
  EXPECT_ERROR(open_with("b", Split(1, 3, 2)), kInvalidArgument, "metadata says part 2 of 3");
  EXPECT_ERROR(open_with("b", {}), kInvalidArgument, "metadata says part 1 of 1");
  EXPECT_ERROR(open_with("b", Split(1, 2, 3)), kInvalidArgument, "a model of 3 tensors");
  WritePart(1, "a", Split(0, 2, 3));
  EXPECT_ERROR(Checkpoint::Open(first), kInvalidArgument, "hold 2 tensors, but");
  ExpectRefused(GgufFile({}, Split(1, 2, 2), 0), "this is part 2 of 2, but its name");
}

TEST_F(GgufTest, AFolderGivesItsOnlyModelAndPrefersSafetensors) {
  WritePart(2, "b", Split(1, 2, 2));
  EXPECT_ERROR(Checkpoint::Open(folder.path()), kNotFound, "part 1 of 2 is missing");
  WritePart(1, "a", Split(0, 2, 2));
  EXPECT_EQ(Must(Checkpoint::Open(folder.path())).size(), 16_B);
  folder.Write("mmproj.gguf", TwoTensors());
  EXPECT_ERROR(Checkpoint::Open(folder.path()), kInvalidArgument, "2 checkpoints");
  folder.Write("x.safetensors", Safetensors({{"a", "1"}}));
  EXPECT_EQ(Must(Checkpoint::Open(folder.path())).size(), 1_B);
}

}  // namespace
}  // namespace tidegate::test::gguf_bytes
