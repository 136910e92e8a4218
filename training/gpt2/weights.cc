#include "tidegate/training/gpt2/weights.h"

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <map>
#include <memory>
#include <numbers>
#include <random>
#include <span>
#include <string_view>
#include <system_error>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "tidegate/base/internal/quote.h"
#include "tidegate/base/status.h"
#include "tidegate/io/file.h"
#include "tidegate/memory/cast.h"
#include "tidegate/offload/checkpoint.h"
#include "tidegate/offload/safetensors_writer.h"

namespace tidegate {
namespace {

using internal::Quote;

constexpr std::string_view kPrefix = "transformer.";
constexpr std::string_view kTokenEmbedding = "wte.weight";
constexpr std::string_view kTiedHead = "lm_head.weight";
constexpr size_t kFloatsPerRead = size_t{1} << 18;

// Box and Muller's method, since std::normal_distribution differs among standard libraries.
class Normal {
 public:
  explicit Normal(std::seed_seq seeds) : bits_(seeds) {}

  float Next() {
    has_spare_ = !has_spare_;
    if (!has_spare_) return spare_;
    const uint64_t bits = bits_();
    const float radius = std::sqrt(-2 * std::log(static_cast<float>((bits >> 32) + 1) * 0x1p-32f));
    const float angle =
        static_cast<float>(bits & 0xffffffff) * 0x1p-31f * std::numbers::pi_v<float>;
    spare_ = radius * std::sin(angle);
    return radius * std::cos(angle);
  }

 private:
  std::mt19937_64 bits_;
  float spare_ = 0;
  bool has_spare_ = false;
};

// Reads a tensor's values in order, as fp32.
class ValueReader {
 public:
  explicit ValueReader(const TensorInfo& tensor) : tensor_(tensor) {}

  size_t left() const { return (tensor_.data.length.count() - done_) / width_; }

  absl::Status Read(std::span<float> values) {
    if (!file_) {
      TG_ASSIGN_OR_RETURN(file_, internal::File::Reopen(*tensor_.data.file));
    }
    while (!values.empty()) {
      const std::span<float> piece = values.first(std::min(values.size(), kFloatsPerRead));
      stored_.resize(piece.size() * width_);
      TG_RETURN_IF_ERROR(file_->Read(tensor_.data.offset + done_, stored_));
      TG_RETURN_IF_ERROR(Cast(Dtype::kF32, std::as_writable_bytes(piece), tensor_.dtype, stored_));
      done_ += stored_.size();
      values = values.subspan(piece.size());
    }
    return absl::OkStatus();
  }

 private:
  const TensorInfo& tensor_;
  const size_t width_ = BitWidth(tensor_.dtype) / 8;
  std::shared_ptr<internal::File> file_;
  std::vector<std::byte> stored_;
  uint64_t done_ = 0;
};

// REQUIRES: both tensors have the same shape.
absl::StatusOr<bool> HaveSameValues(const TensorInfo& a, const TensorInfo& b) {
  ValueReader a_reader(a);
  ValueReader b_reader(b);
  std::vector<float> a_values;
  std::vector<float> b_values;
  while (a_reader.left() > 0 && a_values == b_values) {
    a_values.resize(std::min(a_reader.left(), kFloatsPerRead));
    b_values.resize(a_values.size());
    TG_RETURN_IF_ERROR(a_reader.Read(a_values));
    TG_RETURN_IF_ERROR(b_reader.Read(b_values));
  }
  return a_values == b_values;
}

bool IsAttentionMask(std::string_view name) {
  return name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias");
}

// Whether the tensor can supply the parameter's values. If not, adds the reason to `faults`.
bool Fits(const TensorInfo& tensor, const ParameterInfo& parameter,
          std::vector<std::string>& faults) {
  if (tensor.shape != parameter.shape) {
    faults.push_back(absl::StrCat(Quote(tensor.name), " has the shape [",
                                  absl::StrJoin(tensor.shape, ", "), "], not [",
                                  absl::StrJoin(parameter.shape, ", "), "]"));
    return false;
  }
  if (!tensor.block_type.empty() || !CanCast(Dtype::kF32, tensor.dtype)) {
    faults.push_back(
        absl::StrCat(Quote(tensor.name), " is ", tensor.type_name(), ", not F32, F16 or BF16"));
    return false;
  }
  return true;
}

// Finds each parameter's tensor.
absl::StatusOr<std::vector<const TensorInfo*>> Match(const Gpt2& model,
                                                     const Checkpoint& checkpoint) {
  std::vector<std::string> faults;
  std::map<std::string_view, const TensorInfo*> unused;
  for (const TensorInfo& tensor : checkpoint.tensors()) {
    if (IsAttentionMask(tensor.name)) continue;
    if (!unused.emplace(absl::StripPrefix(tensor.name, kPrefix), &tensor).second) {
      faults.push_back(absl::StrCat(Quote(tensor.name), " is also there without its prefix"));
    }
  }
  const auto take = [&](std::string_view name) {
    auto node = unused.extract(name);
    return node ? node.mapped() : nullptr;
  };

  std::vector<const TensorInfo*> tensors;
  for (const ParameterInfo& parameter : model.parameters()) {
    const std::string_view name = absl::StripPrefix(parameter.name, kPrefix);
    const TensorInfo* tensor = take(name);
    // A writer that drops one of two tied tensors may keep either.
    const TensorInfo* twin = name == kTokenEmbedding ? take(kTiedHead) : nullptr;
    if (!tensor) std::swap(tensor, twin);
    if (!tensor) {
      faults.push_back(absl::StrCat(Quote(name), " is missing"));
    } else if (Fits(*tensor, parameter, faults) && twin && Fits(*twin, parameter, faults)) {
      TG_ASSIGN_OR_RETURN(const bool tied, HaveSameValues(*tensor, *twin));
      if (!tied) {
        faults.push_back(absl::StrCat(Quote(twin->name), " differs from ", Quote(tensor->name),
                                      ", but the model ties them"));
      }
    }
    tensors.push_back(tensor);
  }
  for (const auto& [name, tensor] : unused) {
    faults.push_back(absl::StrCat(Quote(tensor->name), " is not part of the model"));
  }
  if (faults.empty()) return tensors;
  return absl::InvalidArgumentError(
      absl::StrCat("the checkpoint does not match the model's configuration:\n  ",
                   absl::StrJoin(faults, "\n  ")));
}

}  // namespace

absl::Status InitializeGpt2(const Gpt2& model, StepBuilder& builder, uint64_t seed) {
  const Gpt2Config& config = model.config();
  for (size_t index = 0; index < model.parameters().size(); ++index) {
    const ParameterInfo& parameter = model.parameters()[index];
    const bool residual = parameter.name.ends_with("c_proj.weight");
    const auto deviation = static_cast<float>(config.initializer_range /
                                              (residual ? std::sqrt(2.0 * config.n_layer) : 1.0));
    Normal normal({seed & 0xffffffff, seed >> 32, index});
    TG_RETURN_IF_ERROR(builder.Import(index, StateKind::kValue, [&](std::span<float> values) {
      if (parameter.shape.size() == 1) {
        std::ranges::fill(values, parameter.name.ends_with("bias") ? 0.0f : 1.0f);
      } else {
        for (float& value : values) value = deviation * normal.Next();
      }
      return absl::OkStatus();
    }));
  }
  return absl::OkStatus();
}

absl::Status LoadGpt2(const Gpt2& model, StepBuilder& builder, const std::string& path) {
  TG_ASSIGN_OR_RETURN(const Checkpoint checkpoint, Checkpoint::Open(path));
  const absl::StatusOr<std::vector<const TensorInfo*>> tensors = Match(model, checkpoint);
  if (!tensors.ok()) return WithContext(tensors.status(), path);
  for (size_t index = 0; index < tensors->size(); ++index) {
    ValueReader reader(*(*tensors)[index]);
    TG_RETURN_IF_ERROR(builder.Import(
        index, StateKind::kValue, [&](std::span<float> values) { return reader.Read(values); }));
  }
  return absl::OkStatus();
}

absl::Status SaveGpt2(const Gpt2& model, StepBuilder& builder, const std::string& folder) {
  const std::filesystem::path root(folder);
  std::error_code error;
  std::filesystem::create_directories(root, error);
  if (error) {
    return absl::UnavailableError(
        absl::StrCat(folder, ": cannot create the folder: ", error.message()));
  }
  std::vector<safetensors::Entry> entries;
  for (const ParameterInfo& parameter : model.parameters()) {
    entries.push_back({.name = parameter.name, .dtype = Dtype::kF32, .shape = parameter.shape});
  }
  const auto produce = [&](size_t index, safetensors::Append append) {
    return builder.Export(index, StateKind::kValue, [&](std::span<const float> values) {
      return append(std::as_bytes(values));
    });
  };
  // Older releases of transformers refuse a file that does not name its framework.
  TG_RETURN_IF_ERROR(
      safetensors::Write(root / "model.safetensors", entries, produce, {{"format", "pt"}}));
  return model.config().Write(root / "config.json");
}

}  // namespace tidegate
