// Matrix products in fp32, by oneDNN.

#ifndef TIDEGATE_TRAINING_GPT2_INTERNAL_PRODUCT_H_
#define TIDEGATE_TRAINING_GPT2_INTERNAL_PRODUCT_H_

#include <cstddef>
#include <initializer_list>

#include "tidegate/training/gpt2/internal/kernel_threads.h"

namespace tidegate::internal::gpt2 {

struct Factor {
  const float* data = nullptr;
  // The number of floats from one stored row to the next.
  size_t stride = 0;
  bool transposed = false;
};

inline Factor Transposed(const float* data, size_t stride) { return {data, stride, true}; }

// result (rows x columns) = scale * left (rows x depth) * right (depth x columns)
struct Product {
  Factor left;
  Factor right;
  float* result = nullptr;
  size_t stride = 0;
  size_t rows = 0;
  size_t columns = 0;
  size_t depth = 0;
  float scale = 1;
  // Whether the product is added to `result`, rather than overwriting it.
  bool add = false;
};

// REQUIRES: it is called from a task of KernelThreads::Run().
void Multiply(const Product& product);

// Computes several products in parallel. Giving them together needs fewer tiles, and each tile
// makes oneDNN repack a factor. No sum is split among tasks, so the order of tasks does not change
// the result. REQUIRES: no product writes what another reads or writes.
void Multiply(const KernelThreads& threads, std::initializer_list<Product> products);

}  // namespace tidegate::internal::gpt2

#endif  // TIDEGATE_TRAINING_GPT2_INTERNAL_PRODUCT_H_
