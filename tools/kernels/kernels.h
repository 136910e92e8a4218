// The command's kernels. A launch returns at once, and the caller keeps the memory alive.
// Thread-safe.

#ifndef TIDEGATE_TOOLS_KERNELS_KERNELS_H_
#define TIDEGATE_TOOLS_KERNELS_KERNELS_H_

#include <cstddef>
#include <cstdint>
#include <span>

#include "absl/status/status.h"
#include "tidegate/device/backend.h"

namespace tidegate::tools {

// Call it before timing anything: a kernel's first launch may wait for the whole device.
absl::Status LoadKernels(Backend& backend, int device);

// Stores zlib's CRC-32 of `data` in `*crc`. Both are device memory, aligned to four bytes.
// REQUIRES: `*crc` is zero when the kernel starts.
absl::Status LaunchCrc32(Backend& backend, StreamHandle stream, std::span<const std::byte> data,
                         uint32_t* crc);

// REQUIRES: `block` is aligned to eight bytes, and `tag` is not zero.
absl::Status WritePattern(Backend& backend, StreamHandle stream, std::span<std::byte> block,
                          uint32_t tag);
// Stores `tag` in `*damaged`, which is device memory, if the block no longer holds its pattern.
absl::Status CheckPattern(Backend& backend, StreamHandle stream, std::span<std::byte> block,
                          uint32_t tag, uint32_t* damaged);

}  // namespace tidegate::tools

#endif  // TIDEGATE_TOOLS_KERNELS_KERNELS_H_
