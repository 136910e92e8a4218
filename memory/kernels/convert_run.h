// Converts elements that lie side by side, with the best vector instructions that the processor
// has.

#ifndef TIDEGATE_MEMORY_KERNELS_CONVERT_RUN_H_
#define TIDEGATE_MEMORY_KERNELS_CONVERT_RUN_H_

#include <cstddef>

#include "tidegate/memory/kernels/convert_body.h"

namespace tidegate::internal {

// A result of at least this size would only flush the cache, so it is written with non-temporal
// stores.
inline constexpr size_t kUncachedResultBytes = size_t{16} << 20;

// Neither side needs alignment. REQUIRES: they do not overlap, and count > 0.
void ConvertRun(Conversion conversion, std::byte* to, const std::byte* from, size_t count);

}  // namespace tidegate::internal

#endif  // TIDEGATE_MEMORY_KERNELS_CONVERT_RUN_H_
