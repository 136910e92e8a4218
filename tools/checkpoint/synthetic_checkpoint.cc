#include "tidegate/tools/checkpoint/synthetic_checkpoint.h"

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <span>
#include <string_view>
#include <system_error>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "tidegate/base/status.h"
#include "tidegate/memory/dtype.h"
#include "tidegate/offload/file_range.h"
#include "tidegate/offload/safetensors_writer.h"

namespace tidegate::tools {
namespace {

namespace fs = std::filesystem;
using safetensors::Entry;

constexpr std::string_view kHeaderStart = R"({"__metadata__":{"weights":"tidegate synthetic"})";

std::vector<Entry> ListTensors(const TransformerShape& shape) {
  const int64_t width = shape.width;
  std::vector<Entry> entries = {{"wte.weight", Dtype::kF32, {shape.vocabulary, width}},
                                {"wpe.weight", Dtype::kF32, {shape.positions, width}}};
  const auto add = [&](const std::string& module, const std::vector<int64_t>& weight) {
    entries.push_back({module + ".weight", Dtype::kF32, weight});
    entries.push_back({module + ".bias", Dtype::kF32, {weight.back()}});
  };
  for (int layer = 0; layer < shape.layers; ++layer) {
    const std::string block = absl::StrCat("h.", layer, ".");
    add(block + "ln_1", {width});
    add(block + "attn.c_attn", {width, 3 * width});
    add(block + "attn.c_proj", {width, width});
    add(block + "ln_2", {width});
    add(block + "mlp.c_fc", {width, 4 * width});
    add(block + "mlp.c_proj", {4 * width, width});
  }
  add("ln_f", {width});
  return entries;
}

absl::Status AppendWeights(safetensors::Append append, Bytes size, uint64_t& state) {
  while (size > 0_B) {
    const Bytes piece = std::min(size, 1_MiB);
    std::vector<uint64_t> words(RoundUp(piece, 8_B) / 8_B);
    for (uint64_t& word : words) {
      state = state * 6364136223846793005U + 1442695040888963407U;
      // Two floats with random signs and fractions, and magnitudes from 1/128 to 1/32.
      word = ((state ^ (state >> 32U)) & 0x80ffffff'80ffffffU) | 0x3c000000'3c000000U;
    }
    TG_RETURN_IF_ERROR(append(std::as_bytes(std::span(words)).first(piece.count())));
    size -= piece;
  }
  return absl::OkStatus();
}

absl::Status CheckReplaceable(const std::string& path) {
  const absl::Status found = FileRange::Open(path, 0, 0_B).status();
  if (!found.ok()) return absl::IsNotFound(found) ? absl::OkStatus() : found;
  std::string start(kHeaderStart.size(), '\0');
  std::ifstream(path, std::ios::binary)
      .seekg(sizeof(uint64_t))
      .read(start.data(), static_cast<std::streamsize>(start.size()));
  if (start == kHeaderStart) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(
      path, ": this may be a real model, so it is left alone. Choose another folder."));
}

}  // namespace

absl::StatusOr<Bytes> WriteSyntheticCheckpoint(const std::string& folder,
                                               const TransformerShape& shape) {
  std::error_code error;
  fs::create_directories(folder, error);
  if (error) return absl::InvalidArgumentError(absl::StrCat(folder, ": ", error.message()));
  const std::string path = fs::path(folder) / "model.safetensors";
  TG_RETURN_IF_ERROR(CheckReplaceable(path));

  const std::vector<Entry> entries = ListTensors(shape);
  Bytes total;
  uint64_t state = 1;
  const auto produce = [&](size_t entry, safetensors::Append append) -> absl::Status {
    TG_ASSIGN_OR_RETURN(const Bytes size, ContiguousSize(Dtype::kF32, entries[entry].shape));
    total += size;
    return AppendWeights(append, size, state);
  };
  TG_RETURN_IF_ERROR(
      safetensors::Write(path, entries, produce, {{"weights", "tidegate synthetic"}}));
  return total;
}

}  // namespace tidegate::tools
