// The first half of a block: a norm, causal self-attention, a linear layer, and the residual.
//
// A task is one head of one row. It takes the queries a band at a time, which skips most of the
// masked scores and keeps the others in the cache. The backward computes them again.

#include <algorithm>
#include <cmath>

#include "tidegate/training/gpt2/internal/layer.h"
#include "tidegate/training/gpt2/internal/ops.h"
#include "tidegate/training/gpt2/internal/product.h"

namespace tidegate::internal::gpt2 {
namespace {

constexpr size_t kBandHeight = 64;

// A band of consecutive queries, in one head of one row.
struct Band {
  size_t first;
  size_t queries;
  // The number of keys that the band's last query attends to.
  size_t keys;
  // Offsets into a matrix of queries, keys and values side by side.
  size_t query;
  size_t key;
  size_t value;
  // An offset into a matrix of the model's width.
  size_t mixed;
  // Each of these is a matrix of `queries` x `keys`.
  float* scores;
  float* score_gradients;
};

class Attention {
 public:
  explicit Attention(Work& work) : work_(work) {}

  void Forward() const {
    expand_.Forward(work_, norm_.Forward(), nullptr, qkv_);
    ForEachBand([&](const Band& band) {
      Multiply({.left = {band.scores, band.keys},
                .right = {qkv_ + band.value, stride_},
                .result = mixed_ + band.mixed,
                .stride = width_,
                .rows = band.queries,
                .columns = head_width_,
                .depth = band.keys});
    });
    project_.Forward(work_, mixed_, work_.input, work_.output);
  }

  void Backward() const {
    // The buffer for the input's gradient is not in use yet and has the right size, so it serves as
    // scratch.
    float* const mixed_gradient = work_.input_gradient;
    project_.Backward(work_, mixed_, work_.output_gradient, mixed_gradient);
    ForEachBand([&](const Band& band) { Backward(band, {mixed_gradient + band.mixed, width_}); });
    expand_.Backward(work_, norm_.Forward(), qkv_gradient_, work_.input_gradient);
    norm_.Backward();
  }

 private:
  // Calls `body` with the softmax of the scores in place. A head's last band comes first.
  void ForEachBand(absl::FunctionRef<void(const Band&)> body) const {
    work_.context.threads.Run(work_.rows * heads_, [&](size_t task, size_t worker) {
      const size_t token = task / heads_ * work_.length;
      const size_t column = task % heads_ * head_width_;
      for (size_t end = work_.length; end > 0;) {
        const size_t first = (end - 1) / kBandHeight * kBandHeight;
        const Band band{.first = first,
                        .queries = end - first,
                        .keys = end,
                        .query = (token + first) * stride_ + column,
                        .key = token * stride_ + width_ + column,
                        .value = token * stride_ + 2 * width_ + column,
                        .mixed = (token + first) * width_ + column,
                        .scores = bands_ + 2 * worker * band_size_,
                        .score_gradients = bands_ + (2 * worker + 1) * band_size_};
        Score(band);
        body(band);
        end = first;
      }
    });
  }

  void Score(const Band& band) const {
    Multiply({.left = {qkv_ + band.query, stride_},
              .right = Transposed(qkv_ + band.key, stride_),
              .result = band.scores,
              .stride = band.keys,
              .rows = band.queries,
              .columns = band.keys,
              .depth = head_width_,
              .scale = scale_});
    for (size_t query = 0; query < band.queries; ++query) {
      float* const row = band.scores + query * band.keys;
      const size_t seen = band.first + query + 1;
      Softmax(row, 1, seen);
      std::fill(row + seen, row + band.keys, 0.0f);
    }
  }

  void Backward(const Band& band, Factor mixed_gradient) const {
    Multiply({.left = mixed_gradient,
              .right = Transposed(qkv_ + band.value, stride_),
              .result = band.score_gradients,
              .stride = band.keys,
              .rows = band.queries,
              .columns = band.keys,
              .depth = head_width_});
    for (size_t at = 0; at < band.queries * band.keys; at += band.keys) {
      SoftmaxBackward(band.scores + at, band.score_gradients + at, band.keys);
    }
    Multiply({.left = {band.score_gradients, band.keys},
              .right = {qkv_ + band.key, stride_},
              .result = qkv_gradient_ + band.query,
              .stride = stride_,
              .rows = band.queries,
              .columns = head_width_,
              .depth = band.keys,
              .scale = scale_});
    const auto for_each_key = [&](const float* weights, Factor right, size_t to, float scale) {
      Multiply({.left = Transposed(weights, band.keys),
                .right = right,
                .result = qkv_gradient_ + to,
                .stride = stride_,
                .rows = band.keys,
                .columns = head_width_,
                .depth = band.queries,
                .scale = scale,
                // The last band attends to every key, so it overwrites all of their gradients, and
                // the other bands add to them.
                .add = band.keys < work_.length});
    };
    for_each_key(band.score_gradients, {qkv_ + band.query, stride_}, band.key, scale_);
    for_each_key(band.scores, mixed_gradient, band.value, 1);
  }

  Work& work_;
  const size_t width_ = work_.context.width();
  const size_t stride_ = 3 * width_;
  const size_t heads_ = work_.context.config.n_head;
  const size_t head_width_ = width_ / heads_;
  const float scale_ = 1 / std::sqrt(static_cast<float>(head_width_));
  const size_t band_size_ = kBandHeight * work_.length;
  const InputNorm norm_{work_};
  const Linear expand_{.parameter = 2, .inputs = width_, .outputs = stride_};
  const Linear project_{.parameter = 4, .inputs = width_, .outputs = width_};
  float* const qkv_ = work_.saved.Take(work_.tokens() * stride_);
  float* const mixed_ = work_.saved.Take(work_.tokens() * width_);
  float* const qkv_gradient_ = work_.scratch.Take(work_.tokens() * stride_);
  float* const bands_ = work_.scratch.Take(2 * work_.context.threads.size() * band_size_);
};

}  // namespace

const Kernels kAttention = {[](Work& work) { const Attention measured(work); },
                            [](Work& work) { Attention(work).Forward(); },
                            [](Work& work) { Attention(work).Backward(); }};

}  // namespace tidegate::internal::gpt2
