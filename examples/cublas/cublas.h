// The little of cuBLAS that this example needs. It is loaded at run time, so that the example
// builds without the CUDA Toolkit. The declarations follow cublas_api.h of cuBLAS 13.1.
//
// One thread at a time may use it. Its work goes to one stream of cuda:0, which makes it
// repeatable.

#ifndef TIDEGATE_EXAMPLES_CUBLAS_CUBLAS_H_
#define TIDEGATE_EXAMPLES_CUBLAS_CUBLAS_H_

#include <memory>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tidegate/sync/stream.h"

namespace tidegate::examples {

class Cublas {
 public:
  enum Operation : int { kPlain = 0, kTransposed = 1 };

  static absl::StatusOr<std::unique_ptr<Cublas>> Open();

  Cublas(const Cublas&) = delete;
  Cublas& operator=(const Cublas&) = delete;
  ~Cublas();

  // c = alpha op(a) op(b) + beta c, where c is m by n and each of its elements sums k products.
  // Matrices are in device memory, column after column.
  absl::Status Multiply(const Stream& stream, Operation op_a, Operation op_b, int m, int n, int k,
                        float alpha, const void* a, const void* b, float beta, void* c);

  // `values` and `sum` are device memory, so that this does not wait for the stream.
  absl::Status SumMagnitudes(const Stream& stream, const double* values, int count, double* sum);

 private:
  using Handle = struct Context*;
  enum PointerMode : int { kOnHost = 0, kOnDevice = 1 };

  template <typename... Arguments>
  struct Function {
    absl::Status operator()(Arguments... arguments) const;

    const char* name;
    int (*pointer)(Arguments...) = nullptr;
  };

  Cublas() = default;
  absl::Status Prepare(const Stream& stream, PointerMode scalars);

  Function<Handle*> create_{"cublasCreate_v2"};
  Function<Handle> destroy_{"cublasDestroy_v2"};
  Function<Handle, void*> set_stream_{"cublasSetStream_v2"};
  Function<Handle, PointerMode> set_pointer_mode_{"cublasSetPointerMode_v2"};
  Function<Handle, int, const double*, int, double*> dasum_{"cublasDasum_v2"};
  Function<Handle, Operation, Operation, int, int, int, const float*, const float*, int,
           const float*, int, const float*, float*, int>
      sgemm_{"cublasSgemm_v2"};
  Handle handle_ = nullptr;
};

}  // namespace tidegate::examples

#endif  // TIDEGATE_EXAMPLES_CUBLAS_CUBLAS_H_
