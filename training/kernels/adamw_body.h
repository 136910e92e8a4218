// The optimizer's two kernels. They define its arithmetic, which the host's vector code repeats.
//
// Each operation is rounded by itself, as IEEE 754 says: whoever compiles this must turn off fused
// multiply-adds.

#ifndef TIDEGATE_TRAINING_KERNELS_ADAMW_BODY_H_
#define TIDEGATE_TRAINING_KERNELS_ADAMW_BODY_H_

#include <array>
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

// A thread sums this many lanes, which it reads in one load.
inline constexpr uint64_t kLanesPerThread = 4;

TG_HOST_DEVICE void SumSquaresBody(const SumSquaresParameters& p, uint64_t thread,
                                   uint64_t threads) {
  using Lanes = Pack<float, kLanesPerThread>;
  // A lane's additions depend on each other. So a thread first loads this many rows, all at once,
  // to keep the memory busy.
  constexpr uint64_t kRows = 16;
  for (uint64_t part = thread * kLanesPerThread; part < CountPartialSums(p.count);
       part += threads * kLanesPerThread) {
    const uint64_t begin = part / kSumLanes * kSumBlock;
    const uint64_t end = begin + kSumBlock < p.count ? begin + kSumBlock : p.count;
    std::array<double, kLanesPerThread> sums = {};
    uint64_t at = begin + part % kSumLanes;
    for (; Lanes::IsAligned(p.values) && at + kRows * kSumLanes <= end; at += kRows * kSumLanes) {
      std::array<Lanes, kRows> rows;
      for (uint64_t row = 0; row < kRows; ++row)
        rows[row] = Lanes::Load(p.values + at + row * kSumLanes);
      for (uint64_t i = 0; i < kRows * kLanesPerThread; ++i) {
        const double value = rows[i / kLanesPerThread].items[i % kLanesPerThread];
        sums[i % kLanesPerThread] += value * value;
      }
    }
    for (uint64_t lane = 0; lane < kLanesPerThread; ++lane) {
      for (uint64_t i = at + lane; i < end; i += kSumLanes) {
        const double value = p.values[i];
        sums[lane] += value * value;
      }
      p.partial_sums[part + lane] = sums[lane];
    }
  }
}

// Several tensors' work as one launch, whose threads are divided among them.
template <typename Parameters>
struct Batch {
  // A kernel's parameters may take 4 KiB.
  static constexpr uint32_t kMost = 4000 / (sizeof(Parameters) + sizeof(uint32_t));

  std::array<Parameters, kMost> tensors;
  // The thread after the last of each tensor. The last of these is the size of the grid.
  std::array<uint32_t, kMost> ends;
  uint32_t count;
};

template <typename Parameters, typename Body>
TG_HOST_DEVICE void RunInBatch(const Batch<Parameters>& batch, uint64_t thread, Body body) {
  uint32_t tensor = 0;
  while (batch.ends[tensor] <= thread) ++tensor;
  const uint32_t first = tensor == 0 ? 0 : batch.ends[tensor - 1];
  const Parameters parameters = batch.tensors[tensor];
  body(parameters, thread - first, batch.ends[tensor] - first);
}

TG_HOST_DEVICE void AdamWBatchBody(const Batch<AdamWParameters>& batch, uint64_t thread,
                                   uint64_t /*threads*/) {
  RunInBatch(batch, thread, [](const auto&... arguments) { AdamWBody(arguments...); });
}

TG_HOST_DEVICE void SumSquaresBatchBody(const Batch<SumSquaresParameters>& batch, uint64_t thread,
                                        uint64_t /*threads*/) {
  RunInBatch(batch, thread, [](const auto&... arguments) { SumSquaresBody(arguments...); });
}

}  // namespace tidegate::internal

#endif  // TIDEGATE_TRAINING_KERNELS_ADAMW_BODY_H_
