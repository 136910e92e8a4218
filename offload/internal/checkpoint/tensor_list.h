// The limits and checks that every format's list of tensors shares. Every error is
// kInvalidArgument.

#ifndef TIDEGATE_OFFLOAD_INTERNAL_CHECKPOINT_TENSOR_LIST_H_
#define TIDEGATE_OFFLOAD_INTERNAL_CHECKPOINT_TENSOR_LIST_H_

#include <cstddef>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "tidegate/base/bytes.h"
#include "tidegate/base/internal/quote.h"
#include "tidegate/offload/tensor_info.h"

namespace tidegate::internal {

// The largest header or index that is accepted. The safetensors library has the same limit.
inline constexpr Bytes kMaxHeaderSize = 100'000'000_B;
inline constexpr size_t kMaxTensors = 1'000'000;
inline constexpr size_t kMaxRank = 32;
inline constexpr size_t kMaxNameLength = 4096;

template <typename... Parts>
absl::Status Invalid(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

template <typename... Parts>
absl::Status BadTensor(std::string_view name, const Parts&... parts) {
  return Invalid("tensor ", Quote(name), ": ", parts...);
}

// `parts` say what the end of the file cuts off.
template <typename... Parts>
absl::Status Truncated(Bytes file_size, const Parts&... parts) {
  return Invalid("the file is truncated: it ends at byte ", file_size.count(), ", ", parts...,
                 ". Download or copy it again.");
}

absl::Status CheckNamesDiffer(const std::vector<TensorInfo>& tensors);

// Makes offsets that count from `data_start` count from the start of the file, and sorts by them.
// Checks that the tensors fill the rest of the file with no overlap, and with no gap but the
// padding that takes each to a multiple of `alignment`.
// REQUIRES: `data_start` is such a multiple, and no offset or length is above 2^63.
absl::Status PlaceTensors(std::vector<TensorInfo>& tensors, Bytes data_start, Bytes alignment,
                          Bytes file_size);

}  // namespace tidegate::internal

#endif  // TIDEGATE_OFFLOAD_INTERNAL_CHECKPOINT_TENSOR_LIST_H_
