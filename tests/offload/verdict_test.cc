// The verdict's arithmetic. The measurements that it starts from are tested in timing/.

#include "tidegate/offload/verdict.h"

#include <string>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tidegate/offload/internal/plan/stall_analysis.h"
#include "tidegate/tests/support/status_matchers.h"

namespace tidegate::test {
namespace {

using internal::BudgetToHide;
using internal::MakeVerdict;
using ::testing::HasSubstr;

// Ten layers of 2 MiB.
PlanRequest Layers(Bytes budget) {
  PlanRequest request = {.budget = budget};
  for (uint32_t layer = 0; layer < 10; ++layer) {
    request.storages.push_back(2_MiB);
    request.units.push_back({.reads = {StorageId{layer}}});
  }
  return request;
}

PassTimes Waiting(int percent) { return {1, absl::Seconds(100), absl::Seconds(percent)}; }

TEST(VerdictTest, TheBudgetIsTheLeastThatHidesTheLoads) {
  EXPECT_EQ(Must(BudgetToHide(Layers(2_MiB), 20_MiB)), 4_MiB);
  EXPECT_EQ(Must(BudgetToHide(Layers(2_MiB), 10_MiB)), 14_MiB);
  EXPECT_EQ(Must(BudgetToHide(Layers(2_MiB), 0_B)), 20_MiB);
}

TEST(VerdictTest, NamesABudgetWithWhatOthersTake) {
  const Verdict verdict = Must(MakeVerdict(Layers(4_MiB), Waiting(90), Waiting(30), 1_MiB, 1_GiB));
  EXPECT_EQ(verdict.budget, 15_MiB);
  EXPECT_THAT(verdict.text, HasSubstr("30% of the time"));
  EXPECT_THAT(verdict.text, HasSubstr("about 15 MiB should remove that wait."));
}

TEST(VerdictTest, LoadsThatTookTurnsWithComputeMayOnlyNeedToOverlap) {
  EXPECT_EQ(Must(MakeVerdict(Layers(2_MiB), Waiting(90), Waiting(30), 0_B, 1_GiB)).budget, 4_MiB);
}

TEST(VerdictTest, StateThatIsWrittenBackIsNotExpectedToHide) {
  PlanRequest request = Layers(4_MiB);
  for (Unit& unit : request.units) unit.writes.swap(unit.reads);
  EXPECT_EQ(Must(MakeVerdict(request, Waiting(90), Waiting(8), 0_B, 1_GiB)).budget, 20_MiB);
}

TEST(VerdictTest, SaysWhenThereIsNoBudgetToTake) {
  const auto text = [](Bytes budget, const PassTimes& steady) {
    return Must(MakeVerdict(Layers(budget), Waiting(90), steady, 0_B, 8_MiB)).text;
  };
  EXPECT_THAT(text(4_MiB, {}), HasSubstr("too little to go on"));
  EXPECT_THAT(text(4_MiB, Waiting(1)), HasSubstr("negligible"));
  EXPECT_THAT(text(4_MiB, Waiting(50)), HasSubstr("the device has only 8 MiB"));
  EXPECT_THAT(text(20_MiB, Waiting(50)), HasSubstr("would not help"));
}

}  // namespace
}  // namespace tidegate::test
