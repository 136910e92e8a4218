#include "tidegate/offload/module.h"

#include <string>
#include <vector>

#include "tidegate/offload/debug_context.h"
#include "tidegate/tests/offload/module_fixture.h"

namespace tidegate::test {
namespace {

using ModuleTest = ModuleFixture;
using Names = std::vector<std::string>;
using Halves = std::vector<uint16_t>;

Names NamesOf(const std::vector<NamedParameter>& parameters) {
  Names names;
  for (const NamedParameter& parameter : parameters) names.push_back(parameter.name);
  return names;
}

TEST_F(ModuleTest, FullNamesStartWithTheRootsAndBuffersAreApart) {
  auto& block = root.AddChild<Module>("block");
  auto& norm = block.AddChild<Module>("norm");
  norm.AddParameter("weight", Pair());
  norm.AddBuffer("mean", Pair());
  root.AddParameter("scale", Pair());
  EXPECT_EQ(norm.FullName(), "block.norm");
  root.SetName("net");
  EXPECT_EQ(NamesOf(root.Parameters()), (Names{"net.scale", "net.block.norm.weight"}));
  EXPECT_EQ(NamesOf(block.Buffers()), Names{"net.block.norm.mean"});
  Names visited;
  root.ForEach([&](const Module& module) { visited.push_back(module.name()); });
  EXPECT_EQ(visited, (Names{"net", "block", "norm"}));
}

TEST_F(ModuleTest, RegisteringAnUnsetTensorDoesNothing) {
  const Parameter bias = root.AddParameter("bias", Parameter(Tensor()));
  root.AddBuffer("mean", Parameter());
  EXPECT_TRUE(root.Parameters().empty() && root.Buffers().empty());
  EXPECT_FALSE(bias.has_value());
  EXPECT_ERROR(bias.Get(stream), kFailedPrecondition, "unset");
  EXPECT_OK(LoadMap({}));
}

TEST_F(ModuleTest, RefusesOneFullNameForTwoTensors) {
  root.AddParameter("a.w", Pair());
  root.AddChild<Module>("a").AddBuffer("w", Pair());
  EXPECT_ERROR(LoadMap({}), kInvalidArgument, R"("a.w" is registered twice)");
}

TEST_F(ModuleTest, ABadLoadListsEveryProblemAndChangesNothing) {
  root.SetName("net");
  const Parameter good = root.AddParameter("good", Pair());
  for (const char* name : {"long", "signed", "gone"}) root.AddParameter(name, Pair());
  root.AddChild<Module>("child").AddBuffer("gone", Pair());
  root.AddParameter("extra", Pair({.optional = true}));
  EXPECT_EQ(LoadMap({{"net.good", Host({1, 2})},
                     {"net.long", Host({1, 2, 3})},
                     {"net.signed", Host({1, 2}, Dtype::kI32)}}),
            absl::InvalidArgumentError(R"(cannot load the module:
  "net.long" has shape [3], not [2]
  "net.signed" is I32, not U32; override FindSource() to convert it
  "net.gone" is missing
  "net.child.gone" is missing)"));
  EXPECT_ERROR(good.Get(stream), kFailedPrecondition, R"("net.good" has no value)");
}

TEST_F(ModuleTest, APartialLoadLeavesTheRestAndKeepsTheStorage) {
  const Parameter a = root.AddParameter("a", Pair());
  const Parameter b = root.AddParameter("b", Pair());
  ASSERT_OK(LoadMap({{"a", Host({1, 2})}, {"b", Host({3, 4})}}));
  const Tensor before = Must(b.Get(stream));
  ASSERT_OK(LoadMap({{"b", Host({5, 6})}}, {.partial = true}));
  EXPECT_EQ(Value(a), (Words{1, 2}));
  EXPECT_EQ(Value(b), (Words{5, 6}));
  EXPECT_TRUE(before.SharesStorageWith(Must(b.Get(stream))));
}

TEST_F(ModuleTest, OnlyBuffersAndTrainableParametersMayChange) {
  const Parameter weight = root.AddParameter("w", Pair());
  const Parameter mean = root.AddBuffer("m", Pair());
  ASSERT_OK(LoadMap({{"w", Host({1, 2})}, {"m", Host({3, 4})}}));
  EXPECT_OK(mean.GetMutable(stream));
  EXPECT_ERROR(weight.GetMutable(stream), kFailedPrecondition, R"("w" is frozen)");
  weight.SetTrainable(true);
  EXPECT_OK(weight.GetMutable(stream));
}

TEST_F(ModuleTest, HalvesAreCastUnlessASubtreeSaysNotAndOtherCastsAreAskedFor) {
  auto& outer = root.AddChild<Module>("outer");
  auto& inner = outer.AddChild<Module>("inner");
  const Parameter weight = inner.AddParameter("w", {Dtype::kBf16, {1}});
  const TensorMap one = {
      {"outer.inner.w", Must(HostTensor::Adopt(Dtype::kF16, {1}, Halves{0x3c00}))}};
  ASSERT_OK(LoadMap(one));
  EXPECT_EQ(Value<uint16_t>(weight), Halves{0x3f80});
  outer.SetCastHalves(false);
  EXPECT_ERROR(LoadMap(one), kInvalidArgument, "is F16, not BF16");
  inner.SetCastHalves(true);
  EXPECT_OK(LoadMap(one));

  const TensorMap two = {{"outer.inner.w", Host({0x40000000}, Dtype::kF32)}};
  EXPECT_ERROR(LoadMap(two), kInvalidArgument, "is F32, not BF16; set LoadOptions::convert");
  ASSERT_OK(LoadMap(two, {.convert = true}));
  EXPECT_EQ(Value<uint16_t>(weight), Halves{0x4000});
}

TEST_F(ModuleTest, AModuleOverridesOneParameterAndAProviderMayBeTheUsers) {
  struct Lengths : TensorProvider {
    absl::StatusOr<std::optional<TensorSource>> Find(std::string_view name) const override {
      if (name == "bad") return absl::UnavailableError("server is down");
      return TensorSource(Host({static_cast<uint32_t>(name.size()), 0}));
    }
  };
  struct Renamed : Module {
    absl::StatusOr<std::optional<TensorSource>> FindSource(
        const Parameter& parameter, const std::string& full_name,
        const TensorProvider& provider) override {
      return provider.Find(parameter == a ? "old name" : full_name);
    }
    Parameter a = AddParameter("a", Pair());
    Parameter b = AddParameter("b", Pair());
  };
  const auto& child = root.AddChild<Renamed>("c");
  ASSERT_OK(Load(root, Lengths(), *runtime, stream));
  EXPECT_EQ(Value(child.a), (Words{8, 0}));
  EXPECT_EQ(Value(child.b), (Words{3, 0}));
  root.AddParameter("bad", Pair());
  EXPECT_ERROR(Load(root, Lengths(), *runtime, stream), kUnavailable, R"("bad": server is down)");
}

TEST_F(ModuleTest, LazyParametersTakeMemoryOnlyWhileLoaded) {
  const Parameter weight = root.AddChild<Module>("c").AddParameter("w", Pair({.lazy = true}));
  root.SetLazyLoading(true);
  ASSERT_OK(LoadMap({{"c.w", Host({1, 2})}}));
  EXPECT_EQ(Live(), 0_B);
  EXPECT_ERROR(weight.Get(stream), kFailedPrecondition, "LoadLazy()");
  ASSERT_OK(LoadLazy(root, *runtime, stream));
  EXPECT_GT(Live(), 0_B);
  EXPECT_EQ(Value(weight), (Words{1, 2}));

  ASSERT_OK(LoadMap({{"c.w", Host({3, 4})}}));
  EXPECT_EQ(Value(weight), (Words{3, 4}));
  ReleaseLazy(root);
  EXPECT_EQ(Live(), 0_B);
  ASSERT_OK(LoadLazy(root, *runtime, stream));
  EXPECT_EQ(Value(weight), (Words{3, 4}));
}

TEST_F(ModuleTest, LazyLoadingNeedsBothTheSwitchAndTheFlag) {
  auto& on = root.AddChild<Module>("on");
  on.SetLazyLoading(true);
  const Parameter unflagged = on.AddParameter("w", Pair());
  const Parameter outside = root.AddParameter("w", Pair({.lazy = true}));
  ASSERT_OK(LoadMap({{"w", Host({1, 2})}, {"on.w", Host({3, 4})}}));
  ReleaseLazy(root);
  EXPECT_TRUE(unflagged.has_value() && outside.has_value());
}

TEST_F(ModuleTest, LoadingARequiredLazyParameterWithNoSourceIsAnError) {
  root.SetLazyLoading(true);
  root.AddParameter("extra", Pair({.optional = true, .lazy = true}));
  EXPECT_OK(LoadLazy(root, *runtime, stream));
  root.AddParameter("w", Pair({.lazy = true}));
  EXPECT_ERROR(LoadLazy(root, *runtime, stream), kInvalidArgument, R"("w" has no source)");
}

TEST_F(ModuleTest, DebugContextsCaptureTheirSubtreesAndOtherwiseNothingIsCopied) {
  auto& child = root.AddChild<Module>("child");
  // Fetching an unset tensor fails, so this shows that no fetch is tried.
  EXPECT_OK(child.Capture("x", Tensor(), stream));
  {
    const DebugContext all(root);
    const DebugContext part(child);
    EXPECT_FALSE(child.Capture("x", Tensor(), stream).ok());
    const Tensor x = Must(runtime->Upload(Host(Words(100, 1)), stream));
    ASSERT_OK(child.Capture("x", x, stream));
    ASSERT_OK(Fill(Must(x.blob()), std::byte{0}, stream));
    ASSERT_OK(child.Capture("x", x, stream));
    ASSERT_OK(root.Capture("y", x, stream));
    EXPECT_EQ(all.tensors().size(), 2);
    ASSERT_EQ(part.tensors().size(), 1);
    EXPECT_EQ(part.tensors().at("child.x").at(0).ToVector<uint32_t>(), Words(100, 1));
    EXPECT_EQ(part.tensors().at("child.x").at(1).ToVector<uint32_t>(), Words(100, 0));
  }
  EXPECT_OK(child.Capture("x", Tensor(), stream));
}

TEST_F(ModuleTest, SavesWhatItLoadsWithTiedWeightsOnce) {
  const Parameter tied = root.AddParameter("in", Pair());
  root.AddParameter("out", tied);
  root.AddParameter("absent", Pair({.optional = true}));
  root.AddBuffer("mean", Pair());
  ASSERT_OK(LoadMap({{"out", Host({1, 2})}, {"mean", Host({3, 4})}}));
  const std::string path = folder.PathOf("m.safetensors");
  ASSERT_OK(Save(root, path, stream));
  const Checkpoint saved = Must(Checkpoint::Open(path));
  EXPECT_EQ(saved.tensors().size(), 2);

  ASSERT_OK(LoadMap({{"in", Host({0, 0})}}, {.partial = true}));
  ASSERT_OK(Load(root, CheckpointProvider(saved), *runtime, stream));
  EXPECT_EQ(Value(tied), (Words{1, 2}));
  folder.Write("m.safetensors", "changed");
  EXPECT_ERROR(Load(root, CheckpointProvider(saved), *runtime, stream), kInvalidArgument, path);
}

TEST_F(ModuleTest, ABlockTypeLoadsOnlyAsItsBytes) {
  const std::string blocks = RandomBytes(36, 1);
  const TensorInfo info = {.name = "w",
                           .block_type = "Q4_0",
                           .shape = {2, 32},
                           .data = Must(FileRange::Open(folder.Write("m", blocks), 0, 36_B))};
  struct Provider final : TensorProvider {
    explicit Provider(TensorSource given) : source(std::move(given)) {}
    absl::StatusOr<std::optional<TensorSource>> Find(std::string_view /*name*/) const override {
      return source;
    }
    TensorSource source;
  };
  const TensorSource source(info);
  EXPECT_ERROR(source.Read(), kInvalidArgument, "quantised as Q4_0");
  const Parameter packed = root.AddParameter("w", {Dtype::kU8, {2, 18}});
  EXPECT_ERROR(Load(root, Provider(source), *runtime, stream, {.convert = true}), kInvalidArgument,
               "\"w\" is quantised as Q4_0");
  ASSERT_OK(Load(root, Provider(source.AsBytes()), *runtime, stream));
  EXPECT_EQ(Value<uint8_t>(packed), std::vector<uint8_t>(blocks.begin(), blocks.end()));
}

}  // namespace
}  // namespace tidegate::test
