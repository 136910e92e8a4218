// The kernels of the stand-in cuBLAS. They run only on the stand-in driver.

#ifndef TIDEGATE_TESTS_FAKE_CUDA_BLAS_BODY_H_
#define TIDEGATE_TESTS_FAKE_CUDA_BLAS_BODY_H_

#include <cmath>
#include <cstdint>

namespace tidegate::fake_cuda {

// With no padding, in which the driver might see a pointer.
struct GemmParameters {
  struct Operand {
    const float* values;
    uint64_t row_stride;
    uint64_t column_stride;
  };

  Operand a, b;
  float* c;
  uint64_t ldc, m, n, k;
  double alpha, beta;
};

inline void GemmBody(const GemmParameters& p, uint64_t thread, uint64_t threads) {
  for (uint64_t j = thread; j < p.n; j += threads) {
    for (uint64_t i = 0; i < p.m; ++i) {
      float sum = 0;
      for (uint64_t l = 0; l < p.k; ++l) {
        sum += p.a.values[i * p.a.row_stride + l * p.a.column_stride] *
               p.b.values[l * p.b.row_stride + j * p.b.column_stride];
      }
      float& c = p.c[i + j * p.ldc];
      // With a beta of zero, C need not hold numbers.
      c = static_cast<float>(p.alpha * sum + (p.beta == 0 ? 0 : p.beta * c));
    }
  }
}

struct AsumParameters {
  const double* values;
  uint64_t count, stride;
  double* sum;
};

inline void AsumBody(const AsumParameters& p, uint64_t thread, uint64_t /*threads*/) {
  if (thread != 0) return;
  *p.sum = 0;
  for (uint64_t i = 0; i < p.count; ++i) *p.sum += std::abs(p.values[i * p.stride]);
}

}  // namespace tidegate::fake_cuda

#endif  // TIDEGATE_TESTS_FAKE_CUDA_BLAS_BODY_H_
