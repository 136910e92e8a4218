// Runs the `tidegate` executable as a user or a script would.

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "absl/strings/match.h"
#include "gtest/gtest.h"
#include "nlohmann/json.hpp"
#include "tidegate/tests/offload/files.h"
#include "tidegate/tests/tools/process_fixture.h"

namespace tidegate::test {
namespace {

class CommandTest : public ProcessFixture {
 protected:
  pid_t Start(Words words, int output = -1, int errors = -1) {
    words.insert(words.begin(), "tools/tidegate");
    return Spawn(words, output, errors);
  }

  int Run(const Words& words) { return Finish(Start(words)); }

  void ExpectFailure(const Words& words, int status, std::string_view cause) {
    EXPECT_EQ(Run(words), status) << err;
    EXPECT_EQ(out, "");
    EXPECT_TRUE(absl::StrContains(err, cause)) << err;
  }

  const std::string model =
      folder.Write("model.safetensors",
                   Safetensors({{"h.0.w", "123456789"}, {R"(\"\u001b[2J\u009b\u00e9)", ""}}));
  const std::string trace =
      folder.Write("trace.csv", "id,lower,upper,size\n0,0,2,1000\n1,1,3,24\n");
};

TEST_F(CommandTest, StreamPrintsOneJsonObjectAndNothingElse) {
  ASSERT_EQ(
      Run({"stream", folder.path(), "--json", "--device=host", "--budget", "2m", "--passes", "3"}),
      0)
      << err;
  EXPECT_FALSE(absl::StrContains(err, "%")) << err;
  const nlohmann::json json = nlohmann::json::parse(out);
  // The check value in the definition of CRC-32.
  EXPECT_EQ(json["tensors"], (nlohmann::json{{"h.0.w", 0xcbf43926}, {"\"\x1b[2J\u009b\u00e9", 0}}));
  EXPECT_EQ(json["bytes"], 9);
  EXPECT_EQ(json["moved_bytes"], 9);  // It fits, so it is loaded once.
  EXPECT_EQ(json["peak_device_bytes"], 2 << 20);
  EXPECT_GT(json["peak_host_bytes"], 0);
  EXPECT_GT(json["seconds"], 0);
}

TEST_F(CommandTest, TheTimelineShowsLoadsAndLayers) {
  ASSERT_EQ(Run({"stream", model, "--device=host", "--trace", folder.PathOf("t.json"), "--snapshot",
                 folder.PathOf("m.pickle")}),
            0)
      << err;
  const nlohmann::json timeline = nlohmann::json::parse(folder.Read("t.json"));
  std::set<std::string> names;
  for (const nlohmann::json& event : timeline["traceEvents"]) names.insert(event["name"]);
  for (const char* name : {"load h.0.w", "h.0", "device bytes"})
    EXPECT_TRUE(names.contains(name)) << name;
  EXPECT_TRUE(absl::StrContains(folder.Read("m.pickle"), "h.0.w"));
}

TEST_F(CommandTest, ARunThatDoesNotFitStillLeavesItsTimeline) {
  const std::string big =
      folder.Write("big.csv", "id,lower,upper,size\n0,0,2,1000\n1,1,3,9000000\n");
  ExpectFailure({"replay", big, "--device=host", "--budget=2m", "--trace", folder.PathOf("t.json")},
                3, "too small");
  EXPECT_TRUE(absl::StrContains(folder.Read("t.json"), R"("live":1000)"));
}

TEST_F(CommandTest, ATimelineNeverReplacesTheInputAndABadPathIsRefused) {
  const std::string before = folder.Read("trace.csv");
  ExpectFailure({"replay", trace, "--trace", folder.PathOf("./trace.csv")}, 2, "uses that file");
  ExpectFailure({"stream", folder.path(), "--snapshot", model}, 2, "name of a checkpoint");
  ExpectFailure({"replay", trace, "--trace", folder.PathOf("no/t.json")}, 2, "No such file");
  ExpectFailure({"replay", trace, "--trace", folder.path()}, 2, "not a regular file");
  ExpectFailure({"replay", trace, "--trace", ""}, 2, "empty");
  ExpectFailure({"replay", trace, "--trace", "--json"}, 2, "--trace: it needs a value");
  ExpectFailure({"stream", model, "--trace", folder.PathOf("config.json")}, 2, "of a checkpoint");
  ExpectFailure({"replay", trace, "--save-csv=same", "--trace=same"}, 2, "uses that file");
  std::filesystem::create_symlink("/proc/self/fd/1", folder.PathOf("stdout"));
  for (const char* flag : {"--trace", "--save-csv"}) {
    ExpectFailure({"replay", trace, flag, folder.PathOf("stdout")}, 2, "link to an open one");
  }
  ExpectFailure({"replay", trace, "--trace=same", "--snapshot=./same"}, 2, "a file each");
  EXPECT_EQ(folder.Read("trace.csv"), before);
}

TEST_F(CommandTest, PlanForetellsWhatStreamDoes) {
  std::vector<TestTensor> tensors(8, {.bytes = std::string(2 << 20, 'x')});
  for (size_t i = 0; i < tensors.size(); ++i) tensors[i].name = "h." + std::to_string(i) + ".w";
  const std::string path = folder.Write("eight.safetensors", Safetensors(tensors));
  ASSERT_EQ(Run({"plan", path, "--json", "--device=host", "--budget=12m"}), 0) << err;
  const nlohmann::json plan = nlohmann::json::parse(out);
  EXPECT_EQ(plan["smallest_budget_bytes"], 2 << 20);
  EXPECT_EQ(plan["resident"].size(), 4);
  EXPECT_EQ(plan["streamed"].size(), 4);
  EXPECT_EQ(plan["moved_bytes_per_pass"], 8 << 20);

  ASSERT_EQ(Run({"stream", path, "--json", "--device=host", "--budget=12m", "--passes=3"}), 0);
  const nlohmann::json stream = nlohmann::json::parse(out);
  EXPECT_EQ(stream["smallest_budget_bytes"], plan["smallest_budget_bytes"]);
  EXPECT_EQ(stream["moved_bytes"], (16 + 8 + 8) << 20);
  ExpectFailure({"plan", path, "--device=host", "--budget=1m"}, 3,
                "2 MiB (2097152 bytes). Use --budget 2097152.");
}

TEST_F(CommandTest, PlanTakesAnyBudgetAndAnEmptyModel) {
  ASSERT_EQ(Run({"plan", model, "--budget=500000GiB"}), 0) << err;
  EXPECT_TRUE(absl::StrContains(out, "more than this device has")) << out;
  EXPECT_TRUE(absl::StrContains(out, "nothing: it all fits")) << out;
  EXPECT_FALSE(absl::StrContains(out, "\x1b")) << out;
  ASSERT_EQ(Run({"plan", folder.Write("none.safetensors", Safetensors({})), "--json"}), 0) << err;
  EXPECT_EQ(nlohmann::json::parse(out)["smallest_budget_bytes"], 0);
  ExpectFailure({"plan", trace}, 2, trace + ": not a safetensors file");
}

TEST_F(CommandTest, ReplayPrintsItsFigures) {
  ASSERT_EQ(Run({"replay", "--verify", "--json", "--device", "host", "--", trace}), 0) << err;
  const nlohmann::json json = nlohmann::json::parse(out);
  EXPECT_EQ(json["allocations"], 2);
  EXPECT_EQ(json["peak_live_bytes"], 1024);
  EXPECT_EQ(json["peak_reserved_bytes"], 2 << 20);
  EXPECT_GT(json["ns_per_pair"], 0);
  EXPECT_GT(json["driver_calls"], 0);
}

TEST_F(CommandTest, EverySubcommandRunsUnderTheChecker) {
  const std::string streams = folder.Write(
      "streams.csv", "id,lower,upper,size,stream,used_on\n0,0,1,999,a,b\n1,1,2,999,a,b\n");
  for (Words words :
       {Words{"stream", model}, {"replay", streams}, {"replay", streams, "--verify"}}) {
    words.insert(words.end(), {"--json", "--passes=20", "--budget=2m"});
    ASSERT_EQ(Run(words), 0) << err;
    EXPECT_EQ(nlohmann::json::parse(out)["checked"], false);
    words.emplace_back("--check");
    ASSERT_EQ(Run(words), 0) << err;
    EXPECT_EQ(nlohmann::json::parse(out)["checked"], true);
  }
}

TEST_F(CommandTest, EmptyInputsGiveZeros) {
  ASSERT_EQ(
      Run({"replay", folder.Write("none.csv", "id,lower,upper,size\n"), "--verify", "--json"}), 0)
      << err;
  EXPECT_EQ(nlohmann::json::parse(out)["ns_per_pair"], 0);
  ASSERT_EQ(Run({"stream", folder.Write("none.safetensors", Safetensors({})), "--json"}), 0) << err;
  EXPECT_EQ(nlohmann::json::parse(out)["tensors"], nlohmann::json::object());
}

TEST_F(CommandTest, SummaryNamesTheDeviceThatAutoChose) {
  for (const Words& words : {Words{"stream", model}, Words{"replay", trace}}) {
    ASSERT_EQ(Run(words), 0) << err;
    EXPECT_TRUE(out.starts_with("device    host") || out.starts_with("device    cuda:0")) << out;
  }
}

TEST_F(CommandTest, PrintsHelpAndVersion) {
  EXPECT_EQ(Run({"--version"}), 0);
  EXPECT_EQ(out, "tidegate 0.1.0\n");
  EXPECT_EQ(Run({"plan", "--version"}), 0);
  EXPECT_EQ(out, "tidegate 0.1.0\n");
  EXPECT_EQ(Run({"--help"}), 0);
  EXPECT_TRUE(absl::StrContains(out, "Run an allocation trace")) << out;
  EXPECT_EQ(Run({"replay", "--help"}), 0);
  EXPECT_TRUE(absl::StrContains(out, "--verify")) << out;
  EXPECT_EQ(Run({"help", "stream"}), 0);
  EXPECT_TRUE(absl::StrContains(out, "Usage: tidegate stream MODEL")) << out;
  ExpectFailure({"help", "steam"}, 2, "is not a command");
}

TEST_F(CommandTest, SummarySuitsOneLayerAndNone) {
  ASSERT_EQ(Run({"stream", folder.Write("one.safetensors", Safetensors({{"w", "1"}}))}), 0) << err;
  EXPECT_TRUE(absl::StrContains(out, "1 tensor in 1 layer\n")) << out;
  EXPECT_TRUE(absl::StrContains(out, "none: there is only one layer")) << out;
  ASSERT_EQ(Run({"stream", folder.Write("none.safetensors", Safetensors({}))}), 0) << err;
  EXPECT_TRUE(absl::StrContains(out, "none: there is nothing to load")) << out;
}

TEST_F(CommandTest, ReplayWaitsForTheWriterOfANamedPipe) {
  const std::string path = folder.PathOf("pipe");
  ASSERT_EQ(mkfifo(path.c_str(), 0600), 0);
  const pid_t child = Start({"replay", path});
  // This open succeeds only once the reader is there.
  int writer = -1;
  while ((writer = open(path.c_str(), O_WRONLY | O_NONBLOCK | O_CLOEXEC)) < 0) {
    ASSERT_EQ(waitpid(child, nullptr, WNOHANG), 0) << folder.Read("err");
    std::this_thread::yield();
  }
  const std::string text = folder.Read("trace.csv");
  EXPECT_EQ(write(writer, text.data(), text.size()), std::ssize(text));
  close(writer);
  EXPECT_EQ(Finish(child), 0) << err;
  EXPECT_TRUE(absl::StrContains(out, "2 allocations on 1 stream\n")) << out;
}

TEST_F(CommandTest, ReplayRefusesAForeignFileByItsStart) {
  // Both are sparse, and too large to be read to the end.
  for (const std::string& path : {model, trace}) std::filesystem::resize_file(path, 2ULL << 30U);
  ExpectFailure({"replay", model}, 2, "A trace is a CSV file");
  ExpectFailure({"replay", trace}, 2, "larger than the limit");
}

TEST_F(CommandTest, BadUsageIsStatusTwo) {
  ExpectFailure({}, 2, "--help");
  ExpectFailure({"steam"}, 2, "\"steam\" is not a command");
  ExpectFailure({"stream"}, 2, "MODEL is required");
  ExpectFailure({"stream", model, model}, 2, "not expected: " + model);
  ExpectFailure({"stream", model, "--verify"}, 2, "not expected: --verify");
  ExpectFailure({"stream", model, "--budget"}, 2, "--budget: 1 required SIZE missing");
  ExpectFailure({"stream", model, "--budget", "-1"}, 2, "not a size");
  ExpectFailure({"stream", model, "--passes", "0"}, 2, "--passes");
  ExpectFailure({"stream", model, "--json=no"}, 2, "--json: it takes no value");
  ExpectFailure({"stream", model, "--device", "tpu"}, 2, "tpu");
  ExpectFailure({"stream", model, "--trace="}, 2, "--trace");
  ExpectFailure({"stream", ""}, 2, "MODEL");
  ExpectFailure({"--json", "stream", model}, 2, "options go after the command");
  ExpectFailure({"stream", model, "plan", model}, 2, "See `tidegate stream --help`");
}

TEST_F(CommandTest, TheLastOfARepeatedOptionCountsAndNumbersAreDecimal) {
  ASSERT_EQ(
      Run({"replay", trace, "--budget=1", "--budget=2m", "--check", "--check", "--passes=010"}), 0)
      << err;
  EXPECT_TRUE(absl::StrContains(out, "in pass 10\n")) << out;
}

TEST_F(CommandTest, AnInputMayBeNamedLikeACommandOrAnOption) {
  ExpectFailure({"replay", "plan"}, 2, "plan: No such file");
  ExpectFailure({"replay", "--", "--json"}, 2, "--json: No such file");
}

TEST_F(CommandTest, BadInputIsStatusTwoAndNamesTheFile) {
  ExpectFailure({"stream", trace, "--json"}, 2, trace + ": not a safetensors file");
  ExpectFailure({"replay", model, "--json"}, 2, model + ": line 1");
  ExpectFailure({"stream", folder.PathOf("absent")}, 2, "absent: No such file");
}

TEST_F(CommandTest, SmallBudgetIsStatusThreeWithTheSmallestThatWorks) {
  ExpectFailure({"stream", model, "--device=host", "--budget=1MiB"}, 3,
                "2 MiB (2097152 bytes). Use --budget 2097152.");
  ExpectFailure({"stream", model, "--device=host", "--budget=2097151"}, 3, "budget 2097151 B is");
  ExpectFailure({"replay", trace, "--device=host", "--budget=0"}, 3,
                "2 MiB (2097152 bytes). Use --budget 2097152.");
  ExpectFailure(
      {"replay", folder.Write("huge.csv", "id,lower,upper,size\n0,0,1,1000000000000000\n")}, 3,
      "does not fit");
}

TEST_F(CommandTest, TheHostReplaysMoreThanItsMemory) {
  const std::string large = folder.Write("large.csv", "id,lower,upper,size\n0,0,1,1000000000000\n");
  ASSERT_EQ(Run({"replay", large, "--device=host", "--json"}), 0) << err;
  EXPECT_EQ(nlohmann::json::parse(out)["peak_live_bytes"], 1'000'000'000'000);
}

TEST_F(CommandTest, ACompressedTraceIsNamedAsOne) {
  ExpectFailure({"replay", folder.Write("m.pickle.gz", "\x1f\x8b\x08 and so on")}, 2, "Unpack it");
}

TEST_F(CommandTest, NamesCannotControlTheTerminal) {
  const std::string path = folder.Write("\x1b[2J\xc2\x9b\xff\u00e9", Safetensors({}));
  const std::string shown = "\\x1b[2J\\xc2\\x9b\\xff\u00e9";
  ASSERT_EQ(Run({"stream", path}), 0) << err;
  EXPECT_TRUE(absl::StrContains(out, shown)) << out;
  ExpectFailure({"replay", path}, 2, shown);
}

TEST_F(CommandTest, ClosedPipeIsStatusOne) {
  std::array<int, 2> ends{};
  ASSERT_EQ(pipe2(ends.data(), O_CLOEXEC), 0);
  close(ends[0]);
  EXPECT_EQ(Finish(Start({"stream", model, "--json"}, ends[1])), 1);
  EXPECT_TRUE(absl::StrContains(err, "cannot write to standard output")) << err;
  close(ends[1]);
}

TEST_F(CommandTest, ShowsProgressOnATerminalAndCtrlCIsStatusOne) {
  const int terminal = posix_openpt(O_RDWR | O_NOCTTY | O_CLOEXEC);
  std::array<char, 256> text{};
  if (terminal < 0 || unlockpt(terminal) != 0 ||
      ptsname_r(terminal, text.data(), text.size()) != 0) {
    GTEST_SKIP() << "this system has no pseudo-terminals";
  }
  const int screen = open(text.data(), O_WRONLY | O_NOCTTY | O_CLOEXEC);
  ASSERT_GE(screen, 0);
  const pid_t child = Start({"stream", model, "--passes", "1000000"}, -1, screen);
  close(screen);
  std::string shown;
  for (ssize_t count = 0;
       !absl::StrContains(shown, "%") && (count = read(terminal, text.data(), text.size())) > 0;) {
    shown.append(text.data(), count);
  }
  kill(child, SIGINT);
  EXPECT_EQ(Finish(child), 1);
  EXPECT_TRUE(absl::StrContains(shown, "streaming [")) << shown;
  close(terminal);
}

}  // namespace
}  // namespace tidegate::test
