#include "tidegate/offload/offload_module.h"

#include <cstdio>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "tidegate/tests/offload/module_fixture.h"
#include "tidegate/tests/support/gate.h"

namespace tidegate::test {
namespace {

constexpr int64_t kPage = 1024;

// Eight layers of a page each, with room for four. Layer i holds the number i.
class OffloadModuleTest : public ModuleFixture {
 protected:
  OffloadModuleTest() {
    for (uint32_t i = 0; i < 8; ++i) {
      layers.push_back(&root.AddChild<Module>(absl::StrCat(i)));
      weights.push_back(layers.back()->AddParameter("w", {Dtype::kU32, {kPage}}));
      values[absl::StrCat(i, ".w")] = Host(Words(kPage, i));
    }
  }

  // The offloader keeps the only references to the values.
  absl::StatusOr<Offloader> Bind(const OffloadModuleOptions& options = {}) {
    return Offload(root, MapProvider(std::exchange(values, {})), *runtime, stream, options);
  }

  void RunPass(const std::vector<uint32_t>& order = {0, 1, 2, 3, 4, 5, 6, 7}) const {
    const Module::Call pass = Must(root.Enter(stream));
    for (const uint32_t i : order) {
      const Module::Call call = Must(layers[i]->Enter(stream));
      EXPECT_EQ(Value(weights[i]), Words(kPage, i));
    }
  }

  std::vector<Module*> layers;
  std::vector<Parameter> weights;
  TensorMap values;
};

TEST_F(OffloadModuleTest, TheCheckpointIsTheHomeAndIsNeitherCopiedNorReplaced) {
  const std::string path = folder.PathOf("m.safetensors");
  ASSERT_OK(Bind());
  ASSERT_OK(Save(root, path, stream));
  Module copy;
  const Parameter weight = copy.AddParameter("5.w", {Dtype::kU32, {kPage}});
  copy.AddChild<Module>("tied").AddParameter("w", weight);
  const Offloader offloader =
      Must(Offload(copy, CheckpointProvider(Must(Checkpoint::Open(path))), *runtime, stream));
  EXPECT_EQ(offloader.stats().loaded, 0_B);
  EXPECT_EQ(Value(weight), Words(kPage, 5));
  EXPECT_EQ(Must(offloader.plan()).resident_budget, 4_KiB);
  EXPECT_EQ(offloader.stats().pageable + offloader.stats().spilled, 0_B);
  EXPECT_ERROR(Save(copy, path, stream), kFailedPrecondition, "still read from this file");
}

TEST_F(OffloadModuleTest, TheRootsCallTeachesTheOrder) {
  const Offloader offloader = Must(Bind());
  for (int pass = 0; pass < 3; ++pass) RunPass({7, 2, 5});
  const Bytes loaded = offloader.stats().loaded;
  RunPass({7, 2, 5});
  EXPECT_EQ(offloader.stats().loaded, loaded);
  EXPECT_EQ(Must(offloader.plan()).moved_per_pass, 0_B);
}

TEST_F(OffloadModuleTest, AViewThatEscapesACallKeepsItsLeaseUntilItIsGone) {
  Offloader offloader = Must(Bind());
  TensorReadView escaped;
  {
    const Module::Call call = Must(layers[3]->Enter(stream));
    escaped = Must(Must(Must(weights[3].Get(stream)).Slice(0, 5, 9)).Read(stream));
  }
  for (int pass = 0; pass < 3; ++pass) RunPass({0, 1, 2, 4, 5, 6, 7});
  EXPECT_EQ(*reinterpret_cast<const uint32_t*>(escaped.data()), 3);
  EXPECT_ERROR(offloader.Park(), kFailedPrecondition, R"("3.w" is leased)");
  escaped.Close();
  EXPECT_OK(offloader.Park());
  EXPECT_EQ(Live(), 0_B);
  RunPass();
}

TEST_F(OffloadModuleTest, EvictionWaitsForAReaderOnAnotherStream) {
  Offloader offloader = Must(Bind());
  const Stream side = Must(runtime->NewStream("side"));
  const HostBuffer seen = Must(runtime->NewHostBuffer(4_KiB));
  Gate gate(runtime->backend(), side.handle());
  ASSERT_OK(Download(*runtime, seen, Must(weights[3].Get(stream)), side));
  const Point after_lease = Must(runtime->sync().Record(stream));
  EXPECT_TRUE(runtime->sync().IsOrdered(*seen.ready().begin(), stream));
  EXPECT_FALSE(runtime->sync().IsComplete(after_lease));
  gate.Open();
  RunPass();
  EXPECT_EQ(*reinterpret_cast<const uint32_t*>(Must(seen.ReadOnHost()).data()), 3);
}

TEST_F(OffloadModuleTest, ATensorOutlivesItsStreamAndItsModule) {
  Tensor survivor;
  {
    Module brief;
    const Parameter weight = brief.AddParameter("2.w", {Dtype::kU32, {kPage}});
    const Stream first = Must(runtime->NewStream("first"));
    ASSERT_OK(Offload(brief, MapProvider(std::exchange(values, {})), *runtime, first));
    survivor = Must(weight.Get(first));
    ASSERT_OK(runtime->sync().Retire(first));
  }
  EXPECT_EQ(Must(survivor.Value(stream)).ToVector<uint32_t>(), Words(kPage, 2));
  survivor = Tensor();
  EXPECT_EQ(Live(), 0_B);
}

TEST_F(OffloadModuleTest, ATrainedParameterGoesHomeWithoutItsFrozenNeighbour) {
  const Parameter adapter = layers[0]->AddParameter("a", Pair({.trainable = true}));
  values["0.a"] = Host({1, 2});
  Offloader offloader = Must(Bind());
  ASSERT_OK(Fill(Must(Must(adapter.GetMutable(stream)).blob()), std::byte{0}, stream));
  ASSERT_OK(offloader.Park());
  EXPECT_EQ(offloader.stats().stored, 8_B);
  EXPECT_EQ(Value(adapter), (Words{0, 0}));
}

TEST_F(OffloadModuleTest, AWriteThroughGetIsRefusedWhetherResidentOrOffloaded) {
  const Parameter adapter = root.AddParameter("a", Pair({.trainable = true}));
  const Tensor other = Must(runtime->Upload(Host({3, 4}), stream));
  const auto try_writes = [&] {
    const Tensor tensor = Must(adapter.Get(stream));
    EXPECT_FALSE(tensor.writable());
    EXPECT_ERROR(tensor.Write(stream), kFailedPrecondition, "GetMutable()");
    EXPECT_ERROR(tensor.CopyFrom(other, stream), kFailedPrecondition, "read-only");
    EXPECT_ERROR(tensor.blob(), kFailedPrecondition, "read-only");
    EXPECT_ERROR(Must(tensor.Slice(0, 1, 2)).Write(stream), kFailedPrecondition, "read-only");
    EXPECT_TRUE(Must(tensor.Cast(Dtype::kU32, stream)).writable());
    EXPECT_EQ(Value(adapter), (Words{1, 2}));
    EXPECT_OK(Must(adapter.GetMutable(stream)).CopyFrom(other, stream));
    EXPECT_EQ(Must(tensor.Value(stream)).ToVector<uint32_t>(), (Words{3, 4}));
  };
  values["a"] = Host({1, 2});
  ASSERT_OK(LoadMap({{"a", values["a"]}}, {.partial = true}));
  try_writes();
  Offloader offloader = Must(Bind());
  try_writes();
  ASSERT_OK(offloader.Park());
  EXPECT_EQ(Value(adapter), (Words{3, 4}));
}

TEST_F(OffloadModuleTest, CastsKeepsPresentValuesAndLoadsAgain) {
  const Parameter cast = root.AddParameter("cast", {Dtype::kBf16, {1}});
  values["cast"] = Must(HostTensor::Adopt(Dtype::kF16, {1}, std::vector<uint16_t>{0x3c00}));
  const Parameter count = root.AddBuffer(
      "count", Parameter(Must(runtime->Upload(Host({8, 9}), stream)), {.optional = true}));
  const Parameter late = layers[1]->AddParameter("late", Pair({.optional = true}));
  ASSERT_OK(Bind());
  EXPECT_EQ(Live(), 0_B);
  EXPECT_EQ(Value<uint16_t>(cast), std::vector<uint16_t>{0x3f80});
  EXPECT_EQ(Value(count), (Words{8, 9}));
  EXPECT_FALSE(late.has_value());
  ASSERT_OK(LoadMap({{"1.late", Host({1, 2})}, {"count", Host({3, 4})}}, {.partial = true}));
  RunPass();
  EXPECT_EQ(Value(late), (Words{1, 2}));
  EXPECT_EQ(Value(count), (Words{3, 4}));
}

TEST_F(OffloadModuleTest, UnitsAreHeldByNameAndPrefetched) {
  Offloader offloader = Must(Bind());
  ASSERT_OK(offloader.Hold("6"));
  const std::byte* const address = Must(Must(weights[6].Get(stream)).Read(stream)).data();
  RunPass();
  EXPECT_EQ(Must(Must(weights[6].Get(stream)).Read(stream)).data(), address);
  ASSERT_OK(offloader.Park());
  const uint64_t misses = offloader.stats().misses;
  ASSERT_OK(layers[4]->Prefetch());
  RunPass({4});
  EXPECT_EQ(offloader.stats().misses, misses);
}

TEST_F(OffloadModuleTest, ARefusalChangesNothing) {
  const MapProvider provider(values);
  EXPECT_ERROR(Offload(root, provider, *runtime, stream, {.unit_threshold = 1_MiB}),
               kResourceExhausted, "smallest budget that works is 32 KiB");
  EXPECT_ERROR(Offload(root, MapProvider({}), *runtime, stream), kInvalidArgument,
               R"("7.w" is missing)");
  ASSERT_OK(Bind());
  EXPECT_ERROR(Offload(root, provider, *runtime, stream), kFailedPrecondition, "offloaded already");
  RunPass();
}

TEST(OffloadExampleTest, GivesOneResultInBothBudgets) {
  const ScratchFolder folder;
  const std::string command = absl::StrCat("examples/offload_model '", folder.PathOf("m"), "'");
  FILE* const pipe = popen(command.c_str(), "r");  // NOLINT(bugprone-command-processor)
  std::string output(4096, '\0');
  output.resize(std::fread(output.data(), 1, output.size(), pipe));
  EXPECT_EQ(pclose(pipe), 0);
  const std::vector<std::string> parts = absl::StrSplit(output, absl::ByAnyChar(":\n"));
  ASSERT_EQ(parts.size(), 5) << output;
  EXPECT_EQ(parts[0], "In 16 MiB");
  EXPECT_EQ(parts[1], parts[3]);
  EXPECT_NE(std::stof(parts[1]), 0.0F);
}

}  // namespace
}  // namespace tidegate::test
