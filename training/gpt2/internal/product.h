// Matrix products in fp32, by oneDNN.

#ifndef TIDEGATE_TRAINING_GPT2_INTERNAL_PRODUCT_H_
#define TIDEGATE_TRAINING_GPT2_INTERNAL_PRODUCT_H_

#include <cstddef>
#include <initializer_list>

#include "tidegate/training/gpt2/internal/team.h"

namespace tidegate::internal::gpt2 {

struct Factor {
  const float* data = nullptr;
  // From one row to the next, as stored.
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
  // Whether it is added to what is there.
  bool add = false;
};

// REQUIRES: it is called from a Team's task.
void Multiply(const Product& product);

// REQUIRES: no product writes what another reads or writes. Several at once need fewer cuts, and
// each cut makes oneDNN repack a factor. A sum is never cut, so the order of tasks does not matter.
void Multiply(const Team& team, std::initializer_list<Product> products);

}  // namespace tidegate::internal::gpt2

#endif  // TIDEGATE_TRAINING_GPT2_INTERNAL_PRODUCT_H_
