#include "tidegate/offload/plan.h"

#include <algorithm>
#include <string>
#include <vector>

#include "gtest/gtest.h"
#include "tidegate/tests/support/status_matchers.h"

namespace tidegate::test {
namespace {

// A unit for each size, with one storage.
PlanRequest Layers(const std::vector<Bytes>& sizes, Bytes budget) {
  PlanRequest request = {.storages = sizes, .budget = budget};
  for (uint32_t i = 0; i < sizes.size(); ++i) request.units.push_back({.reads = {StorageId{i}}});
  return request;
}

std::string Picture(const Plan& plan) {
  std::string picture;
  for (const bool resident : plan.resident) picture += resident ? 'R' : '-';
  return picture;
}

TEST(PlanTest, EqualLayersMoveAtMostThreeMoreThanTheBudgetLacks) {
  const Bytes layer = 6_MiB;
  const Bytes model = 24 * layer;
  for (Bytes budget = layer; budget <= model + layer; budget += 2_MiB) {
    const Plan plan = Must(MakePlan(Layers(std::vector(24, layer), budget)));
    EXPECT_EQ(plan.moved_per_pass, model - plan.resident_bytes);
    EXPECT_LE(plan.resident_bytes + plan.streaming_area, budget);
    if (budget >= model) {
      EXPECT_EQ(plan.moved_per_pass, 0_B);
    } else {
      EXPECT_LE(plan.moved_per_pass, model - budget + 3 * layer) << budget;
      EXPECT_EQ(plan.prefetch_depth, budget >= 2 * layer ? 1 : 0) << budget;
    }
  }
}

TEST(PlanTest, StreamedUnitsAreSpreadEvenly) {
  EXPECT_EQ(Picture(Must(MakePlan(Layers(std::vector(12, 2_MiB), 12_MiB)))), "-R--R--R--R-");
}

TEST(PlanTest, GivesTheBudgetsAtWhichThingsChangeInWholeGranules) {
  const Plan plan = Must(MakePlan(Layers({3_MiB, 5_MiB, 1_B, 2_MiB}, 4_MiB)));
  EXPECT_EQ(plan.smallest_budget, 6_MiB);
  EXPECT_EQ(plan.largest_unit, UnitId{1});
  EXPECT_EQ(plan.overlap_budget, 8_MiB);
  EXPECT_EQ(plan.resident_budget, 12_MiB);
  EXPECT_EQ(Picture(plan), "----");
}

TEST(PlanTest, TiedEmbeddingStaysRatherThanWidenTheStreamingArea) {
  PlanRequest request = Layers({20_MiB, 4_MiB, 4_MiB, 4_MiB, 4_MiB}, 28_MiB);
  request.order = {UnitId{0}, UnitId{1}, UnitId{2}, UnitId{3}, UnitId{4}, UnitId{0}};
  const Plan plan = Must(MakePlan(request));
  EXPECT_EQ(Picture(plan), "R----");
  EXPECT_EQ(plan.prefetch_depth, 1);
}

TEST(PlanTest, WhatIsWrittenOrUsedTwiceStaysFirst) {
  PlanRequest request = Layers(std::vector(6, 2_MiB), 8_MiB);
  request.units[5].writes = {StorageId{5}};
  request.order = {UnitId{0}, UnitId{1}, UnitId{2}, UnitId{0}, UnitId{3}, UnitId{4}, UnitId{5}};
  EXPECT_EQ(Picture(Must(MakePlan(request))), "R----R");
}

TEST(PlanTest, HeldUnitsAndOuterLeasesRaiseTheSmallestBudget) {
  PlanRequest request = Layers(std::vector(6, 2_MiB), 4_MiB);
  request.held = {UnitId{4}};
  EXPECT_EQ(Picture(Must(MakePlan(request))), "----R-");
  EXPECT_EQ(Must(MakePlan(request)).smallest_budget, 4_MiB);
  request.order = {{UnitId{0}, 3}, UnitId{1}, UnitId{2}, UnitId{3}, UnitId{5}};
  EXPECT_EQ(Must(MakePlan(request)).smallest_budget, 8_MiB);
}

TEST(PlanTest, NothingToPlanAndNumbersThatNameNothing) {
  EXPECT_EQ(Must(MakePlan({})).smallest_budget, 0_B);
  EXPECT_ERROR(MakePlan({.order = {UnitId{3}}}), kInvalidArgument, "no unit 3");
  EXPECT_ERROR(MakePlan({.units = {{.writes = {StorageId{1}}}}}), kInvalidArgument, "no storage 1");
  EXPECT_ERROR(MakePlan({.storages = {Bytes(UINT64_MAX)}}), kInvalidArgument, "more than");
  EXPECT_ERROR(MakePlan({.granule = 3_KiB}), kInvalidArgument, "power of two");
}

TEST(PlanTest, AFewLargeUnitsStreamInPlaceOfManySmallOnes) {
  PlanRequest request = {.granule = 4_KiB};
  Bytes total;
  for (uint32_t index = 0; index < 200; ++index) {
    total += request.storages.emplace_back(index % 2 == 0 ? 1_MiB : 64_KiB);
    request.units.push_back({.reads = {StorageId{index}}});
  }
  request.budget = total - 5_MiB;
  const Plan plan = Must(MakePlan(request));
  EXPECT_LE(std::ranges::count(plan.resident, false), 8);
  for (size_t small = 1; small < 200; small += 2) EXPECT_TRUE(plan.resident[small]);
}

}  // namespace
}  // namespace tidegate::test
