#include "tidegate/offload/layers.h"

#include <algorithm>
#include <cstddef>
#include <string_view>
#include <tuple>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "range/v3/range/conversion.hpp"
#include "range/v3/view/chunk_by.hpp"
#include "range/v3/view/transform.hpp"

namespace tidegate {
namespace {

constexpr std::string_view kDigits = "0123456789";

bool EndsInDigit(std::string_view part) {
  return !part.empty() && absl::ascii_isdigit(part.back());
}

bool IsNumber(std::string_view part) {
  return !part.empty() && std::ranges::all_of(part, absl::ascii_isdigit);
}

std::string_view LayerOf(std::string_view name) {
  // Tries the three kinds of number in layers.h in turn, so that "h.0.ln_1" and "h.0.fc1" both
  // belong to "h.0".
  for (const auto& [separators, is_numbered] :
       {std::tuple("./", &IsNumber), std::tuple("./_-", &IsNumber),
        std::tuple("./_-", &EndsInDigit)}) {
    for (const std::string_view part : absl::StrSplit(name, absl::ByAnyChar(separators))) {
      if (is_numbered(part)) return name.substr(0, part.data() - name.data() + part.size());
    }
  }
  return name;
}

// Puts each number's length before it, so that text order is numeric order at any size.
std::string NaturalKey(std::string_view name) {
  std::string key;
  for (size_t at = 0; (at = name.find_first_of(kDigits)) != std::string_view::npos;) {
    std::string_view number = name.substr(at, name.find_first_not_of(kDigits, at) - at);
    key += name.substr(0, at);
    name.remove_prefix(at + number.size());
    number.remove_prefix(std::min(number.find_first_not_of('0'), number.size()));
    absl::StrAppend(&key, absl::Dec(number.size(), absl::kZeroPad8), number);
  }
  return key.append(name);
}

struct Member {
  std::string key;
  std::string_view layer;
  const TensorInfo* tensor;
};

}  // namespace

std::vector<Layer> FindLayers(std::span<const TensorInfo> tensors) {
  std::vector<Member> members;
  members.reserve(tensors.size());
  for (const TensorInfo& tensor : tensors) {
    const std::string_view layer = LayerOf(tensor.name);
    members.push_back({.key = NaturalKey(layer), .layer = layer, .tensor = &tensor});
  }
  std::ranges::stable_sort(members, {}, [](const Member& member) {
    const FileRange& data = member.tensor->data;
    // "h.01" and "h.1" have one key, but are two layers.
    return std::tuple(std::string_view(member.key), member.layer,
                      data.file ? std::string_view(data.file->path) : "", data.offset);
  });

  const auto same_layer = [](const Member& a, const Member& b) { return a.layer == b.layer; };
  const auto to_layer = [](const auto& group) {
    return Layer{.name = std::string(group.front().layer),
                 .tensors = group | ranges::views::transform(&Member::tensor) | ranges::to_vector};
  };
  return members | ranges::views::chunk_by(same_layer) | ranges::views::transform(to_layer) |
         ranges::to_vector;
}

}  // namespace tidegate
