#include "tidegate/training/gpt2/internal/row_math.h"

#include <cmath>
#include <limits>

// Highway compiles this file once for each instruction set. Three keep that quick.
#define HWY_DISABLED_TARGETS (~(HWY_AVX3 | HWY_AVX2 | HWY_SSE2 | HWY_EMU128 | HWY_SCALAR))
#define HWY_TARGET_INCLUDE "training/gpt2/internal/row_math.cc"
#include "hwy/foreach_target.h"
// Highway requires these includes to come after foreach_target.h.
#include "hwy/contrib/math/math-inl.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace tidegate::internal::gpt2::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

constexpr hn::ScalableTag<float> kTag;
constexpr size_t kLanes = hn::MaxLanes(kTag);
using Floats = hn::Vec<decltype(kTag)>;

HWY_INLINE Floats All(float value) { return hn::Set(kTag, value); }

// Loads and stores one whole vector at some position in a row.
struct Whole {
  HWY_INLINE Floats Load(const float* row, float /*beyond*/ = 0) const {
    return hn::LoadU(kTag, row + start);
  }
  HWY_INLINE void Store(Floats values, float* row) const { hn::StoreU(values, kTag, row + start); }

  size_t start;
};

// Loads and stores the partial vector at the end of a row. The lanes past the end read as `beyond`.
struct Partial {
  HWY_INLINE Floats Load(const float* row, float beyond = 0) const {
    return hn::LoadNOr(All(beyond), kTag, row + start, count);
  }
  HWY_INLINE void Store(Floats values, float* row) const {
    hn::StoreN(values, kTag, row + start, count);
  }

  size_t start;
  size_t count;
};

template <typename Body>
HWY_INLINE void ForEachVector(size_t size, Body body) {
  size_t start = 0;
  for (; start + kLanes <= size; start += kLanes) body(Whole{start});
  if (start < size) body(Partial{start, size - start});
}

template <typename Term>
HWY_INLINE float Sum(size_t size, Term term) {
  Floats sum = All(0);
  ForEachVector(size, [&](auto at) HWY_ATTR { sum += term(at); });
  return hn::ReduceSum(kTag, sum);
}

void Add(const float* a, const float* b, float* sum, size_t size) {
  ForEachVector(size, [=](auto at) HWY_ATTR { at.Store(at.Load(a) + at.Load(b), sum); });
}

// (1 + tanh(u)) / 2 is sigmoid(2u), so GELU is x * sigmoid(kLinear * x + kCubic * x^3).
constexpr float kLinear = 1.5957691216057308f;  // 2 * sqrt(2 / pi)
constexpr float kCubic = kLinear * 0.044715f;

HWY_INLINE Floats Gate(Floats x) {
  const Floats exponent = x * hn::MulAdd(x * x, All(-kCubic), All(-kLinear));
  // The limit keeps exp() finite.
  return All(1) / (All(1) + hn::Exp(kTag, hn::Min(exponent, All(80))));
}

void Gelu(const float* x, float* y, size_t size) {
  ForEachVector(size, [=](auto at) HWY_ATTR {
    const Floats value = at.Load(x);
    at.Store(value * Gate(value), y);
  });
}

void GeluBackward(const float* x, float* gradient, size_t size) {
  ForEachVector(size, [=](auto at) HWY_ATTR {
    const Floats value = at.Load(x);
    const Floats gate = Gate(value);
    const Floats slope = hn::MulAdd(value * value, All(3 * kCubic), All(kLinear));
    at.Store(at.Load(gradient) * gate * hn::MulAdd(value * slope, All(1) - gate, All(1)), gradient);
  });
}

double Softmax(float* x, float scale, size_t size) {
  static constexpr float kLowest = std::numeric_limits<float>::lowest();
  Floats most = All(kLowest);
  ForEachVector(size, [&](auto at) HWY_ATTR { most = hn::Max(most, at.Load(x, kLowest)); });
  const float shift = hn::ReduceMax(kTag, most);
  const float sum = Sum(size, [=](auto at) HWY_ATTR {
    const Floats power = hn::Exp(kTag, at.Load(x, kLowest) - All(shift));
    at.Store(power, x);
    return power;
  });
  const float factor = scale / sum;
  ForEachVector(size, [=](auto at) HWY_ATTR { at.Store(at.Load(x) * All(factor), x); });
  return shift + std::log(static_cast<double>(sum));
}

void SoftmaxBackward(const float* y, float* gradient, size_t size) {
  const float dot = Sum(size, [=](auto at) HWY_ATTR { return at.Load(y) * at.Load(gradient); });
  ForEachVector(size, [=](auto at) HWY_ATTR {
    at.Store(at.Load(y) * (at.Load(gradient) - All(dot)), gradient);
  });
}

HWY_INLINE Floats Standardize(Floats x, Moments moments) {
  return (x - All(moments.mean)) * All(moments.inverse_deviation);
}

Moments LayerNorm(const float* x, const float* gain, const float* bias, float epsilon, float* y,
                  size_t size) {
  const auto count = static_cast<float>(size);
  const float mean = Sum(size, [=](auto at) HWY_ATTR { return at.Load(x); }) / count;
  const float squares = Sum(size, [=](auto at) HWY_ATTR {
    const Floats deviation = at.Load(x, mean) - All(mean);
    return deviation * deviation;
  });
  const Moments moments{mean, 1 / std::sqrt(squares / count + epsilon)};
  ForEachVector(size, [=](auto at) HWY_ATTR {
    at.Store(hn::MulAdd(Standardize(at.Load(x), moments), at.Load(gain), at.Load(bias)), y);
  });
  return moments;
}

void LayerNormBackward(const float* x, Moments moments, const float* gain, float* gradient,
                       size_t size) {
  const auto count = static_cast<float>(size);
  const auto scaled = [=](auto at) HWY_ATTR { return at.Load(gradient) * at.Load(gain); };
  const auto standard = [=](auto at) HWY_ATTR { return Standardize(at.Load(x), moments); };
  const float mean = Sum(size, scaled) / count;
  const float slope =
      Sum(size, [=](auto at) HWY_ATTR { return scaled(at) * standard(at); }) / count;
  ForEachVector(size, [=](auto at) HWY_ATTR {
    at.Store((scaled(at) - All(mean) - standard(at) * All(slope)) * All(moments.inverse_deviation),
             gradient);
  });
}

void AddGainGradient(const float* x, Moments moments, const float* gradient, float* gain_gradient,
                     size_t size) {
  ForEachVector(size, [=](auto at) HWY_ATTR {
    at.Store(
        hn::MulAdd(Standardize(at.Load(x), moments), at.Load(gradient), at.Load(gain_gradient)),
        gain_gradient);
  });
}

}  // namespace
}  // namespace tidegate::internal::gpt2::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tidegate::internal::gpt2 {

HWY_EXPORT(Add);
void Add(const float* a, const float* b, float* sum, size_t size) {
  HWY_DYNAMIC_DISPATCH(Add)(a, b, sum, size);
}

HWY_EXPORT(Gelu);
void Gelu(const float* x, float* y, size_t size) { HWY_DYNAMIC_DISPATCH(Gelu)(x, y, size); }

HWY_EXPORT(GeluBackward);
void GeluBackward(const float* x, float* gradient, size_t size) {
  HWY_DYNAMIC_DISPATCH(GeluBackward)(x, gradient, size);
}

HWY_EXPORT(Softmax);
double Softmax(float* x, float scale, size_t size) {
  return HWY_DYNAMIC_DISPATCH(Softmax)(x, scale, size);
}

HWY_EXPORT(SoftmaxBackward);
void SoftmaxBackward(const float* y, float* gradient, size_t size) {
  HWY_DYNAMIC_DISPATCH(SoftmaxBackward)(y, gradient, size);
}

HWY_EXPORT(LayerNorm);
Moments LayerNorm(const float* x, const float* gain, const float* bias, float epsilon, float* y,
                  size_t size) {
  return HWY_DYNAMIC_DISPATCH(LayerNorm)(x, gain, bias, epsilon, y, size);
}

HWY_EXPORT(LayerNormBackward);
void LayerNormBackward(const float* x, Moments moments, const float* gain, float* gradient,
                       size_t size) {
  HWY_DYNAMIC_DISPATCH(LayerNormBackward)(x, moments, gain, gradient, size);
}

HWY_EXPORT(AddGainGradient);
void AddGainGradient(const float* x, Moments moments, const float* gradient, float* gain_gradient,
                     size_t size) {
  HWY_DYNAMIC_DISPATCH(AddGainGradient)(x, moments, gradient, gain_gradient, size);
}

}  // namespace tidegate::internal::gpt2
#endif
