// The optimizer's two kernels. They define its arithmetic, which the host's vector code repeats.
//
// Each operation is rounded by itself, as IEEE 754 says: whoever compiles this must turn off fused
// multiply-adds.

#ifndef TIDEGATE_TRAINING_KERNELS_ADAMW_BODY_H_
#define TIDEGATE_TRAINING_KERNELS_ADAMW_BODY_H_

#include <cmath>
#include <cstdint>
#include <cstring>

#include "tidegate/device/cuda/kernel_body.h"
#include "tidegate/memory/kernels/convert_body.h"

namespace tidegate::internal {

// What PyTorch works out in double precision, once for a tensor.
struct AdamWFactors {
  float clip;
  // 1 - learning_rate * weight_decay
  float decay;
  // Like torch.lerp, the first moment starts from the nearer end, so that both ends are exact. This
  // is 1 - beta1 to start from the old moment, or -beta1 to start from the gradient.
  float toward_gradient;
  float beta2;
  float one_minus_beta2;
  // sqrt(1 - beta2^step)
  float correction;
  float epsilon;
  // learning_rate / (1 - beta1^step)
  float step_size;
};

struct AdamWParameters {
  float* weights;
  const float* gradient;
  float* first_moment;
  float* second_moment;
  // May be null.
  uint16_t* bf16_weights;
  uint64_t count;
  AdamWFactors factors;
};

TG_HOST_DEVICE void AdamWBody(const AdamWParameters& p, uint64_t thread, uint64_t threads) {
  const AdamWFactors f = p.factors;
  for (uint64_t i = thread; i < p.count; i += threads) {
    const float g = p.gradient[i] * f.clip;
    const float old_m = p.first_moment[i];
    const float m = (f.toward_gradient > 0 ? old_m : g) + f.toward_gradient * (g - old_m);
    const float v = p.second_moment[i] * f.beta2 + f.one_minus_beta2 * g * g;
    const float w =
        p.weights[i] * f.decay - f.step_size * m / (std::sqrt(v) / f.correction + f.epsilon);
    p.first_moment[i] = m;
    p.second_moment[i] = v;
    p.weights[i] = w;
    if (p.bf16_weights != nullptr) {
      uint32_t bits = 0;
      std::memcpy(&bits, &w, sizeof(bits));
      p.bf16_weights[i] = Bf16Format::Narrow(bits);
    }
  }
}

// Values are summed in blocks, and in each block by lane: value i goes to lane i % kSumLanes. So a
// warp reads whole lines of memory, and a vector of any width adds in the same order.
inline constexpr uint64_t kSumLanes = 32;
inline constexpr uint64_t kSumBlock = kSumLanes * 1024;

TG_HOST_DEVICE uint64_t CountPartialSums(uint64_t count) {
  return (count + kSumBlock - 1) / kSumBlock * kSumLanes;
}

struct SumSquaresParameters {
  const float* values;
  uint64_t count;
  double* partial_sums;
};

TG_HOST_DEVICE void SumSquaresBody(const SumSquaresParameters& p, uint64_t thread,
                                   uint64_t threads) {
  for (uint64_t part = thread; part < CountPartialSums(p.count); part += threads) {
    const uint64_t begin = part / kSumLanes * kSumBlock;
    const uint64_t end = begin + kSumBlock < p.count ? begin + kSumBlock : p.count;
    double sum = 0;
    for (uint64_t i = begin + part % kSumLanes; i < end; i += kSumLanes) {
      const double value = p.values[i];
      sum += value * value;
    }
    p.partial_sums[part] = sum;
  }
}

}  // namespace tidegate::internal

#endif  // TIDEGATE_TRAINING_KERNELS_ADAMW_BODY_H_
