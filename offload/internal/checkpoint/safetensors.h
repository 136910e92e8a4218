// Parsers for the safetensors format and its shard index, on bytes in memory.
//
// A file is a 64-bit little-endian length, a JSON header of that length, and the tensors' bytes
// with no gaps. The parsers trust nothing, take time and memory in proportion to their input, and
// keep no state. Every error is kInvalidArgument. Checkpoint applies them to files.

#ifndef TIDEGATE_OFFLOAD_INTERNAL_CHECKPOINT_SAFETENSORS_H_
#define TIDEGATE_OFFLOAD_INTERNAL_CHECKPOINT_SAFETENSORS_H_

#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "tidegate/base/bytes.h"
#include "tidegate/offload/internal/checkpoint/tensor_list.h"
#include "tidegate/offload/tensor_info.h"

namespace tidegate::internal::safetensors {

inline constexpr Bytes kLengthSize = 8_B;

// Returns the length of the header, checked against the limit and the size of the file. `start` is
// the beginning of the file. Pass 64 bytes if the file has that many, so that the error can name a
// file of another format.
absl::StatusOr<Bytes> ParseHeaderLength(std::string_view start, Bytes file_size);

// Returns the tensors sorted by offset, and checks that they fill the rest of the file exactly.
// Their `data.file` is left unset.
absl::StatusOr<std::vector<TensorInfo>> ParseHeader(std::string_view header, Bytes file_size);

// Maps each tensor's name to its shard, a relative path that stays inside the index's folder.
using Index = std::map<std::string, std::string>;
absl::StatusOr<Index> ParseIndex(std::string_view text);

}  // namespace tidegate::internal::safetensors

#endif  // TIDEGATE_OFFLOAD_INTERNAL_CHECKPOINT_SAFETENSORS_H_
