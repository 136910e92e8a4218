// Runs a 64 MiB model of your own in 16 MiB. It writes random weights to the file that you name.

#include <cstdio>
#include <filesystem>
#include <numeric>
#include <random>
#include <vector>

#include "absl/strings/str_cat.h"
#include "tidegate/offload/offload_module.h"

using namespace tidegate;  // NOLINT(google-build-using-namespace)

namespace {

constexpr int64_t kWidth = 1024;

struct Linear : Module {
  absl::StatusOr<Tensor> Forward(Runtime& runtime, const Tensor& x, const Stream& stream) const {
    TG_ASSIGN_OR_RETURN(const Call call, Enter(stream));
    TG_ASSIGN_OR_RETURN(const Tensor w, weight.Get(stream));
    TG_ASSIGN_OR_RETURN(const TensorContext tensors, runtime.tensors());
    TG_ASSIGN_OR_RETURN(Tensor y, tensors.New(Dtype::kF32, {kWidth}, stream));
    TG_ASSIGN_OR_RETURN(const auto rows, w.Read(stream));
    TG_ASSIGN_OR_RETURN(const auto in, x.Read(stream));
    TG_ASSIGN_OR_RETURN(const auto out, y.Write(stream));
    // On a GPU, launch a kernel on stream.native() instead.
    TG_RETURN_IF_ERROR(runtime.backend().RunOnHost(
        stream.handle(),
        [a = reinterpret_cast<const float*>(rows.data()),
         b = reinterpret_cast<const float*>(in.data()), c = reinterpret_cast<float*>(out.data())] {
          for (int64_t i = 0; i < kWidth; ++i)
            c[i] = std::inner_product(b, b + kWidth, a + (i * kWidth), 0.0F);
        }));
    return y;
  }

  Parameter weight = AddParameter("weight", {Dtype::kF32, {kWidth, kWidth}});
};

struct Model : Module {
  Model() {
    for (int i = 0; i < 16; ++i) layers.push_back(&AddChild<Linear>(absl::StrCat("layers.", i)));
  }

  absl::StatusOr<Tensor> Forward(Runtime& runtime, Tensor x, const Stream& stream) const {
    TG_ASSIGN_OR_RETURN(const Call call, Enter(stream));
    for (const Linear* layer : layers) {
      TG_ASSIGN_OR_RETURN(x, layer->Forward(runtime, x, stream));
    }
    return x;
  }

  std::vector<const Linear*> layers;
};

absl::Status WriteRandomWeights(const Model& model, const std::string& path) {
  std::vector<safetensors::Entry> entries;
  for (const auto& [name, weight] : model.Parameters())
    entries.push_back({name, weight.dtype(), weight.shape()});
  return safetensors::Write(path, entries, [](size_t entry, safetensors::Append append) {
    std::minstd_rand random(entry + 1);
    std::vector<float> values(kWidth * kWidth);
    for (float& value : values) value = random() % 2 == 0 ? 1.0F / 32 : -1.0F / 32;
    return append(std::as_bytes(std::span(values)));
  });
}

absl::Status Run(const std::string& path, Bytes budget) {
  TG_ASSIGN_OR_RETURN(auto runtime, Runtime::Open("host", {.budget = budget}));
  TG_ASSIGN_OR_RETURN(const Stream stream, runtime->NewStream("compute"));
  TG_ASSIGN_OR_RETURN(const Checkpoint checkpoint, Checkpoint::Open(path));
  Model model;
  TG_RETURN_IF_ERROR(Offload(model, CheckpointProvider(checkpoint), *runtime, stream).status());

  TG_ASSIGN_OR_RETURN(HostTensor ones,
                      HostTensor::Adopt(Dtype::kF32, {kWidth}, std::vector(kWidth, 1.0F)));
  TG_ASSIGN_OR_RETURN(const Tensor x, runtime->Upload(std::move(ones), stream));
  TG_ASSIGN_OR_RETURN(const Tensor y, model.Forward(*runtime, x, stream));
  TG_ASSIGN_OR_RETURN(const HostTensor result, y.Value(stream));
  std::printf("In %s: %.9g\n", absl::StrCat(budget).c_str(), result.ToVector<float>()[0]);
  return absl::OkStatus();
}

}  // namespace

int main(int argc, char** argv) {
  absl::Status status = argc == 2 && !std::filesystem::exists(argv[1])
                            ? WriteRandomWeights(Model(), argv[1])
                            : absl::InvalidArgumentError("usage: offload_model NEW_FILE");
  for (const Bytes budget : {16_MiB, 128_MiB}) status = status.ok() ? Run(argv[1], budget) : status;
  if (!status.ok()) std::fprintf(stderr, "%s\n", status.ToString().c_str());
  return status.ok() ? 0 : 1;
}
