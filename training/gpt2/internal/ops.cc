#include "tidegate/training/gpt2/internal/ops.h"

#include <algorithm>
#include <span>

#include "absl/log/absl_check.h"
#include "tidegate/memory/cast.h"
#include "tidegate/training/gpt2/internal/product.h"

namespace tidegate::internal::gpt2 {
namespace {

// The least work that is worth waking a thread for.
constexpr size_t kFloatsPerTask = size_t{1} << 16;
constexpr size_t kStripWidth = 256;

void ForEachRange(const Work& work, size_t total, size_t step,
                  absl::FunctionRef<void(size_t first, size_t count)> body) {
  work.context.threads.Run((total + step - 1) / step, [&](size_t index, size_t /*worker*/) {
    body(index * step, std::min(step, total - index * step));
  });
}

}  // namespace

void ForEachRow(const Work& work, size_t count, size_t width,
                absl::FunctionRef<void(size_t row)> body) {
  ForEachRange(work, count, kFloatsPerTask / width + 1, [&](size_t first, size_t rows) {
    for (size_t row = first; row < first + rows; ++row) body(row);
  });
}

void ForEachStrip(const Work& work, size_t width,
                  absl::FunctionRef<void(size_t first, size_t count)> body) {
  ForEachRange(work, width, kStripWidth, body);
}

const float* AsFp32(const Work& work, size_t parameter, size_t first, size_t count, float* room) {
  if (!work.context.bf16) return work.weight(parameter) + first;
  const std::span narrow(static_cast<const uint16_t*>(work.parameters[parameter].value) + first,
                         count);
  ABSL_CHECK_OK(Cast(Dtype::kF32, std::as_writable_bytes(std::span(room, count)), Dtype::kBf16,
                     std::as_bytes(narrow)));
  return room;
}

const float* AsFp32InParallel(const Work& work, size_t parameter, size_t first, size_t count,
                              float* room) {
  if (!work.context.bf16) return work.weight(parameter) + first;
  ForEachRange(work, count, kFloatsPerTask, [&](size_t offset, size_t size) {
    AsFp32(work, parameter, first + offset, size, room + offset);
  });
  return room;
}

InputNorm::InputNorm(Work& work)
    : work_(work),
      normalized_(work.scratch.Take(work.tokens() * work.context.width())),
      moments_(work.scratch.Take<Moments>(work.tokens())) {}

const float* InputNorm::Forward() const {
  const size_t width = work_.context.width();
  const auto epsilon = static_cast<float>(work_.context.config.layer_norm_epsilon);
  ForEachRow(work_, work_.tokens(), width, [&](size_t row) {
    moments_[row] = LayerNorm(work_.input + row * width, work_.weight(0), work_.weight(1), epsilon,
                              normalized_ + row * width, width);
  });
  return normalized_;
}

void InputNorm::Backward() const {
  const size_t width = work_.context.width();
  ForEachStrip(work_, width, [&](size_t first, size_t count) {
    float* const bias_gradient = work_.gradient(1) + first;
    for (size_t row = 0; row < work_.tokens(); ++row) {
      const size_t at = row * width + first;
      AddGainGradient(work_.input + at, moments_[row], work_.input_gradient + at,
                      work_.gradient(0) + first, count);
      Add(bias_gradient, work_.input_gradient + at, bias_gradient, count);
    }
  });
  ForEachRow(work_, work_.tokens(), width, [&](size_t row) {
    float* const gradient = work_.input_gradient + row * width;
    LayerNormBackward(work_.input + row * width, moments_[row], work_.weight(0), gradient, width);
    if (work_.output_gradient) Add(gradient, work_.output_gradient + row * width, gradient, width);
  });
}

void Linear::Forward(const Work& work, const float* x, const float* residual, float* y) const {
  Multiply(work.context.threads, {{.left = {x, inputs},
                                   .right = {work.weight(parameter), outputs},
                                   .result = y,
                                   .stride = outputs,
                                   .rows = work.tokens(),
                                   .columns = outputs,
                                   .depth = inputs}});
  ForEachRow(work, work.tokens(), outputs, [&](size_t row) {
    float* const sum = y + row * outputs;
    Add(sum, work.weight(parameter + 1), sum, outputs);
    if (residual) Add(sum, residual + row * outputs, sum, outputs);
  });
}

void Linear::Backward(const Work& work, const float* x, const float* y_gradient,
                      // NOLINTNEXTLINE(readability-non-const-parameter): the product writes it.
                      float* x_gradient) const {
  ForEachStrip(work, outputs, [&](size_t first, size_t count) {
    float* const sum = work.gradient(parameter + 1) + first;
    for (size_t row = 0; row < work.tokens(); ++row) {
      Add(sum, y_gradient + row * outputs + first, sum, count);
    }
  });
  Multiply(work.context.threads, {{.left = {y_gradient, outputs},
                                   .right = Transposed(work.weight(parameter), outputs),
                                   .result = x_gradient,
                                   .stride = inputs,
                                   .rows = work.tokens(),
                                   .columns = inputs,
                                   .depth = outputs},
                                  {.left = Transposed(x, inputs),
                                   .right = {y_gradient, outputs},
                                   .result = work.gradient(parameter),
                                   .stride = outputs,
                                   .rows = inputs,
                                   .columns = outputs,
                                   .depth = work.tokens(),
                                   .add = true}});
}

}  // namespace tidegate::internal::gpt2
