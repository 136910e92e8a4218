#include "tidegate/tools/kernels/kernels.h"

#include <algorithm>

#include "libdeflate.h"
#include "tidegate/base/status.h"
#include "tidegate/tools/kernels/crc32_body.h"
#include "tidegate/tools/kernels/image.h"
#include "tidegate/tools/kernels/pattern_body.h"

namespace tidegate::tools {
namespace {

void Crc32OnHost(const void* parameters) {
  const auto& p = *static_cast<const Crc32Parameters*>(parameters);
  *p.crc = libdeflate_crc32(0, p.data, p.size);
}

void PatternOnHost(const void* parameters) {
  PatternBody(*static_cast<const PatternParameters*>(parameters), 0, 1);
}

constexpr Kernel kCrc32{"tg_crc32", Crc32OnHost, internal::kToolKernelsImage};
constexpr Kernel kPattern{"tg_pattern", PatternOnHost, internal::kToolKernelsImage};

template <typename Parameters>
absl::Status Launch(Backend& backend, StreamHandle stream, const Kernel& kernel,
                    const Parameters& parameters) {
  // A thread gets about a kibibyte, which outweighs the cost of combining its CRC with the rest.
  constexpr uint32_t kThreads = 256;
  constexpr uint64_t kMostBlocks = 2048;
  const auto blocks =
      static_cast<uint32_t>(std::min(parameters.size / 1024 / kThreads + 1, kMostBlocks));
  return backend.Launch(stream, kernel, {.blocks = blocks, .threads_per_block = kThreads},
                        std::as_bytes(std::span(&parameters, 1)));
}

}  // namespace

absl::Status LoadKernels(Backend& backend, int device) {
  TG_RETURN_IF_ERROR(backend.LoadKernel(device, kCrc32));
  return backend.LoadKernel(device, kPattern);
}

// NOLINTBEGIN(readability-non-const-parameter): the kernels write through these pointers.
absl::Status LaunchCrc32(Backend& backend, StreamHandle stream, std::span<const std::byte> data,
                         uint32_t* crc) {
  const auto* bytes = reinterpret_cast<const unsigned char*>(data.data());
  return Launch(backend, stream, kCrc32, Crc32Parameters{bytes, data.size(), crc});
}

absl::Status WritePattern(Backend& backend, StreamHandle stream, std::span<std::byte> block,
                          uint32_t tag) {
  return Launch(backend, stream, kPattern,
                PatternParameters{block.data(), block.size(), tag, nullptr});
}

absl::Status CheckPattern(Backend& backend, StreamHandle stream, std::span<std::byte> block,
                          uint32_t tag, uint32_t* damaged) {
  return Launch(backend, stream, kPattern,
                PatternParameters{block.data(), block.size(), tag, damaged});
}
// NOLINTEND(readability-non-const-parameter)

}  // namespace tidegate::tools
