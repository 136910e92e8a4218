// Runs `tidegate train` as a user or a script would.

#include <sys/inotify.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <string>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "gtest/gtest.h"
#include "nlohmann/json.hpp"
#include "tidegate/tests/offload/files.h"
#include "tidegate/tests/tools/process_fixture.h"

namespace tidegate::test {
namespace {

namespace fs = std::filesystem;

// Everything that has a state is on: shuffling, crops, accumulation, the warm-up and the depth.
constexpr std::string_view kConfig = R"([model]
n_layer = 3
n_head = 2
n_embd = 16
n_positions = 16
vocab_size = 256
[data]
path = "data.txt"
sequence_length = 16
order = "bucketed"
[training]
batch_size = 3
gradient_accumulation = 2
max_steps = 10
learning_rate = 1e-2
warmup_steps = 3
prefix_crop_probability = 0.5
recurrent_steps = 3
recurrent_steps_start = 1
recurrent_steps_ramp = 8
cpu_threads = 1
)";
constexpr std::string_view kEndless = "max_steps = 1000000000\ncheckpoint_every = 3";
constexpr std::string_view kCheckpoint = "run/checkpoint/state.safetensors";

class TrainTest : public ProcessFixture {
 protected:
  TrainTest() {
    std::string text;
    for (int i = 0; i < 11; ++i) absl::StrAppend(&text, "The tide turns at ", i * i * i, ".\n\n");
    folder.Write("data.txt", text);
    Configure();
  }

  void Configure(std::string_view from = "\n", std::string_view to = "\n") {
    folder.Write("run.toml", absl::StrReplaceAll(kConfig, {{from, to}}));
  }

  pid_t Start(std::string_view output, Words words = {}) {
    words.insert(words.begin(), {command, "train", folder.PathOf("run.toml"), "--json", "--output",
                                 folder.PathOf(output)});
    return Spawn(words);
  }

  int Train(std::string_view output, const Words& words = {}) {
    return Finish(Start(output, words));
  }

  void ExpectFailure(const Words& words, int status, std::string_view cause) {
    EXPECT_EQ(Train("run", words), status) << err;
    EXPECT_EQ(out, "");
    EXPECT_TRUE(absl::StrContains(err, cause)) << err;
  }

  int64_t Steps() { return std::ranges::count(folder.Read("run/metrics.jsonl"), '\n'); }

  // Returns once a run that does not end has taken this many steps.
  pid_t StartAndAwait(int64_t steps) {
    Configure("max_steps = 10", kEndless);
    const int watch = inotify_init1(IN_CLOEXEC);
    inotify_add_watch(watch, folder.Write("run/metrics.jsonl", "").c_str(), IN_MODIFY);
    const pid_t child = Start("run");
    inotify_add_watch(watch, folder.PathOf("err").c_str(), IN_MODIFY);
    std::array<char, 4096> events{};
    while (Steps() < steps && folder.Read("err").empty()) {
      EXPECT_GT(read(watch, events.data(), events.size()), 0);
    }
    close(watch);
    return child;
  }

  void ExpectSameAsUnbroken(const Words& words = {}) {
    ASSERT_EQ(Train("unbroken", words), 0) << err;
    EXPECT_EQ(folder.Read("run/metrics.jsonl"), folder.Read("unbroken/metrics.jsonl"));
    for (const std::string name : {"model.safetensors", "checkpoint/state.safetensors"}) {
      EXPECT_GT(folder.Read("run/" + name).size(), 50'000);
      EXPECT_TRUE(folder.Read("run/" + name) == folder.Read("unbroken/" + name)) << name;
    }
  }

  std::string command = "tools/tidegate";
};

TEST_F(TrainTest, FiveStepsAResumeAndFiveMoreEqualTen) {
  for (const std::string precision : {"fp32", "bf16"}) {
    Configure("[training]", "[training]\nprecision = '" + precision + "'");
    ASSERT_EQ(Train("run", {"--stop-after", "5"}), 0) << err;
    EXPECT_EQ(Steps(), 5);
    // None of these decides the results.
    Configure("[training]",
              "[offload]\nactivations = 'recompute'\n[training]\nnum_workers = 3\n"
              "precision = '" +
                  precision + "'");
    ASSERT_EQ(Train("run", {"--resume", "--check"}), 0) << err;
    EXPECT_TRUE(absl::StrContains(out, R"("first_step":5,)")) << out;
    EXPECT_TRUE(absl::StrContains(out, R"("steps":10,)")) << out;
    ExpectSameAsUnbroken();
    for (const char* name : {"run", "unbroken"}) fs::remove_all(folder.PathOf(name));
  }
}

TEST_F(TrainTest, ARunStoppedBeforeItsFirstStepOrAfterItsLastResumes) {
  ASSERT_EQ(Train("run", {"--stop-after=0"}), 0) << err;
  folder.Write("run/metrics.jsonl", "{\"step\":0,\"loss\":1}\n");
  ASSERT_EQ(Train("run", {"--resume"}), 0) << err;
  fs::remove(folder.PathOf("run/model.safetensors"));
  ASSERT_EQ(Train("run", {"--resume"}), 0) << err;
  ExpectSameAsUnbroken();
}

TEST_F(TrainTest, CtrlCSavesEveryStepThatWasTaken) {
  const pid_t child = StartAndAwait(4);
  kill(child, SIGINT);
  ASSERT_EQ(Finish(child), 1) << err;
  const int64_t steps = Steps();
  EXPECT_TRUE(absl::StrContains(err, absl::StrCat("holds ", steps, " steps"))) << err;
  ExpectSameAsUnbroken({"--stop-after", absl::StrCat(steps)});
}

TEST_F(TrainTest, AKilledRunResumesFromItsLastCheckpointAndIsNeverShared) {
  const pid_t child = StartAndAwait(5);
  ExpectFailure({"--resume"}, 2, "another process is training");
  kill(child, SIGKILL);
  ASSERT_EQ(Finish(child), -SIGKILL);
  const Words stop = {"--stop-after", absl::StrCat(Steps() + 2)};
  // Wherever the kill fell, there is now a later line, half a line and half a checkpoint.
  folder.Write("run/metrics.jsonl", absl::StrCat(folder.Read("run/metrics.jsonl"),
                                                 "{\"step\":", Steps(), ",\"loss\":1}\n{\"st"));
  const std::string partial = folder.Write(absl::StrCat(kCheckpoint, ".7.partial"), "half");
  ASSERT_EQ(Train("run", {"--resume", stop[0], stop[1]}), 0) << err;
  EXPECT_FALSE(absl::StrContains(out, R"("first_step":0,)")) << out;
  EXPECT_FALSE(fs::exists(partial));
  ExpectSameAsUnbroken(stop);
}

TEST_F(TrainTest, AResumeThatWouldChangeTheRunIsRefusedByName) {
  ASSERT_EQ(Train("run", {"--stop-after=5"}), 0) << err;
  Configure("1e-2", "2e-2");
  ExpectFailure({"--resume"}, 2, "training.learning_rate was 0.01 and is now 0.02");
  Configure("cpu_threads = 1", "cpu_threads = 2");
  ExpectFailure({"--resume"}, 2, "training.cpu_threads was 1 and is now 2");
  Configure("n_head = 2", "n_head = 4");
  ExpectFailure({"--resume"}, 2, "model.n_head was 2 and is now 4");
  Configure("max_steps = 10", "max_steps = 12");
  ExpectFailure({"--resume"}, 2, "training.max_steps moves the end");
  Configure("max_steps = 10", "max_steps = 4\nlr_decay_steps = 10");
  ExpectFailure({"--resume"}, 2, "ends the run after 4 steps, and 5 are done");
  folder.Write("other.txt", absl::StrReplaceAll(folder.Read("data.txt"), {{"729", "728"}}));
  Configure("data.txt", "other.txt");
  ExpectFailure({"--resume"}, 2, "other.txt, has other contents");
  EXPECT_EQ(Steps(), 5);

  Configure("max_steps = 10", "max_steps = 12\nlr_decay_steps = 10");
  ASSERT_EQ(Train("run", {"--resume"}), 0) << err;
  ExpectSameAsUnbroken();
}

TEST_F(TrainTest, ANewerOrDamagedCheckpointIsRefused) {
  ASSERT_EQ(Train("run", {"--stop-after=2"}), 0) << err;
  const std::string whole = folder.Read(kCheckpoint);
  folder.Write(kCheckpoint, absl::StrReplaceAll(whole, {{"_version\":1", "_version\":2"}}));
  ExpectFailure({"--resume"}, 2, "it has format version 2");
  folder.Write(kCheckpoint, absl::StrReplaceAll(whole, {{"\"steps\":2", "\"steps\":1"}}));
  ExpectFailure({"--resume"}, 2, "\"record\" fails its checksum");
  std::string flipped = whole;
  flipped[whole.size() / 2] ^= 1;
  folder.Write(kCheckpoint, flipped);
  ExpectFailure({"--resume"}, 2, "fails its checksum");
  folder.Write(kCheckpoint, whole.substr(0, whole.size() / 2));
  ExpectFailure({"--resume"}, 2, "state.safetensors");
  EXPECT_EQ(Steps(), 2);
}

// Its record lacks a setting that came later. Every release must resume it, so it is never
// replaced.
TEST_F(TrainTest, ACheckpointOfFormatOneOpens) {
  const fs::path kept = "tests/tools/training/format_1";
  for (const char* name : {"run.toml", "data.txt"}) {
    fs::remove(folder.PathOf(name));
    fs::copy(kept / name, folder.PathOf(name));
  }
  fs::create_directories(folder.PathOf("run/checkpoint"));
  fs::copy(kept / "state.safetensors", folder.PathOf(kCheckpoint));
  ASSERT_EQ(Train("run", {"--resume"}), 0) << err;
  EXPECT_EQ(Steps(), 3);
  // The last loss of the unbroken run. Another kind of processor rounds in another way.
  EXPECT_NEAR(std::stod(out.substr(out.find("\"loss\":") + 7)), 4.44692, 1e-4);
}

TEST_F(TrainTest, ARunThatTheFirstReleaseSavedResumesAsIfUnbroken) {
  fs::remove(folder.PathOf("run.toml"));
  fs::remove(folder.PathOf("data.txt"));
  fs::copy("tests/tools/training/release_0_1", folder.path(), fs::copy_options::recursive);
  const std::string before = folder.Read("stopped/metrics.jsonl");
  const std::string weights = folder.Read("stopped/model.safetensors");
  ASSERT_EQ(Train("stopped", {"--resume"}), 0) << err;
  EXPECT_EQ(nlohmann::json::parse(out)["first_step"], 3);
  EXPECT_TRUE(folder.Read("stopped/metrics.jsonl").starts_with(before));
  EXPECT_TRUE(folder.Read("stopped/model.safetensors") != weights);

  const auto lines = [&](std::string_view name) -> std::vector<std::string> {
    return absl::StrSplit(folder.Read(name), '\n', absl::SkipEmpty());
  };
  const std::vector<std::string> resumed = lines("stopped/metrics.jsonl");
  const std::vector<std::string> unbroken = lines("unbroken/metrics.jsonl");
  ASSERT_EQ(unbroken.size(), 8);
  ASSERT_EQ(resumed.size(), 8);
  for (size_t step = 0; step < resumed.size(); ++step) {
    const nlohmann::json got = nlohmann::json::parse(resumed[step]);
    const nlohmann::json expected = nlohmann::json::parse(unbroken[step]);
    // The match is not exact because another kind of processor rounds in another way.
    for (const char* key : {"step", "tokens", "learning_rate", "loss", "grad_norm"}) {
      EXPECT_NEAR(got[key].get<double>(), expected[key].get<double>(), 1e-4)
          << key << " of step " << step;
    }
  }
}

TEST_F(TrainTest, EpochsEndWithAShortStep) {
  folder.Write("data.txt", std::string(7 * 16 + 1, 'a'));
  folder.Write("run.toml", absl::StrReplaceAll(kConfig, {{"max_steps = 10", "epochs = 1"},
                                                         {"bucketed", "sequential"},
                                                         {"ity = 0.5", "ity = 0"}}));
  ASSERT_EQ(Train("run"), 0) << err;
  const std::string metrics = folder.Read("run/metrics.jsonl");
  EXPECT_TRUE(absl::StrContains(metrics, "\"tokens\":96}\n{\"step\":1,")) << metrics;
  EXPECT_TRUE(metrics.ends_with("\"tokens\":16}\n")) << metrics;
  EXPECT_EQ(Steps(), 2);
}

TEST_F(TrainTest, ALossThatIsNotFiniteStopsTheRunAndKeepsItsSteps) {
  Configure("1e-2", "1e30");
  EXPECT_EQ(Train("run"), 1) << err;
  EXPECT_GT(Steps(), 0);
  EXPECT_TRUE(absl::StrContains(err, absl::StrCat("holds ", Steps(), " step"))) << err;
  EXPECT_TRUE(absl::StrContains(err, "start a new run")) << err;
}

TEST_F(TrainTest, NothingIsOverwritten) {
  folder.Write("run/config.json", "mine");
  ExpectFailure({}, 2, "already holds config.json");
  ExpectFailure({"--resume"}, 2, "no run to resume");
  EXPECT_EQ(folder.Read("run/config.json"), "mine");
  fs::remove(folder.PathOf("run/config.json"));
  ASSERT_EQ(Train("run", {"--stop-after=1"}), 0) << err;
  ExpectFailure({}, 2, "already holds a run");
  EXPECT_EQ(Steps(), 1);
}

TEST_F(TrainTest, TheSmallestBudgetThatItNamesWorks) {
  for (const std::string offload : {"", "weights = 'device'\nactivations = 'keep'\n"}) {
    folder.Write("run.toml", absl::StrReplaceAll(absl::StrCat(kConfig, "[offload]\n", offload),
                                                 {{"n_embd = 16", "n_embd = 128"}}));
    ExpectFailure({"--budget=1KiB"}, 3, "budget 1 KiB is too small: ");
    constexpr std::string_view kBefore = " Use --budget ";
    ASSERT_TRUE(absl::StrContains(err, kBefore) && err.ends_with(".\n")) << err;
    const int64_t smallest = std::stoll(err.substr(err.find(kBefore) + kBefore.size()));
    ExpectFailure({absl::StrCat("--budget=", smallest - 1)}, 3, absl::StrCat(kBefore, smallest));
    EXPECT_EQ(Train("run", {absl::StrCat("--budget=", smallest), "--stop-after=2"}), 0) << err;
    fs::remove_all(folder.PathOf("run"));
  }
}

TEST_F(TrainTest, BadInputLeavesNoFolder) {
  ExpectFailure({"--budget=1KiB"}, 3, "budget");
  ExpectFailure({"--stop-after=-1"}, 2, "--stop-after");
  Configure("batch_size", "batchsize");
  ExpectFailure({}, 2, "run.toml:12: there is no key");
  Configure("sequence_length = 16", "sequence_length = 17");
  ExpectFailure({}, 2, "run.toml:9: data.sequence_length: 17 is more than");
  Configure("vocab_size = 256", "vocab_size = 110");
  ExpectFailure({}, 2, "offset 4");
  Configure("[data]", "[offload]\nspill_dir = 'absent'\n[data]");
  ExpectFailure({}, 2, "run.toml:8: offload.spill_dir");
  Configure("data.txt", "absent.txt");
  ExpectFailure({}, 2, "absent.txt");
  EXPECT_FALSE(fs::exists(folder.PathOf("run")));
}

TEST_F(TrainTest, TheSecondExecutableIsFoundThroughALinkOrNamed) {
  const fs::path real = fs::canonical(command);
  fs::create_symlink(real, command = folder.PathOf("link"));
  EXPECT_EQ(Train("linked", {"--stop-after=1"}), 0) << err;
  fs::copy(real, command = folder.PathOf("copy"));
  ExpectFailure({}, 1, "tidegate-training, which cannot be run");
}

}  // namespace
}  // namespace tidegate::test
