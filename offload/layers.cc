#include "tidegate/offload/layers.h"

#include <algorithm>
#include <cstddef>
#include <map>
#include <string_view>
#include <tuple>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"

namespace tidegate {
namespace {

// The text before the number, then the number as its length and digits, which orders numbers of
// any size, then the whole name, which keeps "h.01" and "h.1" apart.
using Key = std::tuple<std::string_view, size_t, std::string_view, std::string_view>;

Key KeyOf(std::string_view name) {
  for (const std::string_view separators : {"./", "./_-"}) {
    for (std::string_view part : absl::StrSplit(name, absl::ByAnyChar(separators))) {
      if (part.empty() || !std::ranges::all_of(part, absl::ascii_isdigit)) continue;
      const auto at = static_cast<size_t>(part.data() - name.data());
      const std::string_view layer = name.substr(0, at + part.size());
      part.remove_prefix(std::min(part.find_first_not_of('0'), part.size() - 1));
      return {name.substr(0, at), part.size(), part, layer};
    }
  }
  return {name, 0, "", name};
}

}  // namespace

std::vector<Layer> FindLayers(std::span<const TensorInfo> tensors) {
  std::map<Key, std::vector<const TensorInfo*>> groups;
  for (const TensorInfo& tensor : tensors) groups[KeyOf(tensor.name)].push_back(&tensor);

  std::vector<Layer> layers;
  layers.reserve(groups.size());
  for (auto& [key, members] : groups) {
    std::ranges::stable_sort(members, {}, [](const TensorInfo* tensor) {
      const FileRange& data = tensor->data;
      return std::pair(data.file ? std::string_view(data.file->path) : "", data.offset);
    });
    layers.push_back({.name = std::string(std::get<3>(key)), .tensors = std::move(members)});
  }
  return layers;
}

}  // namespace tidegate
