// Strided copies and casts, on the calling thread or on a stream. Thread-safe.

#ifndef TIDEGATE_MEMORY_KERNELS_CONVERT_H_
#define TIDEGATE_MEMORY_KERNELS_CONVERT_H_

#include <cstddef>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tidegate/device/backend.h"
#include "tidegate/memory/dtype.h"
#include "tidegate/memory/kernels/convert_body.h"
#include "tidegate/memory/layout.h"

namespace tidegate::internal {

// Dtypes that are packed within a byte give kCopy1, for which the caller counts bytes.
absl::StatusOr<Conversion> ChooseConversion(Dtype to, Dtype from);

// The pointers are to the first elements, so the layouts' offsets are not used.
// REQUIRES: the shapes are equal and not empty, and nothing written overlaps anything else.
struct ConvertJob {
  Conversion conversion;
  std::byte* to;
  const Layout& to_layout;
  const std::byte* from;
  const Layout& from_layout;
};

void ConvertOnHost(const ConvertJob& job);
absl::Status LaunchConvert(Backend& backend, StreamHandle stream, const ConvertJob& job);

}  // namespace tidegate::internal

#endif  // TIDEGATE_MEMORY_KERNELS_CONVERT_H_
