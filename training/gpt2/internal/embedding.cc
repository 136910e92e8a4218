// The first stage: each token's embedding plus that of its position.

#include "tidegate/training/gpt2/internal/layer.h"
#include "tidegate/training/gpt2/internal/ops.h"

namespace tidegate::internal::gpt2 {
namespace {

constexpr size_t kTokens = 0;
constexpr size_t kPositions = 1;

float* TakeRoomForPositions(Work& work) {
  return work.scratch.Take(work.context.bf16 ? work.length * work.context.width() : 0);
}

void Forward(Work& work) {
  const size_t width = work.context.width();
  const float* const positions =
      AsFp32InParallel(work, kPositions, 0, work.length * width, TakeRoomForPositions(work));
  ForEachRow(work, work.tokens(), width, [&](size_t row) {
    float* const sum = work.output + row * width;
    Add(AsFp32(work, kTokens, work.inputs[row] * width, width, sum),
        positions + row % work.length * width, sum, width);
  });
}

void Backward(Work& work) {
  const size_t width = work.context.width();
  ForEachStrip(work, width, [&](size_t first, size_t count) {
    for (size_t row = 0; row < work.tokens(); ++row) {
      for (float* sum : {work.gradient(kTokens) + work.inputs[row] * width,
                         work.gradient(kPositions) + row % work.length * width}) {
        Add(sum + first, work.output_gradient + row * width + first, sum + first, count);
      }
    }
  });
}

}  // namespace

const Kernels kEmbedding = {[](Work& work) { TakeRoomForPositions(work); }, Forward, Backward};

}  // namespace tidegate::internal::gpt2
