// Vectorised arithmetic on one row of `size` floats, with instructions chosen at run time.
//
// The order of every sum depends on the size alone, never on an address.

#ifndef TIDEGATE_TRAINING_GPT2_INTERNAL_ROW_MATH_H_
#define TIDEGATE_TRAINING_GPT2_INTERNAL_ROW_MATH_H_

#include <cstddef>

namespace tidegate::internal::gpt2 {

// Adds two rows. `sum` may be the same array as `a`.
void Add(const float* a, const float* b, float* sum, size_t size);

// GELU in its tanh approximation. The backward turns the gradient of `y` into that of `x`, in
// place.
void Gelu(const float* x, float* y, size_t size);
void GeluBackward(const float* x, float* gradient, size_t size);

// Replaces `x` by `scale` times its softmax, and returns the logarithm of the sum of exp(x).
double Softmax(float* x, float scale, size_t size);
void SoftmaxBackward(const float* y, float* gradient, size_t size);

struct Moments {
  float mean;
  float inverse_deviation;
};

Moments LayerNorm(const float* x, const float* gain, const float* bias, float epsilon, float* y,
                  size_t size);
// Turns the gradient of `y` into that of `x`, in place.
void LayerNormBackward(const float* x, Moments moments, const float* gain, float* gradient,
                       size_t size);
// Adds this row's contribution to the gradient of the gain. It may be given any part of a row.
void AddGainGradient(const float* x, Moments moments, const float* gradient, float* gain_gradient,
                     size_t size);

}  // namespace tidegate::internal::gpt2

#endif  // TIDEGATE_TRAINING_GPT2_INTERNAL_ROW_MATH_H_
