#include "tidegate/training/throughput.h"

#include <filesystem>
#include <fstream>
#include <string>
#include <utility>
#include <vector>

#include "gtest/gtest.h"
#include "nlohmann/json.hpp"
#include "tidegate/tests/support/status_matchers.h"

namespace tidegate {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

struct ManualClock : Clock {
  absl::Duration Now() override { return now; }
  void WaitFor(std::condition_variable& /*signal*/, std::unique_lock<std::mutex>& /*lock*/,
               absl::Duration duration) override {
    now += duration;
  }
  absl::Duration now;
};

// Step n waits 1 s for its batch, and then takes n s, both times `slowdown`.
struct Script {
  int slowdown = 1;
  int fail_at = -1;
  absl::Status failure;
  int differ_at = -1;
  int64_t tokens_per_row = 3;
};

class Scripted : public StepFunctions {
 public:
  Scripted(Script script, int rows, ManualClock& clock, int& alive)
      : script_(std::move(script)), rows_(rows), clock_(clock), alive_(alive) {
    EXPECT_EQ(alive_++, 0);
  }
  ~Scripted() override { --alive_; }

  absl::StatusOr<StepOutcome> Step() override {
    if (step_ == script_.fail_at) return script_.failure;
    clock_.now += absl::Seconds((1 + step_) * script_.slowdown);
    peak_ += 1_B;
    const BatchSummary batch = {.rows = rows_,
                                .length = step_ % 2 == 0 ? 4 : 8,
                                .tokens = rows_ * script_.tokens_per_row,
                                .checksum = step_ == script_.differ_at ? 1U : 0U};
    return StepOutcome{{batch}, absl::Seconds(script_.slowdown), {{"index", step_++}}};
  }
  void ResetPeaks() override { peak_ = 0_B; }
  std::optional<MemoryPeaks> peaks() override { return MemoryPeaks{peak_, peak_ * 2}; }

 private:
  const Script script_;
  const int rows_;
  ManualClock& clock_;
  int& alive_;
  int step_ = 0;
  Bytes peak_ = 1_GiB;
};

class ThroughputTest : public testing::Test {
 protected:
  ThroughputTest() { fs::remove_all(options_.output); }

  void Add(std::string name, const Script& script = {}) {
    variants_.push_back({std::move(name), [this, script](int batch_size) {
                           clock_.now += absl::Hours(1);
                           return std::make_unique<Scripted>(script, batch_size, clock_, alive_);
                         }});
  }
  absl::Status Measure() { return MeasureThroughput(variants_, options_).status(); }
  Json Report() const { return Json::parse(std::ifstream(options_.output + "/report.json")); }

  ManualClock clock_;
  int alive_ = 0;
  std::vector<ThroughputVariant> variants_;
  ThroughputOptions options_ = {.output = testing::TempDir() + "/new/report",
                                .batch_sizes = {2},
                                .warmup = 2,
                                .steps = 20,
                                .device = "abacus",
                                .versions = {{"beads", "7"}},
                                .clock = &clock_};
};

TEST_F(ThroughputTest, FiguresLeaveOutTheWarmUpAndTheSetUp) {
  Add("eager");
  ASSERT_OK(Measure());
  Json report = Report();
  EXPECT_EQ(report["format"], 1);
  EXPECT_EQ(report["status"], "complete");
  EXPECT_EQ(report["device"], "abacus");
  EXPECT_EQ(report["versions"]["beads"], "7");
  EXPECT_FALSE(report.contains("error"));
  Json& result = report["results"][0];
  ASSERT_EQ(result["steps"].size(), 22);
  EXPECT_EQ(result["steps"][1], Json::parse(R"({"step": 1, "warmup": true, "seconds": 2,
    "loader_seconds": 1, "counters": {"index": 1},
    "batches": [{"rows": 2, "length": 8, "tokens": 6, "checksum": 0}]})"));
  EXPECT_EQ(result["steps"][2]["warmup"], false);
  result.erase("steps");
  // The measured steps take 3 to 22 s.
  EXPECT_EQ(result, Json::parse(R"({"variant": "eager", "batch_size": 2, "status": "complete",
    "warmup_seconds": 3, "measured_seconds": 250, "tokens_per_second": 0.48,
    "samples_per_second": 0.16, "median_step_seconds": 12.5, "p95_step_seconds": 21,
    "loader_wait_fraction": 0.08, "padding_fraction": 0.5, "shape_counts": {"2x4": 10, "2x8": 10},
    "counter_means": {"index": 11.5}, "speedup_over_eager": 1,
    "peak_allocated_bytes": 22, "peak_reserved_bytes": 44})"));
  EXPECT_EQ(std::distance(fs::directory_iterator(options_.output), {}), 1);
}

TEST_F(ThroughputTest, ThePercentileIsByNearestRank) {
  Add("eager");
  options_.warmup = 0;
  for (const auto& [steps, p95] : {std::pair(1, 1), {19, 19}, {21, 20}, {100, 95}}) {
    fs::remove_all(options_.output);
    options_.steps = steps;
    ASSERT_OK(Measure());
    EXPECT_EQ(Report()["results"][0]["p95_step_seconds"], p95);
    EXPECT_EQ(Report()["results"][0]["median_step_seconds"], (steps + 1) / 2.0);
  }
}

TEST_F(ThroughputTest, TheReportIsRewrittenAfterEachResult) {
  Add("slow", {.slowdown = 4});
  Add("eager");
  options_.batch_sizes = {1, 3};
  options_.on_progress = [&](double done) {
    EXPECT_EQ(Report()["status"], "running");
    EXPECT_EQ(Report()["results"].size(), static_cast<size_t>(done * 4));
    return absl::OkStatus();
  };
  ASSERT_OK(Measure());
  Json results = Report()["results"];
  ASSERT_EQ(results.size(), 4);
  EXPECT_EQ(results[2]["batch_size"], 3);
  EXPECT_EQ(results[2]["speedup_over_eager"], 0.25);
}

TEST_F(ThroughputTest, OutOfMemoryIsAResultAndTheRunGoesOn) {
  const absl::Status full = absl::ResourceExhaustedError("no room");
  Add("eager", {.fail_at = 5, .failure = full});
  variants_.push_back({"huge", [&](int) { return absl::Status(full); }});
  Add("offloaded");
  ASSERT_OK(Measure());
  EXPECT_EQ(Report()["status"], "complete");
  Json results = Report()["results"];
  EXPECT_EQ(results[0]["status"], "out_of_memory");
  EXPECT_EQ(results[0]["error"], "no room");
  EXPECT_EQ(results[0]["steps"].size(), 5);
  EXPECT_FALSE(results[0].contains("tokens_per_second"));
  EXPECT_EQ(results[1]["status"], "out_of_memory");
  EXPECT_EQ(results[2]["status"], "complete");
  EXPECT_FALSE(results[2].contains("speedup_over_eager"));
}

TEST_F(ThroughputTest, VariantsMustSeeTheSameBatches) {
  Add("eager");
  Add("other", {.differ_at = 7});
  EXPECT_ERROR(Measure(), kFailedPrecondition, "step 7 saw other batches than in \"eager\"");
  EXPECT_EQ(Report()["status"], "failed");
}

TEST_F(ThroughputTest, AnInterruptionKeepsWhatWasMeasured) {
  Add("eager");
  Add("other");
  Add("never");
  options_.on_progress = [](double done) {
    return done < 0.5 ? absl::OkStatus() : absl::CancelledError("interrupted");
  };
  EXPECT_ERROR(Measure(), kCancelled, "interrupted");
  Json report = Report();
  EXPECT_EQ(report["status"], "failed");
  EXPECT_EQ(report["error"], "other at batch size 2: interrupted");
  ASSERT_EQ(report["results"].size(), 2);
  EXPECT_EQ(report["results"][0]["status"], "complete");
  EXPECT_EQ(report["results"][1]["steps"].size(), 11);
}

TEST_F(ThroughputTest, AnErrorThatIsNotUtf8IsStillReported) {
  Add("eager", {.fail_at = 0, .failure = absl::NotFoundError("\xff")});
  EXPECT_ERROR(Measure(), kNotFound, "eager at batch size 2");
  EXPECT_EQ(Report()["status"], "failed");
}

TEST_F(ThroughputTest, ABatchWithNoTokensIsAnError) {
  Add("eager", {.tokens_per_row = 0});
  EXPECT_ERROR(Measure(), kInvalidArgument, "the batch has no tokens");
}

TEST_F(ThroughputTest, TheFolderMustBeFresh) {
  Add("eager");
  fs::create_directories(options_.output);
  ASSERT_OK(Measure());
  const Json first = Report();
  options_.steps = 1;
  EXPECT_ERROR(Measure(), kInvalidArgument, "not empty");
  EXPECT_EQ(Report(), first);
  options_.output += "/report.json";
  EXPECT_ERROR(Measure(), kInvalidArgument, "cannot be the output folder");
}

TEST_F(ThroughputTest, BadOptionsLeaveNoFolder) {
  EXPECT_ERROR(Measure(), kInvalidArgument, "a variant is needed");
  Add("eager");
  Add("eager");
  EXPECT_ERROR(Measure(), kInvalidArgument, "\"eager\" is given twice");
  options_.batch_sizes = {2, 2};
  EXPECT_ERROR(Measure(), kInvalidArgument, "batch size 2 is given twice");
  options_.batch_sizes = {0};
  EXPECT_ERROR(Measure(), kInvalidArgument, "a batch size is 0");
  options_.steps = 0;
  EXPECT_ERROR(Measure(), kInvalidArgument, "steps is 0");
  options_.warmup = -1;
  EXPECT_ERROR(Measure(), kInvalidArgument, "warmup is -1");
  EXPECT_FALSE(fs::exists(options_.output));
}

}  // namespace
}  // namespace tidegate
