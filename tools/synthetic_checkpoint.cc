#include "tidegate/tools/synthetic_checkpoint.h"

#include <algorithm>
#include <cerrno>
#include <filesystem>
#include <fstream>
#include <string_view>
#include <system_error>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "tidegate/base/status.h"
#include "tidegate/memory/dtype.h"
#include "tidegate/offload/file_range.h"

namespace tidegate::tools {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kHeaderStart = R"({"__metadata__":{"weights":"tidegate synthetic"})";

struct Entry {
  std::string name;
  std::vector<int64_t> shape;
};

std::vector<Entry> ListTensors(const TransformerShape& shape) {
  const int64_t width = shape.width;
  std::vector<Entry> entries = {{"wte.weight", {shape.vocabulary, width}},
                                {"wpe.weight", {shape.positions, width}}};
  const auto add = [&](const std::string& module, const std::vector<int64_t>& weight) {
    entries.push_back({module + ".weight", weight});
    entries.push_back({module + ".bias", {weight.back()}});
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

void WriteWeights(std::ostream& out, Bytes size) {
  std::vector<uint64_t> words(1_MiB / 8_B);
  uint64_t state = 1;
  while (size > 0_B && out) {
    for (uint64_t& word : words) {
      state = state * 6364136223846793005U + 1442695040888963407U;
      // Two floats with random signs and fractions, and magnitudes from 1/128 to 1/32.
      word = ((state ^ (state >> 32U)) & 0x80ffffff'80ffffffU) | 0x3c000000'3c000000U;
    }
    const Bytes piece = std::min(size, 1_MiB);
    out.write(reinterpret_cast<const char*>(words.data()),
              static_cast<std::streamsize>(piece.count()));
    size -= piece;
  }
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
  std::string header(kHeaderStart);
  Bytes total;
  for (const Entry& entry : ListTensors(shape)) {
    TG_ASSIGN_OR_RETURN(const Bytes size, ContiguousSize(Dtype::kF32, entry.shape));
    absl::StrAppendFormat(&header, R"(,"%s":{"dtype":"F32","shape":[%s],"data_offsets":[%d,%d]})",
                          entry.name, absl::StrJoin(entry.shape, ","), total.count(),
                          (total + size).count());
    total += size;
  }
  header += '}';
  const uint64_t length = RoundUp(Bytes(header.size()), 8_B).count();
  header.resize(length, ' ');

  std::error_code error;
  fs::create_directories(folder, error);
  if (error) return absl::InvalidArgumentError(absl::StrCat(folder, ": ", error.message()));
  const std::string path = fs::path(folder) / "model.safetensors";
  TG_RETURN_IF_ERROR(CheckReplaceable(path));

  const std::string partial = path + ".partial";
  std::ofstream out(partial, std::ios::binary);
  out.write(reinterpret_cast<const char*>(&length), sizeof(length)) << header;
  WriteWeights(out, total);
  if (out) out.close();
  if (out) {
    fs::rename(partial, path, error);
  } else {
    error.assign(errno, std::generic_category());
  }
  if (out && !error) return total;
  const std::string cause = error.message();
  fs::remove(partial, error);
  return absl::UnavailableError(absl::StrCat(path, ": cannot write ", total, ": ", cause));
}

}  // namespace tidegate::tools
