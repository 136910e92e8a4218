#include <cstdint>
#include <memory>
#include <set>
#include <string>
#include <utility>

#include "gtest/gtest.h"
#include "tidegate/base/status.h"
#include "tidegate/tests/stress/random/execute.h"

namespace tidegate::test {
namespace {

using Call = ForwardingBackend::Call;

TEST(RandomProgramsTest, NoneRacesReadsAWrongByteHangsOrLeaks) {
  uint64_t steps = 0;
  Outcome total;
  for (uint64_t seed = 0; seed < 2000; ++seed) {
    const Program program = Generate(seed);
    const Outcome outcome = Execute(program);
    ASSERT_EQ(outcome.violation, "") << "seed " << seed << ": " << Explain(program);
    steps += program.steps.size();
    total.steps_refused += outcome.steps_refused;
    total.pauses += outcome.pauses;
    total.bytes_compared += outcome.bytes_compared;
  }
  // The budgets are tight, but most steps do their work.
  EXPECT_GT(total.steps_refused, steps / 100);
  EXPECT_LT(total.steps_refused, steps / 4);
  EXPECT_GT(total.bytes_compared, steps * 10);
  EXPECT_GT(total.pauses, steps / 200);
}

TEST(RandomProgramsTest, TheSameSeedGivesTheSameRun) {
  for (uint64_t seed = 0; seed < 200; ++seed) {
    const Outcome first = Execute(Generate(seed));
    const Outcome second = Execute(Generate(seed));
    EXPECT_EQ(first.backend_calls, second.backend_calls) << "seed " << seed;
    EXPECT_EQ(first.bytes_compared, second.bytes_compared) << "seed " << seed;
  }
}

struct ExtentCounts {
  uint64_t mapped = 0;
  uint64_t given_back = 0;
  // Of those, the ones that went back before the pools had mapped their last memory.
  uint64_t given_back_early = 0;
};

class ExtentCounter final : public ForwardingBackend {
 public:
  ExtentCounter(std::shared_ptr<Backend> inner, ExtentCounts& counts)
      : ForwardingBackend(std::move(inner)), counts_(counts) {}

  absl::Status MapExtent(int device, std::byte* address, Bytes size) override {
    TG_RETURN_IF_ERROR(ForwardingBackend::MapExtent(device, address, size));
    starts_.insert(address);
    ++counts_.mapped;
    return absl::OkStatus();
  }
  absl::Status Unmap(int device, std::byte* address, Bytes size) override {
    TG_RETURN_IF_ERROR(ForwardingBackend::Unmap(device, address, size));
    counts_.given_back += std::erase_if(starts_, [&](const std::byte* start) {
      return start >= address && start < address + size.count();
    });
    return absl::OkStatus();
  }

 protected:
  absl::Status Around(Call call, absl::FunctionRef<absl::Status()> forward) override {
    if (call == Call::kMap) counts_.given_back_early = counts_.given_back;
    return forward();
  }

 private:
  ExtentCounts& counts_;
  std::set<std::byte*> starts_;
};

ExtentCounts CountExtents(const Program& program) {
  ExtentCounts counts;
  Execute(program,
          {.wrap = [&](auto inner) { return std::make_shared<ExtentCounter>(inner, counts); }});
  return counts;
}

TEST(RandomProgramsTest, MostProgramsWithExtentsMapThemAndGiveThemBack) {
  int programs = 0;
  int mapping = 0;
  int giving_back_early = 0;
  for (uint64_t seed = 0; seed < 600; ++seed) {
    const Program program = Generate(seed);
    if (!program.sim.has_extents) continue;
    const ExtentCounts counts = CountExtents(program);
    EXPECT_EQ(counts.given_back, counts.mapped) << "seed " << seed;
    ++programs;
    mapping += counts.mapped > 0 ? 1 : 0;
    giving_back_early += counts.given_back_early > 0 ? 1 : 0;
  }
  RecordProperty("programs", programs);
  RecordProperty("mapping", mapping);
  RecordProperty("giving_back_early", giving_back_early);
  EXPECT_GT(programs, 150);
  EXPECT_GT(mapping, programs / 2);
  EXPECT_GT(giving_back_early, programs / 4);
}

// Says that one kind of call succeeded, without making it.
class Skipper final : public ForwardingBackend {
 public:
  Skipper(std::shared_ptr<Backend> inner, Call skipped)
      : ForwardingBackend(std::move(inner)), skipped_(skipped) {}

 protected:
  absl::Status Around(Call call, absl::FunctionRef<absl::Status()> forward) override {
    return call == skipped_ ? absl::OkStatus() : forward();
  }

 private:
  const Call skipped_;
};

// The report on the first program that fails with `part` in its violation.
std::string FirstReport(Call skipped, bool check, const std::string& part) {
  const Conditions conditions = {
      .wrap = [skipped](auto inner) { return std::make_shared<Skipper>(inner, skipped); },
      .check = check};
  for (uint64_t seed = 0; seed < 200; ++seed) {
    const Program program = Generate(seed);
    if (Execute(program, conditions).violation.find(part) != std::string::npos) {
      return Explain(program, conditions);
    }
  }
  return "";
}

TEST(RandomProgramsTest, PlantedMistakesAreFoundAndShrunk) {
  for (const std::string& report :
       {FirstReport(Call::kWaitEvent, true, "\"blob\""), FirstReport(Call::kFill, false, ", not "),
        FirstReport(Call::kDestroyEvent, true, "leaked")}) {
    EXPECT_NE(report.find("shrunk from"), std::string::npos);
    EXPECT_EQ(report.find("\n    9 "), std::string::npos) << report;
  }
}

class FailureTest : public testing::TestWithParam<absl::StatusCode> {};

TEST_P(FailureTest, AnyBackendCallMayFail) {
  std::set<Call> failed;
  for (uint64_t seed = 0; seed < 4; ++seed) {
    Program program = GenerateWithEverything(seed, 200, /*has_extents=*/seed == 0);
    program.sim.can_map = seed % 2 == 0;
    program.ends_abruptly = seed >= 2;
    std::set<Step::Kind> kinds;
    for (const Step& step : program.steps) kinds.insert(step.kind);
    EXPECT_EQ(kinds.size(), static_cast<size_t>(Step::Kind::kCount)) << "seed " << seed;

    EXPECT_EQ(CountExtents(program).mapped > 0, program.sim.has_extents) << "seed " << seed;

    const uint64_t calls = Execute(program).backend_calls;
    for (uint64_t call = 0; call < calls; ++call) {
      const Conditions conditions = {absl::Status(GetParam(), "injected"), call};
      const Outcome outcome = Execute(program, conditions);
      ASSERT_TRUE(outcome.failed_call) << "seed " << seed << " never made call " << call;
      ASSERT_EQ(outcome.violation, "")
          << "seed " << seed << ", call " << call << " of kind "
          << static_cast<int>(*outcome.failed_call) << ": " << Explain(program, conditions);
      failed.insert(*outcome.failed_call);
    }
  }
  // Only a graph capture links streams, and only an offloader's stall timer has timed events.
  failed.insert({Call::kLink, Call::kCreateTimedEvent, Call::kElapsedTime});
  EXPECT_EQ(failed.size(), ForwardingBackend::kCallKinds);
}

INSTANTIATE_TEST_SUITE_P(Random, FailureTest,
                         testing::Values(absl::StatusCode::kInternal,
                                         absl::StatusCode::kResourceExhausted,
                                         absl::StatusCode::kAborted),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace tidegate::test
