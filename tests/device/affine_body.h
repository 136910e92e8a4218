// The body of the kernel that the conformance suite launches.

#ifndef TIDEGATE_TESTS_DEVICE_AFFINE_BODY_H_
#define TIDEGATE_TESTS_DEVICE_AFFINE_BODY_H_

#include <cstdint>

#include "tidegate/device/cuda/kernel_body.h"

namespace tidegate::test {

struct AffineParameters {
  uint32_t* values;
  uint64_t count;
  uint32_t factor;
  uint32_t offset;
};

// Two launches do not commute, so the result shows their order.
TG_HOST_DEVICE void Affine(const AffineParameters& p, uint64_t thread, uint64_t threads) {
  for (uint64_t i = thread; i < p.count; i += threads) {
    p.values[i] = (p.values[i] * p.factor) + p.offset;
  }
}

}  // namespace tidegate::test

#endif  // TIDEGATE_TESTS_DEVICE_AFFINE_BODY_H_
