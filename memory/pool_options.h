// The settings of a Pool, as a plain value.

#ifndef TIDEGATE_MEMORY_POOL_OPTIONS_H_
#define TIDEGATE_MEMORY_POOL_OPTIONS_H_

#include <optional>

#include "tidegate/base/bytes.h"

namespace tidegate {

struct PoolOptions {
  // Sizes are rounded up to this power of two, from 256 bytes to the granule. Blocks are aligned to
  // it too, except on a backend that cannot map, whose segments promise only 256 bytes.
  Bytes alignment = 256_B;
  // The unit in which the pool grows and shrinks, if that is to be larger than the backend's own: a
  // power of two.
  std::optional<Bytes> granule;
  // Keeps blocks of up to an eighth of a granule together, so that a few small, long-lived blocks
  // do not each keep a granule mapped. That takes up to two more granules for each stream. Use it
  // when lifetimes are unknown, and not for a budget that is planned to the granule.
  bool separate_small_blocks = false;
};

}  // namespace tidegate

#endif  // TIDEGATE_MEMORY_POOL_OPTIONS_H_
