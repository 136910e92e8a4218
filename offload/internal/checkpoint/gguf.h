// A parser for the header of a GGUF file, of version 2 or 3.
//
// A file is "GGUF", a version, the numbers of tensors and of metadata entries, those entries, each
// tensor's name, shape, type and offset, and then the tensors' bytes, each padded to the file's
// alignment. Of the metadata, only what locates tensors is kept. The parser trusts nothing, takes
// time and memory in proportion to the header, and keeps no state. Its own errors are
// kInvalidArgument.

#ifndef TIDEGATE_OFFLOAD_INTERNAL_CHECKPOINT_GGUF_H_
#define TIDEGATE_OFFLOAD_INTERNAL_CHECKPOINT_GGUF_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "tidegate/base/bytes.h"
#include "tidegate/offload/tensor_info.h"

namespace tidegate::internal::gguf {

inline constexpr std::string_view kMagic = "GGUF";
inline constexpr Bytes kDefaultAlignment = 32_B;
inline constexpr size_t kMaxArrayDepth = 64;

struct Header {
  // Where the list of tensors ends.
  Bytes size;
  // In the order of the list. Offsets count from the first tensor, and `data.file` is unset.
  std::vector<TensorInfo> tensors;
  // general.alignment, which is a power of two.
  std::optional<uint64_t> alignment;
  // split.no (from 0), split.count and split.tensors.count.
  std::optional<uint64_t> part;
  std::optional<uint64_t> parts;
  std::optional<uint64_t> tensors_in_all_parts;
};

// Returns `length` bytes of the file from `offset` on, or as many as it has.
using ReadBytes = absl::FunctionRef<absl::StatusOr<std::string>(uint64_t offset, Bytes length)>;

// A header does not give its own length, so this asks for the file piece by piece.
absl::StatusOr<Header> ParseHeader(ReadBytes read, Bytes file_size);

// Returns the tensors sorted by offset, which then counts from the start of the file, and checks
// that they fill the file. For a later part of a split file, `first_alignment` is the first part's.
absl::StatusOr<std::vector<TensorInfo>> Locate(const Header& header, Bytes file_size,
                                               Bytes first_alignment = kDefaultAlignment);

}  // namespace tidegate::internal::gguf

#endif  // TIDEGATE_OFFLOAD_INTERNAL_CHECKPOINT_GGUF_H_
