// Units whose use depends on the data, and tables that are read by rows.

#include <array>
#include <filesystem>
#include <string>
#include <vector>

#include "gtest/gtest.h"
#include "tests/offload/offloaded_model.h"

namespace tidegate::test {
namespace {

class OnDemandTest : public testing::TestWithParam<std::string> {};

constexpr uint32_t kDense = 6;
constexpr uint32_t kExperts = 12;

void AddMixture(Model& model) {
  model.AddLayers(kDense, HomeKind::kFile);
  for (uint32_t expert = 0; expert < kExperts; ++expert) {
    model.AddUnit({.name = "expert",
                   .reads = {model.AddStorage(kLayer, HomeKind::kFile)},
                   .on_demand = true});
  }
}

// One pass over the dense layers, with these experts in the middle.
void Route(Model& model, const std::vector<uint32_t>& experts) {
  std::vector<uint32_t> order = {0, 1, 2};
  for (const uint32_t expert : experts) order.push_back(kDense + (expert % kExperts));
  order.insert(order.end(), {3, 4, 5});
  model.Run(order);
}

TEST_P(OnDemandTest, DenseUnitsStayAndTheRestCachesTheHotExperts) {
  Model model(GetParam(), (kDense + 3) * kLayer);
  AddMixture(model);
  EXPECT_EQ(model.LoadedBy([&] { Route(model, {0, 1}); }), (kDense + 2) * kLayer);
  EXPECT_EQ(Must(model->plan()).resident_bytes, kDense * kLayer);
  EXPECT_EQ(model.LoadedBy([&] { Route(model, {1, 0}); }), 0_B);
  EXPECT_EQ(model.LoadedBy([&] { Route(model, {2, 3, 4, 5, 6, 7}); }), 6 * kLayer);
  EXPECT_EQ(model.LoadedBy([&] { Route(model, {0, 1}); }), 0_B);
}

TEST_P(OnDemandTest, ExpertsDoNotDisplaceWhatWasLoadedAhead) {
  Model model(GetParam(), 5 * kLayer);
  AddMixture(model);
  for (uint32_t pass = 0; pass < 3; ++pass) Route(model, {pass});
  const Plan plan = Must(model->plan());
  EXPECT_EQ(plan.demand_area, kLayer);
  EXPECT_EQ(plan.resident_bytes, 2 * kLayer);
  const uint64_t misses = model->stats().misses;
  for (uint32_t pass = 3; pass < 11; ++pass)
    EXPECT_EQ(model.LoadedBy([&] { Route(model, {pass}); }), 5 * kLayer);
  EXPECT_EQ(model->stats().misses - misses, 8);
}

TEST_P(OnDemandTest, TheLargestExpertCountsInTheSmallestBudget) {
  Model model(GetParam(), 2 * kLayer);
  model.AddLayers(2, HomeKind::kFile);
  model.AddUnit({.name = "giant",
                 .reads = {model.AddStorage(3 * kLayer, HomeKind::kFile)},
                 .on_demand = true});
  EXPECT_ERROR(model->plan(), kResourceExhausted, "\"giant\"");
}

TEST_P(OnDemandTest, PartsOfACachedFileOutliveTheFile) {
  Model model(GetParam(), kLayer, {.pinned_limit = 1_MiB, .cache_files = true});
  const StorageId whole = model.AddStorage(4 * kLayer, HomeKind::kFile);
  for (uint32_t expert = 0; expert < 4; ++expert) {
    model.expected.push_back(model.expected[0].substr(expert * kLayer.count(), kLayer.count()));
    const StorageId part = Must(model->AddPart("expert", whole, expert * kLayer, kLayer));
    model.AddUnit({.name = "expert", .reads = {part}, .on_demand = true});
  }
  model.Run({2});
  std::filesystem::resize_file(std::filesystem::path(model.folder.path()) / "s0", 0);
  model.Run({0, 3, 1, 2});
}

constexpr Bytes kRow = 1000_B;
constexpr std::array<uint64_t, 5> kRows = {31, 4, 5, 0, 4};

void ExpectRows(Model& model) {
  std::string expected;
  for (const uint64_t row : kRows)
    expected += model.expected[0].substr(row * kRow.count(), kRow.count());
  std::string read(expected.size(), '?');
  EXPECT_OK(model->ReadRows(StorageId{0}, kRow, kRows, BytesOf(read)));
  EXPECT_TRUE(read == expected);
}

TEST_P(OnDemandTest, RowsAreReadWithoutTheirTable) {
  for (const HomeKind kind : {HomeKind::kFile, HomeKind::kMemory, HomeKind::kNone}) {
    Model model(GetParam(), kGranule);
    model.AddStorage(kLayer, kind);
    EXPECT_EQ(model.LoadedBy([&] { ExpectRows(model); }), kRows.size() * kRow);
    EXPECT_EQ(model->stats().peak_on_device, 0_B);
  }
}

TEST_P(OnDemandTest, RowsShowWhatTheDeviceWrote) {
  Model model(GetParam(), kLayer);
  model.AddLayers(1, HomeKind::kFile, /*written=*/true);
  std::string row(kRow.count(), '?');
  {
    const Lease lease = Must(model->Acquire(UnitId{0}, model.stream));
    model.Work(lease, UnitId{0}, model.stream);
    EXPECT_ERROR(model->ReadRows(StorageId{0}, kRow, std::span(kRows).first(1), BytesOf(row)),
                 kFailedPrecondition, "is leased");
  }
  ExpectRows(model);
}

TEST_P(OnDemandTest, BadRowsAreRefused) {
  Model model(GetParam(), kLayer);
  const StorageId table = model.AddStorage(kLayer, HomeKind::kFile);
  std::string row(kRow.count(), '?');
  EXPECT_ERROR(model->ReadRows(table, kRow, std::array<uint64_t, 1>{32}, BytesOf(row)), kOutOfRange,
               "has 32 rows, and no row 32");
  EXPECT_ERROR(model->ReadRows(table, kRow, kRows, BytesOf(row)), kInvalidArgument, "5 rows");
  EXPECT_ERROR(model->ReadRows(table, 0_B, kRows, {}), kInvalidArgument, "of 0 bytes");
}

INSTANTIATE_TEST_SUITE_P(On, OnDemandTest, testing::Values("host", "sim", "segments", "stand_in"),
                         [](const auto& test) { return test.param; });

}  // namespace
}  // namespace tidegate::test
