// Random trees, called in random orders, must give the bits that plain host code gives: loaded, and
// offloaded at every budget that works.

#include <algorithm>
#include <cstring>
#include <deque>
#include <random>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "tidegate/device/sim/sim_backend.h"
#include "tidegate/tests/device/affine_body.h"
#include "tidegate/tests/device/affine_image.h"
#include "tidegate/tests/fake_cuda/fake_cuda.h"
#include "tidegate/tests/offload/module_fixture.h"

namespace tidegate::test {
namespace {

constexpr Bytes kGranule = 4_KiB;
constexpr Kernel kAffine{
    .name = "tg_test_affine",
    .host = [](const void* p) { Affine(*static_cast<const AffineParameters*>(p), 0, 1); },
    .cuda_image = internal::kAffineImage};

struct Weight {
  Parameter parameter;
  std::string name;
  bool changes = false;
  // What the device should hold by now.
  Words expected;
};

// The seed alone decides the tree and the calls.
class RandomModel {
 public:
  RandomModel(uint32_t seed, Runtime& runtime) : random_(seed), runtime_(runtime) {
    modules_.push_back(&root_);
    for (size_t count = 5 + Below(6); modules_.size() < count;) {
      const auto entry_points =
          Below(4) == 0 ? EntryPoints::kEncodeAndDecode : EntryPoints::kForward;
      Module& parent = *modules_[Below(modules_.size())];
      modules_.push_back(&parent.AddChild<Module>(absl::StrCat(modules_.size()), entry_points));
    }
    for (Module* module : modules_) {
      for (size_t i = Below(2); i < 2; ++i) AddWeight(*module, absl::StrCat("w", i));
    }
    if (Below(2) == 0) threshold_ = kGranule * Below(10);
  }

  // Footprints are whole pages.
  Bytes size() const {
    Bytes size;
    for (const Weight& weight : weights_)
      size += RoundUp(Bytes(weight.expected.size() * 4), kGranule);
    return size;
  }

  TensorMap Values() const {
    TensorMap values;
    for (const Weight& weight : weights_) values[weight.name] = Host(weight.expected);
    return values;
  }

  absl::Status Run(const TensorProvider& provider, bool offload) {
    if (offload) {
      const Bytes in_memory = Below(2) == 0 ? 0_B : 16_KiB;
      TG_RETURN_IF_ERROR(
          Offload(root_, provider, runtime_, streams_[0],
                  {.unit_threshold = threshold_, .offload = {.pageable_limit = in_memory}})
              .status());
    } else {
      TG_RETURN_IF_ERROR(Load(root_, provider, runtime_, streams_[0]));
    }
    // An order that is learned, repeated, left, and left again.
    const uint32_t order = random_();
    for (const uint32_t change : {0, 0, 1, 2}) {
      random_.seed(order + change);
      TG_RETURN_IF_ERROR(Forward(root_));
    }
    for (Weight& weight : weights_) TG_RETURN_IF_ERROR(Use(weight));
    for (const auto& [seen, expected] : readings_) {
      TG_ASSIGN_OR_RETURN(const ReadView view, seen.ReadOnHost());
      if (!std::ranges::equal(view.bytes(), std::as_bytes(std::span(expected))))
        return absl::DataLossError(absl::StrCat(seen.label(), " has wrong bits"));
    }
    return absl::OkStatus();
  }

  Module& root() { return root_; }

 private:
  size_t Below(size_t limit) { return random_() % limit; }
  const Stream& AnyStream() { return streams_[Below(4) == 0 ? 1 : 0]; }

  void AddWeight(Module& module, const std::string& name) {
    if (!weights_.empty() && Below(5) == 0) {
      module.AddParameter(name, weights_[Below(weights_.size())].parameter);
      return;
    }
    Words words(Below(10) == 0 ? 0 : 1 + Below(1500));
    std::ranges::generate(words, std::ref(random_));
    const size_t kind = Below(4);
    const Parameter parameter(Dtype::kU32, {static_cast<int64_t>(words.size())},
                              {.trainable = kind == 1});
    weights_.push_back(
        {kind == 0 ? module.AddBuffer(name, parameter) : module.AddParameter(name, parameter),
         absl::StrCat(module.FullName(), module.parent() != nullptr ? "." : "", name), kind < 2,
         std::move(words)});
  }

  // It uses weights of its subtree, its own or not, and calls some of its children, some twice.
  absl::Status Forward(const Module& module) {
    TG_ASSIGN_OR_RETURN(const Module::Call call, module.Enter(streams_[0]));
    std::vector<const Module*> children;
    for (const Module* other : modules_) {
      if (other->parent() == &module)
        children.insert(children.end(), Below(5) == 0 ? 2 * Below(2) : 1, other);
    }
    std::ranges::shuffle(children, random_);
    std::vector<NamedParameter> below = module.Parameters();
    std::ranges::copy(module.Buffers(), std::back_inserter(below));
    const auto use_any = [&] {
      return Use(
          *std::ranges::find(weights_, below[Below(below.size())].parameter, &Weight::parameter));
    };
    TG_RETURN_IF_ERROR(use_any());
    for (const Module* child : children) TG_RETURN_IF_ERROR(Forward(*child));
    return use_any();
  }

  absl::Status Use(Weight& weight) {
    const bool change = weight.changes && Below(3) != 0;
    TG_ASSIGN_OR_RETURN(const Tensor tensor, change ? weight.parameter.GetMutable(streams_[0])
                                                    : weight.parameter.Get(streams_[0]));
    if (change) {
      const Stream& stream = AnyStream();
      TG_ASSIGN_OR_RETURN(const auto view, tensor.Write(stream));
      AffineParameters step{reinterpret_cast<uint32_t*>(view.data()), weight.expected.size(), 3,
                            static_cast<uint32_t>(random_())};
      TG_RETURN_IF_ERROR(runtime_.backend().Launch(stream.handle(), kAffine, {},
                                                   std::as_bytes(std::span(&step, 1))));
      step.values = weight.expected.data();
      Affine(step, 0, 1);
    }
    TG_ASSIGN_OR_RETURN(const HostBuffer seen, runtime_.NewHostBuffer(tensor.size(), weight.name));
    readings_.emplace_back(seen, weight.expected);
    return Download(runtime_, seen, tensor, AnyStream());
  }

  std::mt19937 random_;
  Runtime& runtime_;
  const std::vector<Stream> streams_ = {Must(runtime_.NewStream("compute")),
                                        Must(runtime_.NewStream("side"))};
  Module root_;
  std::vector<Module*> modules_;
  std::deque<Weight> weights_;
  std::optional<Bytes> threshold_;
  std::vector<std::pair<HostBuffer, Words>> readings_;
};

class RandomTreesTest : public testing::TestWithParam<std::string> {
 protected:
  static std::unique_ptr<Runtime> Open(uint32_t seed, Bytes budget) {
    const RuntimeOptions options{.budget = budget, .granule = kGranule, .check = true};
    if (GetParam() == "host") return Must(Runtime::Open("host", options));
    DeviceChoice device;
    if (GetParam() == "sim") {
      device.backend = Must(SimBackend::Open({.seed = seed + budget.count(), .granule = kGranule}));
    } else {
      device.backend = Must(OpenFakeCuda({.granularity = kGranule.count()}));
    }
    return Must(Runtime::Open(std::move(device), options));
  }
};

TEST_P(RandomTreesTest, GiveTheSameBitsAtEveryBudgetThatWorks) {
  const ScratchFolder folder;
  int in_half = 0;
  // --gtest_random_seed gives other trees.
  const uint32_t first = GTEST_FLAG_GET(random_seed) * 6;
  for (uint32_t seed = first; seed < first + 6; ++seed) {
    SCOPED_TRACE(absl::StrCat("seed ", seed));
    Bytes resident;
    std::unique_ptr<TensorProvider> provider;
    {
      const std::unique_ptr<Runtime> runtime = Open(seed, Bytes::Unlimited());
      RandomModel model(seed, *runtime);
      resident = model.size();
      provider = std::make_unique<MapProvider>(model.Values());
      if (seed % 3 != 0) {
        const Stream stream = Must(runtime->NewStream("save"));
        const std::string path = folder.PathOf("m.safetensors");
        ASSERT_OK(Load(model.root(), *provider, *runtime, stream));
        ASSERT_OK(Save(model.root(), path, stream));
        provider = std::make_unique<CheckpointProvider>(Must(Checkpoint::Open(path)));
      }
      ASSERT_OK(model.Run(*provider, /*offload=*/false));
    }
    std::optional<Bytes> smallest;
    for (Bytes budget = kGranule; budget <= resident + kGranule; budget += kGranule) {
      SCOPED_TRACE(absl::StrCat("budget ", budget));
      const std::unique_ptr<Runtime> runtime = Open(seed, budget);
      const absl::Status status = RandomModel(seed, *runtime).Run(*provider, /*offload=*/true);
      EXPECT_EQ(runtime->checker()->races(), 0);
      if (!smallest && absl::IsResourceExhausted(status)) continue;
      ASSERT_OK(status);
      smallest = smallest.value_or(budget);
    }
    ASSERT_LE(smallest.value_or(Bytes::Unlimited()), resident);
    if (smallest <= resident / 2) ++in_half;
  }
  // A threshold can make a whole tree one unit, but some must really stream.
  EXPECT_GT(in_half, 0);
}

INSTANTIATE_TEST_SUITE_P(, RandomTreesTest, testing::Values("host", "sim", "stand_in"),
                         [](const auto& info) { return info.param; });

}  // namespace
}  // namespace tidegate::test
