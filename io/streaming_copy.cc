#include "tidegate/io/streaming_copy.h"

#include <emmintrin.h>

#include <algorithm>
#include <cstdint>

namespace tidegate::internal {

void StreamingCopy(std::byte* to, std::span<const std::byte> from) {
  // Only whole cache lines are written without being read first.
  constexpr size_t kLine = 64;
  size_t at = std::min(from.size(), -reinterpret_cast<uintptr_t>(to) % kLine);
  std::copy_n(from.data(), at, to);
  for (; at + kLine <= from.size(); at += kLine) {
    const auto* const source = reinterpret_cast<const __m128i*>(from.data() + at);
    auto* const target = reinterpret_cast<__m128i*>(to + at);
    for (size_t i = 0; i < kLine / sizeof(__m128i); ++i)
      _mm_stream_si128(target + i, _mm_loadu_si128(source + i));
  }
  std::ranges::copy(from.subspan(at), to + at);
  // Non-temporal stores are not ordered with the release that publishes them.
  _mm_sfence();
}

}  // namespace tidegate::internal
