// The kernel of the tests' model: a chain of layers that work element by element.

#ifndef TIDEGATE_TESTS_TRAINING_CHAIN_BODY_H_
#define TIDEGATE_TESTS_TRAINING_CHAIN_BODY_H_

#include <cstdint>
#include <cstring>

#include "tidegate/device/cuda/kernel_body.h"

namespace tidegate::test {

struct ChainParameters {
  uint64_t width;
  bool backward;
  bool bf16;
  // Makes the first layer's input.
  float seed;
  float loss_scale;
  const void* weight;
  const void* bias;
  const float* input;
  float* saved;
  float* output;
  // These four may be null.
  float* running_sum;
  float* weight_gradient;
  float* bias_gradient;
  float* input_gradient;
  const float* output_gradient;
  // Set for the last layer.
  double* loss_sum;
};

TG_HOST_DEVICE float ChainValue(const void* values, uint64_t i, bool bf16) {
  if (!bf16) return static_cast<const float*>(values)[i];
  const uint32_t bits = uint32_t{static_cast<const uint16_t*>(values)[i]} << 16;
  float value = 0;
  memcpy(&value, &bits, sizeof(value));
  return value;
}

// For one thread.
TG_HOST_DEVICE void Chain(const ChainParameters& p, uint64_t /*thread*/, uint64_t /*threads*/) {
  if (p.loss_sum != nullptr) *p.loss_sum = 0;
  for (uint64_t i = 0; i < p.width; ++i) {
    const float x = p.input != nullptr ? p.input[i] : p.seed + (static_cast<float>(i % 17) / 16);
    const float w = ChainValue(p.weight, i, p.bf16);
    const bool was_saved = p.backward && p.loss_sum == nullptr;
    const float z = was_saved ? p.saved[i] : (x * w) + ChainValue(p.bias, i, p.bf16);
    const float damping = 1 / (1 + (z < 0 ? -z : z));
    if (!p.backward) {
      p.saved[i] = z;
      p.output[i] = (z * damping) + (x / 2);
      if (p.running_sum != nullptr) p.running_sum[i] += p.output[i];
      continue;
    }
    if (p.loss_sum != nullptr) *p.loss_sum += z * z;
    const float dy = was_saved ? p.output_gradient[i] : 0;
    const float dz = was_saved ? dy * damping * damping : 2 * z * p.loss_scale;
    if (p.weight_gradient != nullptr) p.weight_gradient[i] += dz * x;
    if (p.bias_gradient != nullptr) p.bias_gradient[i] += dz;
    if (p.input_gradient != nullptr) p.input_gradient[i] = (dz * w) + (dy / 2);
  }
}

}  // namespace tidegate::test

#endif  // TIDEGATE_TESTS_TRAINING_CHAIN_BODY_H_
