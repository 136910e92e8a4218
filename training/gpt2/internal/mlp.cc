// The second half of a block: a norm, a linear layer, GELU, another linear layer, and the residual.

#include "tidegate/training/gpt2/internal/layer.h"
#include "tidegate/training/gpt2/internal/ops.h"

namespace tidegate::internal::gpt2 {
namespace {

class Mlp {
 public:
  explicit Mlp(Work& work) : work_(work) {}

  void Forward() const {
    expand_.Forward(work_, norm_.Forward(), nullptr, hidden_);
    Activate();
    project_.Forward(work_, activated_, work_.input, work_.output);
  }

  void Backward() const {
    Activate();
    project_.Backward(work_, activated_, work_.output_gradient, hidden_gradient_);
    ForEachRow(work_, work_.tokens(), inner_, [&](size_t row) {
      GeluBackward(hidden_ + row * inner_, hidden_gradient_ + row * inner_, inner_);
    });
    expand_.Backward(work_, norm_.Forward(), hidden_gradient_, work_.input_gradient);
    norm_.Backward();
  }

 private:
  void Activate() const {
    ForEachRow(work_, work_.tokens(), inner_, [&](size_t row) {
      Gelu(hidden_ + row * inner_, activated_ + row * inner_, inner_);
    });
  }

  Work& work_;
  const size_t inner_ = work_.context.config.inner();
  const InputNorm norm_{work_};
  const Linear expand_{.parameter = 2, .inputs = work_.context.width(), .outputs = inner_};
  const Linear project_{.parameter = 4, .inputs = inner_, .outputs = work_.context.width()};
  float* const hidden_ = work_.saved.Take(work_.tokens() * inner_);
  float* const activated_ = work_.scratch.Take(work_.tokens() * inner_);
  float* const hidden_gradient_ = work_.scratch.Take(work_.tokens() * inner_);
};

}  // namespace

const Kernels kMlp = {[](Work& work) { const Mlp measured(work); },
                      [](Work& work) { Mlp(work).Forward(); },
                      [](Work& work) { Mlp(work).Backward(); }};

}  // namespace tidegate::internal::gpt2
