// The tracer, judged by the files that it writes.

#include "tidegate/device/trace/tracer.h"

#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cmath>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "gtest/gtest.h"
#include "nlohmann/json.hpp"
#include "tidegate/device/forwarding_backend.h"
#include "tidegate/device/host/host_backend.h"
#include "tidegate/device/trace/span.h"
#include "tidegate/runtime/runtime.h"
#include "tidegate/tests/device/conformance.h"
#include "tidegate/tests/offload/files.h"
#include "tidegate/tests/support/gate.h"
#include "tidegate/tests/support/status_matchers.h"

namespace tidegate::test {
namespace {

using nlohmann::json;

auto Subjects() {
  const auto open = []() -> absl::StatusOr<std::shared_ptr<Backend>> {
    return Tracer().Wrap(Must(OpenHostBackend({.devices = 2})));
  };
  return testing::Values(Subject{.name = "OverHost", .open = open});
}

INSTANTIATE_TEST_SUITE_P(Tracer, BackendTest, Subjects(), testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(Tracer, GatedBackendTest, Subjects(), testing::PrintToStringParamName());

int64_t Nanoseconds(const json& microseconds) {
  return std::llround(microseconds.get<double>() * 1e3);
}
int64_t BeginOf(const json& event) { return Nanoseconds(event["ts"]); }
int64_t EndOf(const json& slice) { return BeginOf(slice) + Nanoseconds(slice["dur"]); }
bool Holds(const json& slice, const json& event) {
  return slice["tid"] == event["tid"] && BeginOf(slice) <= BeginOf(event) &&
         BeginOf(event) < EndOf(slice);
}

// As a stream does while it captures a graph.
class RefusesHostFunctions final : public ForwardingBackend {
 public:
  RefusesHostFunctions() : ForwardingBackend(Must(OpenHostBackend())) {}

 protected:
  absl::Status Around(Call call, absl::FunctionRef<absl::Status()> forward) override {
    return call == Call::kRunOnHost ? absl::FailedPreconditionError("capturing") : forward();
  }
};

class TracerTest : public testing::Test {
 protected:
  void Read(const Tracer& from) {
    ASSERT_OK(from.WriteTrace(folder.PathOf("trace.json")));
    file = json::parse(folder.Read("trace.json"));
  }

  std::vector<json> All(std::string_view phase, std::string_view name) const {
    std::vector<json> found;
    for (const json& event : file["traceEvents"]) {
      if (event["ph"] == phase && event["name"] == name) found.push_back(event);
    }
    return found;
  }

  json One(std::string_view phase, std::string_view name) const {
    const std::vector<json> found = All(phase, name);
    EXPECT_EQ(found.size(), 1) << name;
    return found.at(0);
  }

  std::string TrackOf(const json& event) const {
    for (const json& track : All("M", "thread_name")) {
      if (track["tid"] == event["tid"]) return track["args"]["name"];
    }
    return "";
  }

  ScratchFolder folder;
  json file;
  const Tracer tracer;
  std::unique_ptr<Runtime> runtime = Must(
      Runtime::Open("host", {.granule = 4_KiB,
                             .check = true,
                             .checker = {[](const Race& race) { ADD_FAILURE() << race.message; }},
                             .tracer = tracer}));
  Backend& backend = runtime->backend();
  SyncManager& sync = runtime->sync();
  Pool& pool = runtime->pool();
  const Stream a = Must(runtime->NewStream("a"));
  const Stream b = Must(runtime->NewStream("b"));
};

TEST_F(TracerTest, WorkIsDrawnWhenItRanWithAnArrowForTheWait) {
  const Allocation block = Must(pool.Allocate(1000_B, a, {.label = "weights"}));
  std::array<std::byte, 1000> host{};
  Gate gate(backend, a.handle());
  ASSERT_OK(backend.Copy(a.handle(), block.data(), host.data(), 1000_B));
  ASSERT_OK(sync.Wait(b, Must(sync.Record(a))));
  {
    const TraceSpan span(backend, b.handle(), "layer");
    ASSERT_OK(backend.Fill(b.handle(), block.data(), std::byte{1}, 1000_B));
  }
  {
    const TraceSpan span(backend, std::nullopt, "held");
    Read(*runtime->tracer());
    EXPECT_TRUE(All("X", "copy weights").empty());
  }
  gate.Open();
  ASSERT_OK(sync.HostWait(b));
  Read(tracer);

  const json copy = One("X", "copy weights");
  const json wait = One("X", "wait for a");
  const json layer = One("X", "layer");
  EXPECT_EQ(TrackOf(copy), "a");
  EXPECT_EQ(TrackOf(layer), "b");
  EXPECT_EQ(TrackOf(One("X", "held")), "main thread");
  EXPECT_EQ(copy["args"]["bytes"], 1000);
  EXPECT_LE(EndOf(One("X", "held")), BeginOf(copy));
  EXPECT_LE(EndOf(copy), EndOf(wait));
  EXPECT_LE(EndOf(wait), BeginOf(layer));
  EXPECT_TRUE(Holds(layer, One("X", "fill weights")));
  const json tail = One("s", "wait");
  const json head = One("f", "wait");
  EXPECT_EQ(tail["id"], head["id"]);
  EXPECT_EQ(TrackOf(tail), "a");
  EXPECT_GE(BeginOf(tail), EndOf(copy));
  EXPECT_TRUE(Holds(One("X", "event"), tail));
  EXPECT_TRUE(Holds(wait, head));
  EXPECT_TRUE(Holds(One("X", "resume"), head));
}

TEST_F(TracerTest, AFreeIsPendingUntilTheOtherStreamIsDone) {
  const Allocation block = Must(pool.Allocate(1000_B, a));
  ASSERT_OK(pool.Use(block, b));
  Gate gate(backend, b.handle());
  ASSERT_OK(pool.Free(block));
  Read(tracer);
  EXPECT_EQ(All("C", "device bytes").back()["args"]["pending"], 1000);
  gate.Open();
  ASSERT_OK(sync.HostWait(b));
  EXPECT_EQ(pool.stats().pending, 0_B);
  Read(tracer);
  EXPECT_EQ(All("C", "device bytes").back()["args"]["pending"], 0);
  runtime.reset();
  Read(tracer);

  std::vector<std::array<int, 3>> levels;
  for (const json& counter : All("C", "device bytes")) {
    const json& bytes = counter["args"];
    levels.push_back({bytes["live"], bytes["pending"], bytes["reserved"]});
  }
  EXPECT_EQ(levels, (std::vector<std::array<int, 3>>{
                        {0, 0, 4096}, {1000, 0, 4096}, {0, 1000, 4096}, {0, 0, 4096}, {0, 0, 0}}));
}

TEST_F(TracerTest, LabelsComeOutAsText) {
  const std::string label("\"},<b>\\\n\x1b\0é", 12);
  const Stream odd = Must(runtime->NewStream("<i>\"\xff"));
  {
    const TraceSpan span(backend, odd.handle(), label);
  }
  ASSERT_OK(sync.HostWait(odd));
  Read(tracer);
  EXPECT_EQ(TrackOf(One("X", label)), "<i>\"\uFFFD");
}

TEST_F(TracerTest, SpansThatCrossGetATrackEach) {
  auto first = std::make_unique<TraceSpan>(backend, std::nullopt, "first");
  const TraceSpan second(backend, std::nullopt, "second");
  first.reset();
  Read(tracer);
  EXPECT_EQ(TrackOf(One("X", "first")), "main thread");
  EXPECT_EQ(TrackOf(One("X", "second")), "main thread (2)");
  EXPECT_EQ(One("X", "second")["args"]["unfinished"], true);
}

TEST_F(TracerTest, WorkOnAStreamThatCannotBeTimedStillRunsAndIsMarked) {
  const auto inner = std::make_shared<RefusesHostFunctions>();
  const auto other = Must(Runtime::Open(DeviceChoice{inner}, {.tracer = tracer}));
  const StreamHandle handle = Must(inner->CreateStream(0, "theirs"));
  const Stream foreign = Must(other->sync().ImportStream(handle, Import::kLazy));
  const std::byte from{7};
  std::byte to{};
  ASSERT_OK(other->backend().Copy(handle, &to, &from, 1_B));
  ASSERT_OK(other->sync().HostWait(foreign));
  EXPECT_EQ(to, from);
  Read(tracer);
  EXPECT_EQ(One("X", "copy")["args"]["untimed"], true);
  EXPECT_TRUE(TrackOf(One("X", "copy")).starts_with("imported stream"));
}

TEST_F(TracerTest, ItStopsAtItsLimitAndSaysSo) {
  std::string warning;
  const Tracer small({.limit = 16_KiB, .warn = [&](std::string_view text) { warning = text; }});
  const std::shared_ptr<Backend> wrapped = small.Wrap(Must(OpenHostBackend()));
  for (int i = 0; i < 10'000; ++i) const TraceSpan span(*wrapped, std::nullopt, "step");
  Read(small);
  EXPECT_GT(All("X", "step").size(), 10);
  EXPECT_LT(All("X", "step").size(), 200);
  EXPECT_EQ(All("i", "the tracer reached its limit").size(), 1);
  EXPECT_EQ(file["otherData"]["truncated"], true);
  EXPECT_TRUE(absl::StrContains(warning, absl::StrCat("limit of ", 16_KiB))) << warning;
}

TEST_F(TracerTest, TheSnapshotHasTheLabels) {
  ASSERT_OK(pool.Free(Must(pool.Allocate(1000_B, a, {.label = "the weights"}))));
  ASSERT_OK(tracer.WriteSnapshot(folder.PathOf("memory.pickle")));
  for (const char* text : {"the weights", "free_requested", "free_completed"})
    EXPECT_TRUE(absl::StrContains(folder.Read("memory.pickle"), text)) << text;
}

TEST_F(TracerTest, AnErrorNamesTheFile) {
  const absl::Status status = tracer.WriteTrace(folder.PathOf("missing/trace.json"));
  EXPECT_TRUE(absl::StrContains(status.message(), "missing/trace.json")) << status;
}

TEST_F(TracerTest, TheChildOfAForkCannotWrite) {
  const pid_t child = fork();
  if (child == 0) {
    {
      const TraceSpan span(backend, a.handle(), "in the child");
    }
    _exit(absl::IsFailedPrecondition(tracer.WriteTrace(folder.PathOf("child.json"))) ? 0 : 1);
  }
  int status = -1;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
}

}  // namespace
}  // namespace tidegate::test
