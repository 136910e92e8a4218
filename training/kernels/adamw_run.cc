#include "tidegate/training/kernels/adamw_run.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>

// Highway compiles this file once for each of AVX-512, AVX2, SSE2 and no vectors at all.
#define HWY_DISABLED_TARGETS (~(HWY_AVX3 | HWY_AVX2 | HWY_SSE2 | HWY_EMU128 | HWY_SCALAR))
#define HWY_TARGET_INCLUDE "training/kernels/adamw_run.cc"
#include "hwy/foreach_target.h"
// Highway requires these includes to come after foreach_target.h.
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace tidegate::internal::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

constexpr hn::ScalableTag<float> kF32;
constexpr hn::ScalableTag<double> kF64;
constexpr hn::RebindToUnsigned<decltype(kF32)> kU32;
constexpr hn::Rebind<uint16_t, decltype(kF32)> kHalfU16;
constexpr hn::Rebind<float, decltype(kF64)> kHalfF32;
constexpr size_t kFloats = hn::MaxLanes(kF32);
constexpr size_t kDoubles = hn::MaxLanes(kF64);

// The vector form of Bf16Format::Narrow().
HWY_INLINE auto ToBf16(hn::Vec<decltype(kF32)> x) {
  const auto bits = hn::BitCast(kU32, x);
  const auto odd = hn::ShiftRight<16>(bits) & hn::Set(kU32, 1);
  const auto rounded =
      hn::IfThenElse(hn::RebindMask(kU32, hn::IsNaN(x)), bits | hn::Set(kU32, F32Format::kQuiet),
                     bits + odd + hn::Set(kU32, 0x7fff));
  return hn::TruncateTo(kHalfU16, hn::ShiftRight<16>(rounded));
}

void AdamWForTarget(const AdamWParameters& parameters, uint64_t begin, uint64_t end) {
  // A local copy lets the compiler keep the values in registers, since no store can alias it.
  const AdamWParameters p = parameters;
  const AdamWFactors& f = p.factors;
  const bool from_moment = f.toward_gradient > 0;
  const auto clip = hn::Set(kF32, f.clip);
  const auto decay = hn::Set(kF32, f.decay);
  const auto toward_gradient = hn::Set(kF32, f.toward_gradient);
  const auto beta2 = hn::Set(kF32, f.beta2);
  const auto one_minus_beta2 = hn::Set(kF32, f.one_minus_beta2);
  const auto correction = hn::Set(kF32, f.correction);
  const auto epsilon = hn::Set(kF32, f.epsilon);
  const auto step_size = hn::Set(kF32, f.step_size);

  uint64_t i = begin;
  for (; i + kFloats <= end; i += kFloats) {
    const auto g = hn::LoadU(kF32, p.gradient + i) * clip;
    const auto old_m = hn::LoadU(kF32, p.first_moment + i);
    const auto m = (from_moment ? old_m : g) + toward_gradient * (g - old_m);
    const auto v = hn::LoadU(kF32, p.second_moment + i) * beta2 + one_minus_beta2 * g * g;
    const auto w = hn::LoadU(kF32, p.weights + i) * decay -
                   step_size * m / (hn::Sqrt(v) / correction + epsilon);
    hn::StoreU(m, kF32, p.first_moment + i);
    hn::StoreU(v, kF32, p.second_moment + i);
    hn::StoreU(w, kF32, p.weights + i);
    if (p.bf16_weights != nullptr) hn::StoreU(ToBf16(w), kHalfU16, p.bf16_weights + i);
  }
  AdamWParameters rest = parameters;
  rest.count = end;
  AdamWBody(rest, i, 1);
}

// Adds the square of value i to `lanes[i % kSumLanes]`.
HWY_INLINE void AddSquares(const float* values, uint64_t count, double* lanes) {
  const uint64_t whole = count - count % kSumLanes;
  for (size_t lane = 0; lane < kSumLanes; lane += kDoubles) {
    auto sum = hn::LoadU(kF64, lanes + lane);
    HWY_UNROLL(4)
    for (uint64_t i = lane; i < lane + whole; i += kSumLanes) {
      const auto value = hn::PromoteTo(kF64, hn::LoadU(kHalfF32, values + i));
      // A float's square is exact in a double, so fusing changes nothing.
      sum = hn::MulAdd(value, value, sum);
    }
    hn::StoreU(sum, kF64, lanes + lane);
  }
  for (uint64_t i = whole; i < count; ++i) lanes[i - whole] += double{values[i]} * values[i];
}

void SumSquaresForTarget(const SumSquaresParameters& p, uint64_t begin, uint64_t end) {
  // Several blocks are summed in an interleaved order, because memory is read faster in several
  // places at once.
  constexpr uint64_t kGroup = 4 * kSumBlock;
  constexpr uint64_t kTurn = 2 * kSumLanes;
  const auto lanes = [&](uint64_t i) { return p.partial_sums + i / kSumBlock * kSumLanes; };
  std::fill(lanes(begin), p.partial_sums + CountPartialSums(end), 0.0);
  uint64_t group = begin;
  for (; group + kGroup <= end; group += kGroup) {
    for (uint64_t turn = group; turn < group + kSumBlock; turn += kTurn) {
      for (uint64_t i = turn; i < turn + kGroup; i += kSumBlock)
        AddSquares(p.values + i, kTurn, lanes(i));
    }
  }
  for (uint64_t i = group; i < end; i += kTurn)
    AddSquares(p.values + i, std::min(kTurn, end - i), lanes(i));
}

}  // namespace
}  // namespace tidegate::internal::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tidegate::internal {

HWY_EXPORT(AdamWForTarget);
HWY_EXPORT(SumSquaresForTarget);

void RunAdamW(const AdamWParameters& parameters, uint64_t begin, uint64_t end) {
  const StandardRounding rounding;
  HWY_DYNAMIC_DISPATCH(AdamWForTarget)(parameters, begin, end);
}

void RunSumSquares(const SumSquaresParameters& parameters, uint64_t begin, uint64_t end) {
  const StandardRounding rounding;
  HWY_DYNAMIC_DISPATCH(SumSquaresForTarget)(parameters, begin, end);
}

}  // namespace tidegate::internal
#endif
