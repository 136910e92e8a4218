// Seeded properties of the parsers, and the exact edges of their limits.

#include "tidegate/tests/stress/fuzz/parsers.h"

#include <algorithm>
#include <array>
#include <functional>
#include <random>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "gtest/gtest.h"
#include "tidegate/offload/internal/checkpoint/safetensors.h"
#include "tidegate/offload/layers.h"
#include "tidegate/tests/offload/files.h"
#include "tidegate/tests/support/status_matchers.h"
#include "tidegate/tools/replay/allocation_file.h"

namespace tidegate::test {
namespace {

namespace safetensors = internal::safetensors;

class ParsersTest : public testing::Test {
 protected:
  uint64_t Below(uint64_t limit) { return random_() % limit; }

  // Overwrites, inserts, deletes or repeats a few bytes.
  void Mutate(std::string& text) {
    const size_t at = Below(text.size() + 1);
    const std::array<std::string, 5> pieces = {"", std::string(1, static_cast<char>(Below(256))),
                                               std::to_string(Below(10)), std::to_string(random_()),
                                               text.substr(Below(text.size() + 1), Below(16))};
    text.replace(at, Below(3), pieces[Below(pieces.size())]);
  }

 private:
  std::mt19937_64 random_{
      std::hash<std::string>()(testing::UnitTest::GetInstance()->current_test_info()->name())};
};

TEST_F(ParsersTest, DamagedInputIsRefusedOrKeepsEveryPromise) {
  constexpr int kInputs = 5000;
  for (const Parser& parser : Parsers()) {
    SCOPED_TRACE(parser.name);
    for (const std::string& seed : parser.seeds) {
      ASSERT_OK(parser.parse(seed));
      for (size_t size = 0; size < seed.size(); ++size) parser.Accepts(seed.substr(0, size));
    }
    int accepted = 0;
    for (int i = 0; i < kInputs; ++i) {
      std::string input = parser.seeds[Below(parser.seeds.size())];
      for (uint64_t edits = 1 + Below(3); edits > 0; --edits) Mutate(input);
      if (parser.Accepts(input)) ++accepted;
    }
    // Only accepted input tests the promises.
    EXPECT_GT(accepted, kInputs / 100);
  }
}

TEST_F(ParsersTest, HeadersAndIndexesReadBackAsWritten) {
  for (int round = 0; round < 200; ++round) {
    std::vector<TestTensor> written(1 + Below(20));
    safetensors::Index index;
    std::string entries;
    for (TestTensor& tensor : written) {
      tensor = {absl::StrCat(index.size(), ".w", Below(99)), RandomBytes(1 + Below(50), round)};
      index[tensor.name] = absl::StrCat(Below(3), ".safetensors");
      absl::StrAppend(&entries, ",\"", tensor.name, "\":\"", index[tensor.name], "\"");
    }
    EXPECT_EQ(Must(safetensors::ParseIndex("{\"weight_map\":{" + entries.substr(1) + "}}")), index);

    const std::string file = Safetensors(written);
    const Bytes length = Must(safetensors::ParseHeaderLength(file, Bytes(file.size())));
    const auto read =
        Must(safetensors::ParseHeader(file.substr(8, length.count()), Bytes(file.size())));
    ASSERT_EQ(read.size(), written.size());
    for (size_t i = 0; i < read.size(); ++i) {
      EXPECT_EQ(read[i].name, written[i].name);
      EXPECT_EQ(file.substr(read[i].data.offset, read[i].data.length.count()), written[i].bytes);
    }
  }
}

TEST_F(ParsersTest, TracesReadBackAsWritten) {
  for (int round = 0; round < 200; ++round) {
    const std::string comma(1, ",;\t|"[Below(4)]);
    const std::string newline = Below(2) == 0 ? "\n" : "\r\n";
    std::string text = absl::StrCat("id", comma, "lower", comma, "upper", comma, "size", newline);
    std::vector<Bytes> sizes(Below(30));
    std::vector<Bytes> live(40);
    for (size_t id = 0; id < sizes.size(); ++id) {
      sizes[id] = Bytes(Below(uint64_t{1} << Below(40)));
      const uint64_t lower = Below(20);
      const uint64_t upper = lower + 1 + Below(20);
      for (uint64_t time = lower; time < upper; ++time) live[time] += sizes[id];
      absl::StrAppend(&text, id, comma, lower, comma, upper, comma, sizes[id].count(), newline);
    }
    const tools::AllocationList trace = Must(tools::ParseAllocations(text));
    ASSERT_EQ(trace.blocks.size(), sizes.size());
    for (const auto& operation : trace.operations)
      EXPECT_EQ(operation.size, sizes[operation.block]);
    EXPECT_EQ(trace.peak_live, std::ranges::max(live));
  }
}

TEST_F(ParsersTest, LayersComeInNumericOrder) {
  std::vector<TensorInfo> tensors(500);
  for (TensorInfo& tensor : tensors) {
    tensor.name = absl::StrCat("h.", Below(uint64_t{1} << Below(63)), ".fc", Below(9));
  }
  int64_t previous = -1;
  for (const Layer& layer : FindLayers(tensors)) {
    const int64_t number = std::stoll(layer.name.substr(2));
    EXPECT_GT(number, previous);
    previous = number;
  }
}

TEST_F(ParsersTest, HeaderSizeLimitIsTheDocumentedOne) {
  const auto parse = [](uint64_t length) {
    return safetensors::ParseHeaderLength({reinterpret_cast<const char*>(&length), 8}, 1_GiB);
  };
  EXPECT_OK(parse(100'000'000));
  EXPECT_ERROR(parse(100'000'001), kInvalidArgument, "above the limit");
}

TEST_F(ParsersTest, NestingLimitIsTheDocumentedOne) {
  const auto parse = [](size_t levels) {
    return safetensors::ParseIndex(absl::StrCat(R"({"weight_map":{"a":"b"},"x":)",
                                                std::string(levels - 1, '['),
                                                std::string(levels - 1, ']'), "}"));
  };
  EXPECT_OK(parse(64));
  EXPECT_ERROR(parse(65), kInvalidArgument, "nested deeper");
}

// The header and the index share this check, and an index is quicker to read.
TEST_F(ParsersTest, TensorLimitIsTheDocumentedOne) {
  std::string text = R"({"weight_map":{"0":"s")";
  for (int i = 1; i < 1'000'000; ++i) absl::StrAppend(&text, ",\"", i, R"(":"s")");
  EXPECT_OK(safetensors::ParseIndex(text + "}}"));
  EXPECT_ERROR(safetensors::ParseIndex(text + R"(,"x":"s"}})"), kInvalidArgument,
               "limit of 1000000 tensors");
}

}  // namespace
}  // namespace tidegate::test
