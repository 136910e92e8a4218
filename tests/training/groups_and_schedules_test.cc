#include <cmath>
#include <cstdint>
#include <vector>

#include "gtest/gtest.h"
#include "tidegate/tests/support/status_matchers.h"
#include "tidegate/training/parameter_groups.h"
#include "tidegate/training/schedule.h"

namespace tidegate::test {
namespace {

using Owner = ParameterInfo::Owner;
using Role = ParameterInfo::Role;
using Indices = std::vector<size_t>;

TEST(ParameterGroupsTest, OnlyPlainMatricesDecay) {
  const std::vector<ParameterInfo> parameters = {
      {.name = "tokens", .shape = {8, 4}, .owner = Owner::kEmbedding},
      {.name = "bias_net.weight", .shape = {4, 4}},
      {.name = "norm.weight", .shape = {4, 4}, .owner = Owner::kNorm},
      {.name = "position_bias", .shape = {4, 4}},
      {.name = "gain", .shape = {4}},
      {.name = "temperature"},
      {.name = "flagged", .shape = {4, 4}, .no_weight_decay = true},
      {.name = "frozen", .shape = {4, 4}, .role = Role::kFrozen},
      {.name = "buffer", .shape = {4, 4}, .role = Role::kBuffer},
      {.name = "head", .shape = {8, 4}, .same_as = 0},
      {.name = "tied_to_frozen", .shape = {4, 4}, .same_as = 7},
      {.name = "filter", .shape = {1, 1, 4}},
  };
  const auto groups = Must(MakeParameterGroups(parameters, 0.1));
  ASSERT_EQ(groups.size(), 2);
  EXPECT_EQ(groups[0].weight_decay, 0.1);
  EXPECT_EQ(groups[0].parameters, (Indices{1, 11}));
  EXPECT_EQ(groups[1].weight_decay, 0);
  EXPECT_EQ(groups[1].parameters, (Indices{0, 2, 3, 4, 5, 6}));
}

TEST(ParameterGroupsTest, EmptyGroupIsLeftOut) {
  for (const bool spared : {false, true}) {
    const ParameterInfo only = {.name = "w", .shape = {2, 2}, .no_weight_decay = spared};
    const auto groups = Must(MakeParameterGroups({&only, 1}, 0.1));
    ASSERT_EQ(groups.size(), 1);
    EXPECT_EQ(groups[0].weight_decay, spared ? 0 : 0.1);
  }
}

TEST(ParameterGroupsTest, BadInputIsNamed) {
  std::vector<ParameterInfo> parameters = {{.name = "a", .role = Role::kFrozen},
                                           {.name = "b", .same_as = 0}};
  EXPECT_ERROR(MakeParameterGroups(parameters, 0), kInvalidArgument, "no trainable parameter");
  EXPECT_ERROR(MakeParameterGroups({}, 0), kInvalidArgument, "no trainable parameter");
  EXPECT_ERROR(MakeParameterGroups(parameters, -1), kInvalidArgument, "weight_decay is -1");
  parameters[1].same_as = 1;
  EXPECT_ERROR(MakeParameterGroups(parameters, 0), kInvalidArgument, "\"b\") has same_as 1");
}

void ExpectFactors(const ScheduleOptions& options, const std::vector<double>& factors) {
  for (int step = 0; step < std::ssize(factors); ++step) {
    EXPECT_NEAR(LearningRateFactor(step, options), factors[step], 1e-15) << "step " << step;
  }
}

TEST(ScheduleTest, RateWarmsUpThenFallsAlongACosine) {
  ExpectFactors({.max_steps = 5, .warmup_steps = 2, .min_lr_ratio = 0.2},
                {0.5, 1, 1, 0.8, 0.4, 0.2, 0.2});
  ExpectFactors({.max_steps = 2, .warmup_steps = -3}, {1, 0.5, 0, 0});
}

TEST(ScheduleTest, DecayStepsReplaceMaxStepsUnlessZero) {
  ExpectFactors({.max_steps = 100, .lr_decay_steps = 2}, {1, 0.5, 0, 0});
  ExpectFactors({.max_steps = 2, .lr_decay_steps = 0}, {1, 0.5, 0, 0});
  ExpectFactors({.max_steps = 100, .lr_decay_steps = -5}, {1, 0, 0});
}

TEST(ScheduleTest, WarmUpMayOutlastTheDecay) {
  ExpectFactors({.max_steps = 2, .warmup_steps = 4}, {0.25, 0.5, 0.75, 1, 1, 0});
}

std::vector<int64_t> Depths(const DepthOptions& options) {
  std::vector<int64_t> depths(10);
  for (int step = 0; step < 10; ++step) depths[step] = RecurrentDepth(step, options);
  return depths;
}

TEST(ScheduleTest, DepthRoundsHalvesToEven) {
  EXPECT_EQ(Depths({6, 2, 8}), (std::vector<int64_t>{2, 2, 3, 4, 4, 4, 5, 6, 6, 6}));
  EXPECT_EQ(Depths({5, 1, 8}), (std::vector<int64_t>{1, 2, 2, 2, 3, 4, 4, 4, 5, 5}));
  EXPECT_EQ(RecurrentDepth(INT64_MAX / 2, {101, 1, INT64_MAX}), 51);
}

TEST(ScheduleTest, DepthIsTheTargetWithoutARamp) {
  for (const DepthOptions& options :
       {DepthOptions{6, std::nullopt, 8}, {6, 2, 0}, {6, 2, -1}, {6, 6, 8}, {6, 9, 8}}) {
    EXPECT_EQ(Depths(options), std::vector<int64_t>(10, 6));
  }
}

}  // namespace
}  // namespace tidegate::test
