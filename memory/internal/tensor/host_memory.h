// Pageable memory for a host tensor's bytes.

#ifndef TIDEGATE_MEMORY_INTERNAL_TENSOR_HOST_MEMORY_H_
#define TIDEGATE_MEMORY_INTERNAL_TENSOR_HOST_MEMORY_H_

#include <cstddef>
#include <cstdlib>
#include <memory>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "tidegate/base/bytes.h"

namespace tidegate::internal {

// Unlike a vector, it spends no time on zeros, and running out is an error that the caller gets.
inline absl::StatusOr<std::shared_ptr<std::byte>> AllocatePageable(Bytes size) {
  if (size == Bytes()) return nullptr;
  void* const memory = std::malloc(size.count());
  if (memory == nullptr) {
    return absl::ResourceExhaustedError(absl::StrCat("the host has no room for ", size));
  }
  return std::shared_ptr<std::byte>(static_cast<std::byte*>(memory), std::free);
}

}  // namespace tidegate::internal

#endif  // TIDEGATE_MEMORY_INTERNAL_TENSOR_HOST_MEMORY_H_
