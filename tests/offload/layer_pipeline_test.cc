#include "tidegate/offload/layer_pipeline.h"

#include <memory>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "gtest/gtest.h"
#include "tidegate/runtime/runtime.h"
#include "tidegate/tests/support/gate.h"
#include "tidegate/tests/support/status_matchers.h"

namespace tidegate::test {
namespace {

class LayerPipelineTest : public testing::Test {
 protected:
  // Logs its call, keeps a point after it, and fails if it is the call named by `failing`.
  LayerFunctions::Function Logged(std::string_view kind, std::vector<Point>& points) {
    return [this, kind, &points](size_t layer, const Stream& stream) {
      const std::string call = absl::StrCat(kind, layer);
      absl::StrAppend(&log, call, " ");
      EXPECT_EQ(stream, kind == "c" ? options.compute_stream : options.load_stream);
      if (kind == "c") {
        EXPECT_TRUE(sync.IsOrdered(loads[layer], stream)) << call;
      }
      if (kind == "u") {
        EXPECT_TRUE(sync.IsOrdered(computes[layer], stream)) << call;
      }
      points.push_back(Must(sync.Record(stream)));
      return call == failing ? absl::InternalError(call) : absl::OkStatus();
    };
  }

  absl::Status Run(size_t layers) {
    log.clear();
    loads = computes = unloads = {};
    return RunLayerPipeline(
        sync, layers, {Logged("l", loads), Logged("c", computes), Logged("u", unloads)}, options);
  }

  std::unique_ptr<Runtime> runtime = Must(Runtime::Open("host"));
  SyncManager& sync = runtime->sync();
  LayerPipelineOptions options{Must(runtime->NewStream("load")),
                               Must(runtime->NewStream("compute"))};
  std::string log;
  std::string failing;
  std::vector<Point> loads;
  std::vector<Point> computes;
  std::vector<Point> unloads;
};

TEST_F(LayerPipelineTest, OrdersHeldStreamsAndLoadsAtMostTwoLayers) {
  const Gate gate(runtime->backend(), options.load_stream.handle());
  ASSERT_OK(Run(4));
  EXPECT_EQ(log, "l0 c0 l1 c1 u0 l2 c2 u1 l3 c3 u2 u3 ");
}

TEST_F(LayerPipelineTest, NextLoadFinishesWhileComputeIsHeld) {
  const Gate gate(runtime->backend(), options.compute_stream.handle());
  ASSERT_OK(Run(3));
  EXPECT_OK(sync.HostWait(loads[1], absl::Seconds(30)));
  EXPECT_FALSE(Must(sync.Query(loads[2])));
}

TEST_F(LayerPipelineTest, OneAtATimeUnloadsBeforeItLoads) {
  options.one_at_a_time = true;
  const Gate gate(runtime->backend(), options.compute_stream.handle());
  ASSERT_OK(Run(3));
  EXPECT_EQ(log, "l0 c0 u0 l1 c1 u1 l2 c2 u2 ");
}

TEST_F(LayerPipelineTest, RunsNoneOrOneLayer) {
  ASSERT_OK(Run(0));
  EXPECT_EQ(log, "");
  ASSERT_OK(Run(1));
  EXPECT_EQ(log, "l0 c0 u0 ");
}

TEST_F(LayerPipelineTest, FailureUnloadsWhateverWasLoaded) {
  const Gate gate(runtime->backend(), options.compute_stream.handle());
  for (const auto& [call, calls] :
       {std::pair("l0", "l0 "), std::pair("l2", "l0 c0 l1 c1 u0 l2 u1 "),
        std::pair("c1", "l0 c0 l1 c1 u0 u1 "), std::pair("u0", "l0 c0 l1 c1 u0 u1 ")}) {
    failing = call;
    EXPECT_ERROR(Run(4), kInternal, call);
    EXPECT_EQ(log, calls);
  }
}

TEST_F(LayerPipelineTest, RefusesAMissingFunctionOrStream) {
  EXPECT_ERROR(RunLayerPipeline(sync, 1, {}, options), kInvalidArgument, "functions");
  options.compute_stream = Stream();
  EXPECT_FALSE(Run(1).ok());
  EXPECT_EQ(log, "");
}

}  // namespace
}  // namespace tidegate::test
