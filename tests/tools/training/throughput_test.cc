// Runs `tidegate throughput` as a user or a script would.

#include <sys/inotify.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <filesystem>
#include <string>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "gtest/gtest.h"
#include "nlohmann/json.hpp"
#include "tidegate/tests/tools/process_fixture.h"

namespace tidegate::test {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

// Its weights, gradients and moments take 13 MiB.
constexpr std::string_view kSizes =
    "n_layer = 4\nn_head = 2\nn_embd = 128\nn_positions = 32\nvocab_size = 256";

class ThroughputCommandTest : public ProcessFixture {
 protected:
  ThroughputCommandTest() {
    std::string text;
    for (int i = 0; i < 11; ++i) absl::StrAppend(&text, "Slack water at ", i * i * i, ".\n\n");
    folder.Write("data.txt", text);
    Configure(kSizes);
  }

  void Configure(std::string_view model) {
    folder.Write("run.toml", absl::StrCat("[model]\n", model, R"(
[data]
path = "data.txt"
format = "text"
sequence_length = 32
order = "bucketed"
[training]
batch_size = 3
gradient_accumulation = 3
prefix_crop_probability = 0.5
cpu_threads = 1
)"));
  }

  pid_t Start(std::string_view options) {
    Words words = absl::StrSplit(options, ' ');
    words.insert(words.begin(), {"tools/tidegate", "throughput", folder.PathOf("run.toml"),
                                 "--output", folder.PathOf("report")});
    return Spawn(words);
  }

  int FinishAndRead(pid_t child) {
    const int status = Finish(child);
    report = Json::parse(folder.Read("report/report.json"), nullptr, /*allow_exceptions=*/false);
    return status;
  }

  int Run(std::string_view options) { return FinishAndRead(Start(options)); }

  Json report;
};

TEST_F(ThroughputCommandTest, VariantsShareWeightsAndBatchesButNotPeaks) {
  ASSERT_EQ(Run("--batch-sizes 1 2 --warmup 1 --steps 2 --budget 6MiB --check --json"), 0) << err;
  EXPECT_EQ(Json::parse(out)["status"], "complete");
  EXPECT_EQ(report["status"], "complete");
  EXPECT_EQ(report["device_throughput_measured"], true);
  EXPECT_TRUE(report["versions"].contains("tidegate"));
  EXPECT_EQ(std::distance(fs::directory_iterator(folder.PathOf("report")), {}), 1);
  ASSERT_EQ(report["results"].size(), 4);
  for (const int size : {1, 2}) {
    Json& eager = report["results"][(2 * size) - 2];
    Json& offloaded = report["results"][(2 * size) - 1];
    EXPECT_EQ(eager["variant"], "eager");
    EXPECT_EQ(offloaded["variant"], "offloaded");
    EXPECT_EQ(offloaded["batch_size"], size);
    ASSERT_EQ(offloaded["steps"].size(), 3);
    EXPECT_GT(eager["counter_means"]["loss"], 1);
    EXPECT_EQ(offloaded["counter_means"]["loss"], eager["counter_means"]["loss"]);
    EXPECT_EQ(eager["counter_means"]["loaded_bytes"], 0);
    EXPECT_GT(offloaded["counter_means"]["stored_bytes"], 0);
    EXPECT_GT(eager["peak_allocated_bytes"], 12'000'000);
    EXPECT_LE(offloaded["peak_reserved_bytes"], 6 << 20);
    EXPECT_GT(offloaded["speedup_over_eager"], 0);
  }
}

TEST_F(ThroughputCommandTest, PlanOnlyReadsTheBatchesThatEagerSees) {
  ASSERT_EQ(Run("--warmup 0 --steps 3"), 0) << err;
  ASSERT_EQ(report["results"].size(), 1);
  Json eager = report["results"][0];
  EXPECT_EQ(eager["batch_size"], 3);

  // This model has no weights to load.
  fs::remove_all(folder.PathOf("report"));
  folder.Write("model/config.json", R"({"model_type": "gpt2"})");
  Configure("checkpoint = 'model'");
  ASSERT_EQ(Run("--plan-only --workers 3 --budget 1MiB"), 0) << err;
  EXPECT_TRUE(absl::StrContains(out, "no device throughput was measured")) << out;
  EXPECT_EQ(report["device_throughput_measured"], false);
  ASSERT_EQ(report["results"].size(), 1);
  Json& result = report["results"][0];
  EXPECT_EQ(result["variant"], "loader_only");
  ASSERT_EQ(result["steps"].size(), 32 + 128);
  for (int i = 0; i < 3; ++i)
    EXPECT_EQ(result["steps"][i]["batches"], eager["steps"][i]["batches"]);
}

TEST_F(ThroughputCommandTest, ABudgetThatIsTooSmallIsAResult) {
  ASSERT_EQ(Run("--batch-sizes 1 2 --warmup 0 --steps 1 --budget 64KiB"), 0) << err;
  EXPECT_TRUE(absl::StrContains(out, "offloaded: out of memory")) << out;
  EXPECT_EQ(report["results"][1]["status"], "out_of_memory");
  EXPECT_EQ(report["results"][2]["status"], "complete");
}

TEST_F(ThroughputCommandTest, CtrlCIsInTheReport) {
  fs::create_directory(folder.PathOf("report"));
  const int watch = inotify_init1(IN_CLOEXEC);
  inotify_add_watch(watch, folder.PathOf("report").c_str(), IN_MOVED_TO);
  const pid_t child = Start("--steps 1000000");
  std::array<char, 4096> events{};
  EXPECT_GT(read(watch, events.data(), events.size()), 0);
  close(watch);
  kill(child, SIGINT);
  EXPECT_EQ(FinishAndRead(child), 1) << err;
  EXPECT_EQ(report["status"], "failed");
  EXPECT_EQ(report["error"], "eager at batch size 3: interrupted");
}

TEST_F(ThroughputCommandTest, TheConfigMayFollowTheBatchSizes) {
  ASSERT_EQ(FinishAndRead(Spawn({"tools/tidegate", "throughput", "--batch-sizes", "1", "2",
                                 folder.PathOf("run.toml"), "--plan-only", "--output",
                                 folder.PathOf("report")})),
            0)
      << err;
  EXPECT_EQ(report["results"].size(), 2);
}

TEST_F(ThroughputCommandTest, BadInputIsNamed) {
  const auto expect = [&](std::string_view options, std::string_view cause) {
    EXPECT_EQ(Run(options), 2) << err;
    EXPECT_TRUE(absl::StrContains(err, cause)) << err;
  };
  expect("--steps 0", "--steps: \"0\" is not");
  expect("--batch-sizes 2 -1", "--batch-sizes: \"-1\" is not");
  expect("--batch-sizes 2 2", "given twice");
  expect("--output=", "--output");
  EXPECT_FALSE(fs::exists(folder.PathOf("report")));
  expect("--batch-sizes 12", "too short for one batch");
  EXPECT_EQ(report["status"], "failed");
  expect("--plan-only", "not empty");
  EXPECT_EQ(report["status"], "failed");
}

}  // namespace
}  // namespace tidegate::test
