#include "tidegate/offload/internal/checkpoint/tensor_list.h"

#include <algorithm>
#include <cstdint>
#include <tuple>

#include "absl/container/flat_hash_set.h"

namespace tidegate::internal {

absl::Status CheckNamesDiffer(const std::vector<TensorInfo>& tensors) {
  absl::flat_hash_set<std::string_view> names;
  for (const TensorInfo& tensor : tensors) {
    if (!names.insert(tensor.name).second) return BadTensor(tensor.name, "it is listed twice");
  }
  return absl::OkStatus();
}

absl::Status PlaceTensors(std::vector<TensorInfo>& tensors, Bytes data_start, Bytes alignment,
                          Bytes file_size) {
  for (TensorInfo& tensor : tensors) tensor.data.offset += data_start.count();
  std::ranges::sort(tensors, {}, [](const TensorInfo& tensor) {
    return std::tie(tensor.data.offset, tensor.data.length, tensor.name);
  });

  uint64_t end = data_start.count();
  const auto padded_end = [&] { return RoundUp(Bytes(end), alignment).count(); };
  std::string_view previous;
  for (const TensorInfo& tensor : tensors) {
    const uint64_t begin = tensor.data.offset;
    const uint64_t length = tensor.data.length.count();
    if (begin + length > file_size.count()) {
      return Truncated(file_size, "but tensor ", Quote(tensor.name), " ends at byte ",
                       begin + length);
    }
    if (begin < end) {
      return BadTensor(tensor.name, "at byte ", begin, " it overlaps tensor ", Quote(previous));
    }
    if (begin % alignment.count() != 0) {
      return BadTensor(tensor.name, "it starts at byte ", begin,
                       ", which is no multiple of the file's alignment, ", alignment.count());
    }
    if (begin > padded_end()) {
      return BadTensor(tensor.name, "a gap before it, from byte ", padded_end(), " to ", begin,
                       ", belongs to no tensor");
    }
    end = begin + length;
    previous = tensor.name;
  }
  if (file_size.count() <= padded_end()) return absl::OkStatus();
  const uint64_t extra = file_size.count() - padded_end();
  return Invalid("the file is complete, but has ", extra, extra == 1 ? " more byte" : " more bytes",
                 " after its last tensor. A new download would be the same if the source has them "
                 "too. Cut a copy to its right size: `truncate -s ",
                 padded_end(), " COPY`.");
}

}  // namespace tidegate::internal
