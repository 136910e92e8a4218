#include "tidegate/offload/checkpoint.h"

#include <sys/stat.h>

#include <filesystem>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "gtest/gtest.h"
#include "tidegate/offload/internal/checkpoint/tensor_list.h"
#include "tidegate/offload/layers.h"
#include "tidegate/tests/offload/files.h"
#include "tidegate/tests/support/status_matchers.h"

namespace tidegate::test {
namespace {

using std::string_literals::operator""s;
using Cases = std::vector<std::pair<std::string, std::string>>;

constexpr std::string_view kIndex = "model.safetensors.index.json";

class CheckpointTest : public testing::Test {
 protected:
  absl::StatusOr<Checkpoint> Open(std::string_view bytes) {
    return Checkpoint::Open(folder.Write("model.safetensors", bytes));
  }

  void ExpectRefused(std::string_view bytes, std::string_view cause) {
    const absl::StatusOr<Checkpoint> result = Open(bytes);
    EXPECT_ERROR(result, kInvalidArgument, cause);
    EXPECT_ERROR(result, kInvalidArgument, folder.PathOf("model.safetensors: "));
  }

  absl::StatusOr<Checkpoint> OpenShards(std::string_view weight_map) {
    folder.Write("1.safetensors", Safetensors({{"a", "A"}, {"b", "BB"}}));
    folder.Write("2.safetensors", Safetensors({{"c", "CCC"}}));
    folder.Write(kIndex,
                 absl::StrCat(R"({"metadata":{"total_size":6},"weight_map":{)", weight_map, "}}"));
    return Checkpoint::Open(folder.path());
  }

  ScratchFolder folder;
};

TEST_F(CheckpointTest, SaysWhereEachTensorIs) {
  const std::string bytes = Safetensors({{"z", "odd"}, {"a", "12345678", "BF16", "[2,2]"}});
  const Checkpoint checkpoint = Must(Open(bytes));
  EXPECT_EQ(checkpoint.size(), 11_B);
  EXPECT_EQ(checkpoint.Find("b"), nullptr);
  const TensorInfo& a = checkpoint.tensors()[0];
  EXPECT_EQ(checkpoint.Find("a"), &a);
  EXPECT_EQ(a.dtype, Dtype::kBf16);
  EXPECT_EQ(a.shape, (std::vector<int64_t>{2, 2}));
  EXPECT_EQ(a.data.file->path, folder.PathOf("model.safetensors"));
  EXPECT_EQ(bytes.substr(a.data.offset, a.data.length.count()), "12345678");
}

TEST_F(CheckpointTest, KnowsTheWidthOfEveryDtype) {
  const std::vector<std::pair<size_t, std::vector<std::string>>> widths = {
      {4, {"F4"}},
      {6, {"F6_E2M3", "F6_E3M2"}},
      {8, {"BOOL", "U8", "I8", "F8_E5M2", "F8_E4M3", "F8_E8M0", "F8_E4M3FNUZ", "F8_E5M2FNUZ"}},
      {16, {"I16", "U16", "F16", "BF16"}},
      {32, {"I32", "U32", "F32"}},
      {64, {"C64", "F64", "I64", "U64"}}};
  for (const auto& [bits, names] : widths) {
    for (const std::string& name : names) {
      const Checkpoint checkpoint =
          Must(Open(Safetensors({{"t", std::string(bits, 'x'), name, "[8]"}})));
      EXPECT_EQ(DtypeName(checkpoint.tensors()[0].dtype), name);
    }
  }
}

TEST_F(CheckpointTest, AcceptsMetadataPaddingAndUnknownFields) {
  EXPECT_OK(Open(WithHeader(
      R"({"__metadata__":{"shape":"x"},"t":{"new":[{}],"dtype":"U8","shape":[],"data_offsets":[0,1]}}  )",
      "x")));
  EXPECT_OK(Open(WithHeader(R"({"__metadata__":null})")));
}

TEST_F(CheckpointTest, AcceptsAHeaderWhoseLengthLooksLikeAPickle) {
  EXPECT_OK(Open(WithHeader("{}" + std::string(0x0280 - 2, ' '))));
}

TEST_F(CheckpointTest, RefusesEveryTruncation) {
  const std::string bytes = Safetensors({{"a", "1234"}, {"b", "5678"}});
  for (size_t size = 1; size < bytes.size(); ++size)
    ExpectRefused(bytes.substr(0, size), "truncated");
}

TEST_F(CheckpointTest, NamesForeignFiles) {
  for (const auto& [bytes, cause] :
       Cases{{"", "empty"},
             {"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n",
              "Git LFS pointer"},
             {"\x80\x02\x8a\x0al\xfc\x9c pickled", "pickle"},
             {"PK\x03\x04\0\0\x08\x08\0\0 archive/data.pkl"s, "pickle"},
             {"tjgg\x03\0\0\0\0\x7d\0\0"s, "GGJT file"},
             {"\n<!DOCTYPE html><title>404</title>", "HTML"},
             {"Entry not found", "starts with \"Entry not found\""},
             {std::string(100, '\0'), "no JSON header"}}) {
    ExpectRefused(bytes, cause);
  }
}

TEST_F(CheckpointTest, RefusesADamagedEntry) {
  for (const auto& [entry, cause] :
       Cases{{R"("shape":[4],"data_offsets":[0,4])", "no dtype"},
             {R"("dtype":"U8","data_offsets":[0,4])", "no shape"},
             {R"("dtype":"U8","shape":[4],"data_offsets":[4])", "no pair"},
             {R"("dtype":"F128")", "unknown dtype \"F128\""},
             {R"("dtype":["U8"])", "not a string"},
             {R"("dtype":"U8","dtype":"I8")", "dtype is given twice"},
             {R"("shape":[],"shape":[4])", "shape is given twice"},
             {R"("shape":[-4])", "whole numbers"},
             {R"("shape":[4.0])", "whole numbers"},
             {R"("shape":[[4]])", "whole numbers"},
             {R"("data_offsets":[0,18446744073709551615])", "whole numbers"},
             {R"("dtype":"U8","shape":[4],"data_offsets":[4,0])", "backwards"},
             {R"("dtype":"F32","shape":[4],"data_offsets":[0,4])", "take 16 bytes"},
             {R"("dtype":"F4","shape":[7],"data_offsets":[0,4])", "whole number of bytes"},
             {R"("dtype":"U8","shape":[4294967296,4294967296],"data_offsets":[0,0])", "overflows"},
             {R"("dtype":"U8","shape":[2],"data_offsets":[2,4])", "gap"}}) {
    const std::string bytes = WithHeader(R"({"t":{)" + entry + "}}", "1234");
    ExpectRefused(bytes, cause);
    ExpectRefused(bytes, "tensor \"t\"");
  }
}

TEST_F(CheckpointTest, RefusesADamagedLayout) {
  ExpectRefused(Safetensors({{"t", "1"}, {"t", "2"}}), "\"t\": it is listed twice");
  ExpectRefused(WithHeader(R"({"a":{"dtype":"U8","shape":[2],"data_offsets":[0,2]},
                               "b":{"dtype":"U8","shape":[2],"data_offsets":[1,3]}})",
                           "123"),
                "overlaps tensor \"a\"");
}

TEST_F(CheckpointTest, SaysHowManyBytesFollowAWholeFile) {
  const std::string whole = Safetensors({{"t", "1"}});
  const std::string longer = whole + std::string(40, 'x');
  ExpectRefused(longer, "the file is complete, but has 40 more bytes after its last tensor");
  ExpectRefused(longer, absl::StrCat("truncate -s ", whole.size(), " "));
  EXPECT_FALSE(absl::StrContainsIgnoreCase(Open(longer).status().message(), "again"));
}

TEST_F(CheckpointTest, GivesThePlaceOfBadJson) {
  ExpectRefused(WithHeader(R"({"t" 1})"), "line 1, byte 5");
  ExpectRefused(WithHeader("{}\0hidden"s), "byte 2: a zero byte");
  ExpectRefused(WithHeader("{\"\xff\":{}}"), "UTF-8");
  ExpectRefused(WithHeader(R"({"__metadata__":1e999})"), "overflow");
}

TEST_F(CheckpointTest, RefusesWhatIsPastItsLimits) {
  ExpectRefused("\xff\xff\xff\xff\xff\xff\xff\xff{}", "above the limit");
  ExpectRefused(WithHeader(R"({"__metadata__":)" + std::string(1'000'000, '[')), "nested deeper");
  ExpectRefused(WithHeader("{" + std::string(8'000'001, '\n') + "!"), "line breaks");
  ExpectRefused(Safetensors({{std::string(5000, 'n'), "1"}}), "name is longer");
  std::string shape = "[1";
  for (size_t rank = 1; rank < internal::kMaxRank; ++rank) shape += ",1";
  EXPECT_OK(Open(Safetensors({{"t", "1", "U8", shape + "]"}})));
  ExpectRefused(Safetensors({{"t", "1", "U8", shape + ",1]"}}), "more than 32");
}

TEST_F(CheckpointTest, RefusesAPipeWithoutWaitingForAWriter) {
  const std::string path = folder.PathOf("model.safetensors");
  ASSERT_EQ(mkfifo(path.c_str(), 0600), 0);
  EXPECT_ERROR(Checkpoint::Open(path), kInvalidArgument, "a pipe");
}

TEST_F(CheckpointTest, JoinsShards) {
  const Checkpoint checkpoint =
      Must(OpenShards(R"("a":"1.safetensors","b":"./1.safetensors","c":"2.safetensors")"));
  EXPECT_EQ(checkpoint.size(), 6_B);
  EXPECT_EQ(checkpoint.Find("c")->data.file->path, folder.PathOf("2.safetensors"));
}

TEST_F(CheckpointTest, NamesAMissingShard) {
  EXPECT_ERROR(OpenShards(R"("a":"3.safetensors")"), kNotFound, "3.safetensors: No such file");
}

TEST_F(CheckpointTest, TakesARepeatedTensorFromWhereTheIndexPutsIt) {
  folder.Write("3.safetensors", Safetensors({{"c", "other"}, {"d", "D"}, {"e", "E"}}));
  for (const auto& [map, shard] :
       Cases{{R"("c":"2.safetensors","d":"3.safetensors")", "2.safetensors"},
             {R"("a":"1.safetensors","c":"3.safetensors")", "3.safetensors"}}) {
    const Checkpoint checkpoint = Must(OpenShards(map));
    EXPECT_EQ(checkpoint.tensors().size(), 2);
    EXPECT_EQ(checkpoint.Find("c")->data.file->path, folder.PathOf(shard));
  }
}

TEST_F(CheckpointTest, LeavesOutWhatTheIndexOmits) {
  const Checkpoint checkpoint = Must(OpenShards(R"("b":"1.safetensors")"));
  EXPECT_EQ(checkpoint.size(), 2_B);
  EXPECT_EQ(checkpoint.Find("a"), nullptr);
}

TEST_F(CheckpointTest, RefusesAnIndexThatDisagreesWithItsShards) {
  for (const auto& [map, cause] :
       Cases{{R"("c":"2.safetensors","d":"2.safetensors")", "\"d\" is not in"},
             {R"("a":"2.safetensors","b":"1.safetensors","c":"2.safetensors")", "\"a\" is not in"},
             {R"("c":"2.safetensors","c":"1.safetensors")", "listed twice"},
             {R"("c":"../2.safetensors")", "inside the index's folder"},
             {R"("c":"/2.safetensors")", "inside the index's folder"},
             {R"("c":2)", "not a file name"},
             {"", "no tensors"}}) {
    EXPECT_ERROR(OpenShards(map), kInvalidArgument, cause);
  }
  EXPECT_ERROR(Checkpoint::Open(folder.Write("config.json", "{}")), kInvalidArgument,
               "no weight_map");
}

TEST_F(CheckpointTest, ReadsAWindowsIndexThroughTheLinksOfAHuggingFaceCache) {
  folder.Write("blobs/01",
               "\xef\xbb\xbf{\r\n\"weight_map\": {\r\n\"a\": \"1.safetensors\"\r\n}\r\n}\r\n");
  folder.Write("blobs/02", Safetensors({{"a", "A"}}));
  const std::filesystem::path snapshot = folder.PathOf("snapshot");
  std::filesystem::create_directory(snapshot);
  std::filesystem::create_symlink("../blobs/01", snapshot / kIndex);
  std::filesystem::create_symlink("../blobs/02", snapshot / "1.safetensors");
  EXPECT_EQ(Must(Checkpoint::Open(snapshot)).size(), 1_B);

  std::filesystem::remove(folder.PathOf("blobs/02"));
  EXPECT_ERROR(Checkpoint::Open(snapshot), kNotFound, "a symbolic link");
}

TEST_F(CheckpointTest, ChoosesInAFolderOnlyWhenTheChoiceIsClear) {
  folder.Write("pytorch_model.bin", "");
  EXPECT_ERROR(Checkpoint::Open(folder.path()), kNotFound,
               "\"pytorch_model.bin\" is in another format");
  folder.Write("adapter.safetensors", Safetensors({{"a", "1"}}));
  folder.Write("._adapter.safetensors", "");
  EXPECT_EQ(Must(Checkpoint::Open(folder.path())).size(), 1_B);
  folder.Write("other.safetensors", "");
  EXPECT_ERROR(Checkpoint::Open(folder.path()), kInvalidArgument, "2 checkpoints");
  folder.Write("model.safetensors", Safetensors({{"a", "12"}}));
  EXPECT_EQ(Must(Checkpoint::Open(folder.path())).size(), 2_B);
}

TEST_F(CheckpointTest, DoesNotTakeALoneShardForTheModel) {
  folder.Write("model-00001-of-00002.safetensors", Safetensors({{"a", "1"}}));
  EXPECT_ERROR(Checkpoint::Open(folder.path()), kNotFound, "is a shard");
}

TEST(LayersTest, GroupsByTheFirstNumberInNumericOrder) {
  std::vector<TensorInfo> tensors;
  for (const char* name :
       {"h.10.ln_1.w", "h.2.ln_1.w", "h.2.ln_2.w", "wte.w", "wte.b", "t5.w",
        "encoder.block.3.layer.0.w", "encoder.block.3.layer.1.w", "decoder.block.3.layer.0.w",
        "layer_10.w", "layer_9.w", "layer_9.b", "h.99999999999999999999999.w"}) {
    tensors.push_back({.name = name});
  }
  std::string found;
  for (const Layer& layer : FindLayers(tensors))
    absl::StrAppend(&found, layer.name, "=", layer.tensors.size(), " ");
  EXPECT_EQ(found,
            "decoder.block.3=1 encoder.block.3=2 h.2=2 h.10=1 h.99999999999999999999999=1 "
            "layer_9=2 layer_10=1 t5=1 wte.b=1 wte.w=1 ");
}

TEST(LayersTest, FindsNumbersThatEndAWordAndOrdersEveryNumber) {
  std::vector<TensorInfo> tensors;
  for (const char* name : {"layer10.w", "layer10.b", "layer2.w", "layer1.w", "layer2.b", "layer1.b",
                           "res10.0.conv1.w", "res2.0.conv1.w", "res2.0.bn2.w", "fc2.weight",
                           "fc1.weight", "h.1.fc1.w", "h.01.w", "h.1.ln_1.w"}) {
    tensors.push_back({.name = name});
  }
  std::string found;
  for (const Layer& layer : FindLayers(tensors))
    absl::StrAppend(&found, layer.name, "=", layer.tensors.size(), " ");
  EXPECT_EQ(found, "fc1=1 fc2=1 h.01=1 h.1=2 layer1=2 layer2=2 layer10=2 res2.0=2 res10.0=1 ");
}

}  // namespace
}  // namespace tidegate::test
