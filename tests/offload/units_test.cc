#include "tidegate/offload/units.h"

#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "gtest/gtest.h"
#include "tidegate/tests/support/status_matchers.h"

namespace tidegate::test {
namespace {

constexpr StorageId S(uint32_t number) { return StorageId{number}; }

class UnitsTest : public testing::Test {
 protected:
  // Each unit as name:reads/writes, with a + if it has only what was left over.
  std::string Find(std::optional<Bytes> threshold = std::nullopt) const {
    std::string text;
    for (const FoundUnit& found : Must(FindUnits(tree, sizes, threshold))) {
      absl::StrAppend(&text, text.empty() ? "" : " ", found.unit.name, found.whole ? ":" : "+:");
      for (const StorageId id : found.unit.reads) absl::StrAppend(&text, id);
      for (const StorageId id : found.unit.writes) absl::StrAppend(&text, "/", id);
    }
    return text;
  }

  std::vector<Bytes> sizes = {10_B, 10_B, 10_B, 10_B, 100_B, 10_B};
  std::vector<ModuleOutline> tree = {
      {.name = "root", .parameters = {S(0)}},
      {.name = "block", .parent = 0, .buffers = {S(1)}},
      {.name = "a", .parent = 1, .parameters = {S(2)}},
      {.name = "b", .parent = 1, .parameters = {S(3), S(2)}},
      {.name = "relu", .parent = 1},
      {.name = "head", .parent = 0, .parameters = {S(4)}, .buffers = {S(5)}}};
};

constexpr char kLeaves[] = "root+:0 block+:/1 a:2 b:23 head:4/5";

TEST_F(UnitsTest, ByDefaultEachLeafWithStoragesIsAUnit) { EXPECT_EQ(Find(), kLeaves); }

TEST_F(UnitsTest, ASubtreeWithinTheThresholdIsOneUnitAndCountsTiedWeightsOnce) {
  EXPECT_EQ(Find(29_B), kLeaves);
  EXPECT_EQ(Find(30_B), "root+:0 block:23/1 head:4/5");
  EXPECT_EQ(Must(FindUnits(tree, sizes, 30_B))[1].modules, (std::vector<size_t>{1, 2, 3, 4}));
  EXPECT_EQ(Find(150_B), "root:0234/1/5");
}

TEST_F(UnitsTest, ALeafIsNeverSplit) {
  tree[5].entry_points = EntryPoints::kNone;
  EXPECT_EQ(Find(0_B), kLeaves);
}

TEST_F(UnitsTest, ASubtreeThatNoOneCallSpansIsSplit) {
  for (const EntryPoints entry_points : {EntryPoints::kNone, EntryPoints::kEncodeAndDecode}) {
    tree[1].entry_points = entry_points;
    EXPECT_EQ(Find(30_B), kLeaves);
    EXPECT_EQ(Find(150_B), "root:0234/1/5");
  }
}

TEST_F(UnitsTest, SizesThatOverflowAreOverTheThreshold) {
  sizes[2] = sizes[3] = Bytes(uint64_t{1} << 63U);
  EXPECT_EQ(Find(Bytes::Unlimited()), kLeaves);
}

TEST_F(UnitsTest, RefusesNumbersThatNameNothing) {
  EXPECT_TRUE(Must(FindUnits({}, {})).empty());
  EXPECT_ERROR(FindUnits(tree, std::span(sizes).first(5)), kInvalidArgument,
               R"("head" names storage 5)");
  tree[1].parent = 1;
  EXPECT_ERROR(FindUnits(tree, sizes), kInvalidArgument, R"("block" must come after its parent)");
}

}  // namespace
}  // namespace tidegate::test
