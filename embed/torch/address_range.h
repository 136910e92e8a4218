// The addresses of a pool, by which a deleter tells its memory from others' without a lock.

#ifndef TIDEGATE_EMBED_TORCH_ADDRESS_RANGE_H_
#define TIDEGATE_EMBED_TORCH_ADDRESS_RANGE_H_

#include <cstdint>

#include "tidegate/tidegate.h"
#include "tidegate/torch/errors.h"

namespace tidegate::pytorch {

struct AddressRange {
  // Returns the pool's range, which is empty if the device cannot map memory. The call initialises
  // the device.
  static AddressRange Of(tg_runtime* runtime) {
    AddressRange range;
    Check(tg_pool_range(runtime, -1, &range.start, &range.size));
    return range;
  }

  bool Contains(const void* address) const {
    return reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(start) < size;
  }

  void* start = nullptr;
  uint64_t size = 0;
};

}  // namespace tidegate::pytorch

#endif  // TIDEGATE_EMBED_TORCH_ADDRESS_RANGE_H_
