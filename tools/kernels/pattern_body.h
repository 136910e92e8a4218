// The kernel behind `replay --verify`: it writes a block's pattern, or checks it.
//
// Every word depends on its block and its place, so any overlap of two blocks shows.

#ifndef TIDEGATE_TOOLS_KERNELS_PATTERN_BODY_H_
#define TIDEGATE_TOOLS_KERNELS_PATTERN_BODY_H_

#include <cstdint>

#include "tidegate/device/cuda/kernel_body.h"

namespace tidegate::tools {

struct PatternParameters {
  // Aligned to eight bytes.
  void* data;
  uint64_t size;
  // Names the block. Not zero.
  uint32_t tag;
  // Null to write. Otherwise it checks, and on a difference stores `tag` here.
  uint32_t* damaged;
};

TG_HOST_DEVICE void PatternBody(const PatternParameters& p, uint64_t thread, uint64_t threads) {
  auto* const words = static_cast<uint64_t*>(p.data);
  const uint64_t count = p.size / 8;
  auto* const tail = reinterpret_cast<unsigned char*>(words + count);
  const uint64_t tail_size = p.size % 8;
  const uint64_t seed = p.tag * 0x9e3779b97f4a7c15U;
  const auto tail_value = static_cast<unsigned char>(p.tag % 255 + 1);

  if (p.damaged == nullptr) {
    for (uint64_t i = thread; i < count; i += threads) words[i] = seed + i;
    for (uint64_t i = thread; i < tail_size; i += threads) tail[i] = tail_value;
    return;
  }
  uint64_t difference = 0;
  for (uint64_t i = thread; i < count; i += threads) difference |= words[i] ^ (seed + i);
  for (uint64_t i = thread; i < tail_size; i += threads) difference |= tail[i] ^ tail_value;
  if (difference == 0) return;
#ifdef __CUDA_ARCH__
  atomicExch(p.damaged, p.tag);
#else
  __atomic_store_n(p.damaged, p.tag, __ATOMIC_RELAXED);
#endif
}

}  // namespace tidegate::tools

#endif  // TIDEGATE_TOOLS_KERNELS_PATTERN_BODY_H_
