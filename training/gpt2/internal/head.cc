// The last stage: a norm, the logits by the tied embedding, the loss, and all their gradients.
//
// Whole logits can be larger than the embedding, so they exist for a chunk of tokens at a time.
// The embedding is taken in slices, so that bf16 never needs all of it in fp32.

#include <algorithm>
#include <numeric>

#include "tidegate/training/gpt2/internal/layer.h"
#include "tidegate/training/gpt2/internal/ops.h"
#include "tidegate/training/gpt2/internal/product.h"

namespace tidegate::internal::gpt2 {
namespace {

constexpr size_t kEmbeddingParameter = 2;
// Each chunk reads the whole embedding twice. With fewer tokens in a chunk, that reading would
// dominate the time.
constexpr size_t kChunkTokens = 256;
constexpr size_t kSliceWords = 4096;

class Head {
 public:
  explicit Head(Work& work) : work_(work) {}

  void Backward() const {
    const float* const normalized = norm_.Forward();
    for (size_t first = 0; first < work_.tokens(); first += kChunkTokens) {
      const size_t tokens = std::min(kChunkTokens, work_.tokens() - first);
      ComputeLogits(normalized + first * width_, tokens);
      ForEachRow(work_, tokens, words_, [&](size_t row) {
        losses_[first + row] = CrossEntropy(logits_ + row * stride_, work_.labels[first + row]);
      });
      Propagate(normalized + first * width_, tokens, work_.input_gradient + first * width_);
    }
    *work_.loss_sum = std::accumulate(losses_, losses_ + work_.tokens(), 0.0);
    norm_.Backward();
  }

 private:
  void ForEachSlice(
      absl::FunctionRef<void(size_t first, size_t words, const float* slice)> body) const {
    for (size_t first = 0; first < words_; first += kSliceWords) {
      const size_t words = std::min(kSliceWords, words_ - first);
      body(first, words,
           AsFp32InParallel(work_, kEmbeddingParameter, first * width_, words * width_, slice_));
    }
  }

  void ComputeLogits(const float* x, size_t tokens) const {
    ForEachSlice([&](size_t first, size_t words, const float* slice) {
      Multiply(work_.context.threads, {{.left = {x, width_},
                                        .right = Transposed(slice, width_),
                                        .result = logits_ + first,
                                        .stride = stride_,
                                        .rows = tokens,
                                        .columns = words,
                                        .depth = width_}});
    });
  }

  // Returns one token's loss, and replaces its logits by their gradient.
  double CrossEntropy(float* logits, int32_t label) const {
    if (label < 0) {
      std::fill_n(logits, words_, 0.0f);
      return 0;
    }
    const float chosen = logits[label];
    const double log_sum = Softmax(logits, work_.loss_scale, words_);
    logits[label] -= work_.loss_scale;
    return log_sum - chosen;
  }

  // NOLINTNEXTLINE(readability-non-const-parameter): the product writes it.
  void Propagate(const float* x, size_t tokens, float* x_gradient) const {
    ForEachSlice([&](size_t first, size_t words, const float* slice) {
      Multiply(work_.context.threads,
               {{.left = {logits_ + first, stride_},
                 .right = {slice, width_},
                 .result = x_gradient,
                 .stride = width_,
                 .rows = tokens,
                 .columns = width_,
                 .depth = words,
                 .add = first > 0},
                {.left = Transposed(logits_ + first, stride_),
                 .right = {x, width_},
                 .result = work_.gradient(kEmbeddingParameter) + first * width_,
                 .stride = width_,
                 .rows = words,
                 .columns = width_,
                 .depth = tokens,
                 .add = true}});
    });
  }

  Work& work_;
  const size_t width_ = work_.context.width();
  const size_t words_ = work_.context.config.vocab_size;
  // Each row starts a cache line.
  const size_t stride_ = (words_ + 15) / 16 * 16;
  const InputNorm norm_{work_};
  double* const losses_ = work_.scratch.Take<double>(work_.tokens());
  float* const logits_ = work_.scratch.Take(std::min(kChunkTokens, work_.tokens()) * stride_);
  float* const slice_ =
      work_.scratch.Take(work_.context.bf16 ? std::min(kSliceWords, words_) * width_ : 0);
};

}  // namespace

const Kernels kHead = {[](Work& work) { const Head measured(work); }, nullptr,
                       [](Work& work) { Head(work).Backward(); }};

}  // namespace tidegate::internal::gpt2
