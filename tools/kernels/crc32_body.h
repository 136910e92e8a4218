// The CUDA form of the CRC-32 kernel.
//
// The CRC of a whole is the exclusive-or of its slices' CRCs, each multiplied by x to the number of
// bits that follow the slice. So every thread takes a slice, and none waits for another.

#ifndef TIDEGATE_TOOLS_KERNELS_CRC32_BODY_H_
#define TIDEGATE_TOOLS_KERNELS_CRC32_BODY_H_

#include <cstdint>
#include <cstring>

#include "tidegate/device/cuda/kernel_body.h"

namespace tidegate::tools {

struct Crc32Parameters {
  // Aligned to four bytes.
  const unsigned char* data;
  uint64_t size;
  // Zero before the launch.
  uint32_t* crc;
};

// Arithmetic modulo zlib's polynomial, in its bit order: the top bit is the constant term.
TG_HOST_DEVICE uint32_t CrcTimesX(uint32_t a, int times) {
  for (int i = 0; i < times; ++i) a = (a >> 1U) ^ (0xedb88320U & (0U - (a & 1U)));
  return a;
}

TG_HOST_DEVICE uint32_t CrcMultiply(uint32_t a, uint32_t b) {
  uint32_t product = 0;
  for (; a != 0; a <<= 1U, b = CrcTimesX(b, 1)) product ^= b & (0U - (a >> 31U));
  return product;
}

TG_HOST_DEVICE void Crc32Body(const Crc32Parameters& p, uint64_t thread, uint64_t threads) {
  const uint64_t slice = (p.size / threads / 4 + 1) * 4;
  uint64_t at = thread * slice;
  if (at >= p.size) return;
  const uint64_t end = p.size - at < slice ? p.size : at + slice;

  uint32_t crc = ~0U;
  for (; at + 4 <= end; at += 4) {
    uint32_t word = 0;
    std::memcpy(&word, __builtin_assume_aligned(p.data + at, 4), 4);
    crc = CrcTimesX(crc ^ word, 32);
  }
  for (; at < end; ++at) crc = CrcTimesX(crc ^ p.data[at], 8);
  crc = ~crc;

  uint32_t power = CrcTimesX(1U << 31U, 8);
  for (uint64_t after = p.size - end; after != 0; after >>= 1U) {
    if ((after & 1U) != 0) crc = CrcMultiply(crc, power);
    power = CrcMultiply(power, power);
  }
#ifdef __CUDA_ARCH__
  atomicXor(p.crc, crc);
#else
  __atomic_fetch_xor(p.crc, crc, __ATOMIC_RELAXED);
#endif
}

}  // namespace tidegate::tools

#endif  // TIDEGATE_TOOLS_KERNELS_CRC32_BODY_H_
