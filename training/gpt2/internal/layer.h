// The four kinds of stage in a GPT-2, and what one call of them is given.
//
// A block is two stages, so that less has to fit at once. They save only the results of matrix
// products, since what is saved may go to disk and the rest is quick to compute again.

#ifndef TIDEGATE_TRAINING_GPT2_INTERNAL_LAYER_H_
#define TIDEGATE_TRAINING_GPT2_INTERNAL_LAYER_H_

#include <cstddef>
#include <cstdint>
#include <vector>

#include "tidegate/base/bytes.h"
#include "tidegate/training/gpt2/config.h"
#include "tidegate/training/gpt2/internal/kernel_threads.h"
#include "tidegate/training/trainable_model.h"

namespace tidegate::internal::gpt2 {

struct Context {
  size_t width() const { return config.n_embd; }

  Gpt2Config config;
  bool bf16;
  size_t max_rows;
  size_t max_length;
  KernelThreads threads;
};

// A bump allocator over one block of memory. With no block it only adds up the sizes, so the code
// that uses the pieces also computes how large the block must be.
class BumpAllocator {
 public:
  BumpAllocator() = default;
  explicit BumpAllocator(void* block) : block_(static_cast<std::byte*>(block)) {}

  template <typename T = float>
  T* Take(size_t count) {
    std::byte* const piece = block_ ? block_ + taken_.count() : nullptr;
    taken_ += RoundUp(Bytes(count * sizeof(T)), 256_B);
    return reinterpret_cast<T*>(piece);
  }

  Bytes taken() const { return taken_; }

 private:
  std::byte* block_ = nullptr;
  Bytes taken_;
};

// One call of one stage. It outlives the StageCall and the batch, so it has copies of them.
struct Work {
  size_t tokens() const { return rows * length; }
  // Returns a weight in fp32. Do not use it for an embedding, which may still be in bf16.
  const float* weight(size_t index) const {
    return static_cast<const float*>(parameters[index].value);
  }
  float* gradient(size_t index) const { return parameters[index].gradient; }

  const Context& context;
  size_t rows = 0;
  size_t length = 0;
  std::vector<int32_t> inputs;
  std::vector<int32_t> labels;
  std::vector<StageCall::Parameter> parameters;
  BumpAllocator saved;
  BumpAllocator scratch;
  const float* input = nullptr;
  float* output = nullptr;
  const float* output_gradient = nullptr;
  float* input_gradient = nullptr;
  double* loss_sum = nullptr;
  float loss_scale = 1;
};

struct Kernels {
  // Takes from `saved` and `scratch` what forward and backward will take, to find their sizes. A
  // smaller batch never takes more.
  void (*measure)(Work& work);
  void (*forward)(Work& work);
  void (*backward)(Work& work);
};

// The embedding stage's parameters are the embeddings of tokens and of positions.
extern const Kernels kEmbedding;
// The parameters of these two stages are the weight and bias of a norm, and then those of two
// linear layers.
extern const Kernels kAttention;
extern const Kernels kMlp;
// The head's parameters are the weight and bias of a norm, and the embedding of tokens. It has no
// forward.
extern const Kernels kHead;

struct Layer {
  const Kernels* kernels = nullptr;
  Stage stage;
};

}  // namespace tidegate::internal::gpt2

#endif  // TIDEGATE_TRAINING_GPT2_INTERNAL_LAYER_H_
