// Threaded operations over all of a batch's tokens, which the stages are made of.

#ifndef TIDEGATE_TRAINING_GPT2_INTERNAL_OPS_H_
#define TIDEGATE_TRAINING_GPT2_INTERNAL_OPS_H_

#include <cstddef>

#include "absl/functional/function_ref.h"
#include "tidegate/training/gpt2/internal/layer.h"
#include "tidegate/training/gpt2/internal/row_math.h"

namespace tidegate::internal::gpt2 {

// Runs `body` in parallel over `count` rows of about `width` floats each.
void ForEachRow(const Work& work, size_t count, size_t width,
                absl::FunctionRef<void(size_t row)> body);

// Runs `body` in parallel over strips of columns. A sum over rows within a strip is added in the
// same order on every run.
void ForEachStrip(const Work& work, size_t width,
                  absl::FunctionRef<void(size_t first, size_t count)> body);

// These return `count` values of a parameter from `first` on, in fp32. They point into the
// parameter if it is fp32, and otherwise convert into `room`. The second form uses the thread pool,
// so a task cannot call it.
const float* AsFp32(const Work& work, size_t parameter, size_t first, size_t count, float* room);
const float* AsFp32InParallel(const Work& work, size_t parameter, size_t first, size_t count,
                              float* room);

// The layer norm of a stage's input, by its first two parameters.
class InputNorm {
 public:
  // Takes its memory from the scratch.
  explicit InputNorm(Work& work);

  const float* Forward() const;
  // REQUIRES: Forward() has run, and `input_gradient` holds the gradient of its result. Turns that
  // into the input's, to which it adds `output_gradient`, if any, for the residual connection.
  void Backward() const;

 private:
  const Work& work_;
  float* const normalized_;
  Moments* const moments_;
};

// y = x * weight + bias, where the weight is `inputs` x `outputs` and the bias follows it.
struct Linear {
  // Adds `residual` too, unless it is null.
  void Forward(const Work& work, const float* x, const float* residual, float* y) const;
  void Backward(const Work& work, const float* x, const float* y_gradient, float* x_gradient) const;

  size_t parameter;
  size_t inputs;
  size_t outputs;
};

}  // namespace tidegate::internal::gpt2

#endif  // TIDEGATE_TRAINING_GPT2_INTERNAL_OPS_H_
