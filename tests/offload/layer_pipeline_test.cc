#include "tidegate/offload/layer_pipeline.h"

#include <array>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "gtest/gtest.h"
#include "tidegate/device/sim/sim_backend.h"
#include "tidegate/runtime/runtime.h"
#include "tidegate/tests/fake_cuda/fake_cuda.h"
#include "tidegate/tests/offload/scoped_variable.h"
#include "tidegate/tests/support/gate.h"
#include "tidegate/tests/support/status_matchers.h"

namespace tidegate::test {
namespace {

class LayerPipelineTest : public testing::Test {
 protected:
  // Logs its call, keeps a point after it, and fails if it is the call named by `failing`.
  LayerFunctions::Function Logged(std::string_view kind, std::map<size_t, Point>& points) {
    return [this, kind, &points](size_t layer, const Stream& stream) {
      const std::string call = absl::StrCat(kind, layer);
      absl::StrAppend(&log, call, " ");
      EXPECT_EQ(stream, kind == "c" ? options.compute_stream : options.load_stream);
      if (kind == "c" && loads.contains(layer)) {
        EXPECT_TRUE(sync.IsOrdered(loads[layer], stream)) << call;
      }
      if (kind == "u") {
        EXPECT_TRUE(sync.IsOrdered(computes[layer], stream)) << call;
      }
      points[layer] = Must(sync.Record(stream));
      if (after) after(call);
      return call == failing ? absl::InternalError(call) : absl::OkStatus();
    };
  }

  absl::Status Run(size_t layers) {
    log.clear();
    loads = computes = unloads = {};
    return RunLayerPipeline(
        sync, layers, {Logged("l", loads), Logged("c", computes), Logged("u", unloads)}, options);
  }

  const ScopedVariable unbatched{"TIDEGATE_WDDM_WORKAROUND", "0"};
  std::unique_ptr<Runtime> runtime = Must(Runtime::Open("host"));
  SyncManager& sync = runtime->sync();
  LayerPipelineOptions options{Must(runtime->NewStream("load")),
                               Must(runtime->NewStream("compute"))};
  std::string log;
  std::string failing;
  std::function<void(const std::string& call)> after;
  std::map<size_t, Point> loads;
  std::map<size_t, Point> computes;
  std::map<size_t, Point> unloads;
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

TEST_F(LayerPipelineTest, ResidentFirstLayerNeverMoves) {
  options.first_is_resident = true;
  const Gate gate(runtime->backend(), options.load_stream.handle());
  ASSERT_OK(Run(4));
  EXPECT_EQ(log, "c0 l1 c1 l2 c2 u1 l3 c3 u2 u3 ");
  EXPECT_OK(sync.HostWait(computes[0], absl::Seconds(30)));
}

TEST_F(LayerPipelineTest, WithOffloadOffItOnlyComputes) {
  options.offload = false;
  options.load_stream = Stream();
  ASSERT_OK(RunLayerPipeline(sync, 3, {.compute = Logged("c", computes)}, options));
  EXPECT_EQ(log, "c0 c1 c2 ");
}

TEST_F(LayerPipelineTest, RunsBetweenTheCallersWorkWithNoHostWait) {
  const Stream caller = Must(runtime->NewStream("caller"));
  options.caller_stream = caller;
  const Gate gate(runtime->backend(), caller.handle());
  for (const char* call : {"", "c1"}) {
    failing = call;
    const Point input = sync.Mark(caller);
    after = [&](const std::string&) {
      EXPECT_TRUE(sync.IsOrdered(input, options.load_stream));
      EXPECT_TRUE(sync.IsOrdered(input, options.compute_stream));
    };
    EXPECT_EQ(Run(2).ok(), failing.empty());
    EXPECT_TRUE(sync.IsOrdered(computes.at(1), caller));
    EXPECT_TRUE(sync.IsOrdered(unloads.at(1), caller));
  }
}

TEST_F(LayerPipelineTest, BatchingDriverWaitsForEachLayerOnceTheNextLoadIsIssued) {
  const ScopedVariable batched("TIDEGATE_WDDM_WORKAROUND", "1");
  // With no polling thread, a point completes only if the pipeline asks for it.
  const auto manual = Must(Runtime::Open("host", {.sync = {.polling = Polling::kManual}}));
  SyncManager& service = manual->sync();
  std::vector<Point> computed;
  std::unique_ptr<Gate> gate;
  const auto load = [&](size_t, const Stream&) {
    gate.reset();  // A wait for the layer before, made before this load, would never end.
    return absl::OkStatus();
  };
  const auto compute = [&](size_t layer, const Stream& stream) {
    EXPECT_TRUE(layer == 0 || service.IsComplete(computed.back()));
    if (layer < 2) gate = std::make_unique<Gate>(manual->backend(), stream.handle());
    computed.push_back(service.Mark(stream));
    return absl::OkStatus();
  };
  const auto unload = [](size_t, const Stream&) { return absl::OkStatus(); };
  ASSERT_OK(
      RunLayerPipeline(service, 3, {load, compute, unload},
                       {Must(manual->NewStream("load")), Must(manual->NewStream("compute"))}));
  EXPECT_TRUE(service.IsComplete(computed.at(2)));

  const ScopedVariable mistyped("TIDEGATE_WDDM_WORKAROUND", "yes");
  EXPECT_ERROR(Run(1), kInvalidArgument, "Set it to 0 or 1");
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

// Its memory is raw, so nothing but the pipeline orders the streams, and the checker watches.
class RawModel {
 public:
  static constexpr size_t kMostLayers = 5;

  RawModel(const DeviceChoice& device, const LayerPipelineOptions& options)
      : runtime_(Must(Runtime::Open(device, {.check = true}))), options_(options) {
    options_.load_stream = Must(runtime_->NewStream("load"));
    options_.compute_stream = Must(runtime_->NewStream("compute"));
    options_.caller_stream = caller_;
  }

  // A layer's weight is `input` plus its number. Each layer puts out the input and its weight.
  absl::Status Run(size_t layers, uint8_t input, size_t failing_load = kMostLayers) {
    Pool& pool = runtime_->pool();
    Backend& backend = runtime_->backend();
    const Allocation data = Must(pool.Allocate(256_B, caller_));
    std::byte* const in = data.data() + (2 * kMostLayers);
    EXPECT_OK(backend.Fill(caller_.handle(), data.data(), std::byte{0}, 256_B));
    EXPECT_OK(backend.Fill(caller_.handle(), in, std::byte{input}, 1_B));

    std::map<size_t, Allocation> weights;
    const auto load = [&](size_t layer, const Stream& stream) {
      if (layer == failing_load) return absl::DataLossError("no such layer");
      weights[layer] = Must(pool.Allocate(256_B, stream));
      return backend.Fill(stream.handle(), weights[layer].data(),
                          static_cast<std::byte>(input + layer), 256_B);
    };
    const auto compute = [&](size_t layer, const Stream& stream) {
      std::byte* const out = data.data() + (2 * layer);
      EXPECT_OK(backend.Copy(stream.handle(), out, in, 1_B));
      return backend.Copy(stream.handle(), out + 1, weights.at(layer).data(), 1_B);
    };
    const auto unload = [&](size_t layer, const Stream&) {
      return pool.Free(weights.extract(layer).mapped());
    };
    size_t resident = options_.first_is_resident ? 1 : 0;
    if (!options_.offload) resident = layers;
    for (size_t layer = 0; layer < resident; ++layer) EXPECT_OK(load(layer, caller_));
    const absl::Status status =
        RunLayerPipeline(runtime_->sync(), layers, {load, compute, unload}, options_);
    for (size_t layer = 0; layer < resident; ++layer) EXPECT_OK(unload(layer, caller_));

    std::array<uint8_t, 2 * kMostLayers> output{};
    EXPECT_OK(backend.Copy(caller_.handle(), output.data(), data.data(), Bytes(output.size())));
    EXPECT_OK(runtime_->sync().HostWait(caller_));
    for (size_t layer = 0; layer < std::min(layers, failing_load); ++layer) {
      EXPECT_EQ(output[2 * layer], input) << layer;
      EXPECT_EQ(output[(2 * layer) + 1], input + layer) << layer;
    }
    EXPECT_OK(pool.Free(data));
    EXPECT_EQ(pool.stats().live, 0_B);
    EXPECT_EQ(runtime_->checker()->races(), 0);
    return status;
  }

 private:
  const std::unique_ptr<Runtime> runtime_;
  const Stream caller_ = Must(runtime_->NewStream("caller"));
  LayerPipelineOptions options_;
};

class LayerPipelineDevicesTest : public testing::TestWithParam<std::string> {
 protected:
  static DeviceChoice Open(uint64_t seed) {
    if (GetParam() == "host") return Must(ChooseDevice("host"));
    if (GetParam() == "stand_in") return {Must(OpenFakeCuda())};
    return {Must(SimBackend::Open({.seed = seed}))};
  }
};

TEST_P(LayerPipelineDevicesTest, RepeatsAndRetriesWithNoStaleWeightsOrLeak) {
  const std::vector<LayerPipelineOptions> modes = {
      {}, {.offload = false}, {.first_is_resident = true}, {.one_at_a_time = true}};
  const uint64_t seeds = GetParam() == "sim" ? 40 : 8;
  for (uint64_t seed = 0; seed < seeds; ++seed) {
    SCOPED_TRACE(absl::StrCat("seed ", seed));
    const ScopedVariable batched("TIDEGATE_WDDM_WORKAROUND", absl::StrCat(seed / 4 % 2));
    const LayerPipelineOptions& mode = modes[seed % modes.size()];
    RawModel model(Open(seed), mode);
    uint8_t input = 0;
    for (const size_t layers : {0, 0, 1, 1, 2, 2, 5}) EXPECT_OK(model.Run(layers, input += 10));
    if (!mode.offload) continue;
    for (size_t failing = mode.first_is_resident ? 1 : 0; failing < 4; ++failing) {
      EXPECT_ERROR(model.Run(4, input += 10, failing), kDataLoss, "no such layer");
      EXPECT_OK(model.Run(4, input += 10));
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Backends, LayerPipelineDevicesTest,
                         testing::Values("host", "sim", "stand_in"),
                         [](const auto& test) { return test.param; });

}  // namespace
}  // namespace tidegate::test
